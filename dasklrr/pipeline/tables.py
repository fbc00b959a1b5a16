"""The columns of the result tables. One task computes each chunk."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from dasklrr.blocks import RowBlocks
from dasklrr.evaluation.audit import Evaluation
from dasklrr.evaluation.certification import is_accepted
from dasklrr.io.annotations import Annotations
from dasklrr.io.arrow import from_numpy, mask_as_null, to_string_array
from dasklrr.io.classes import NONE_OF_THESE
from dasklrr.io.passthrough import append_passthrough
from dasklrr.labels import NamedLabels
from dasklrr.pipeline.output import ResultTable
from dasklrr.semi_supervised.scores import predict_class_indices
from dasklrr.store.arrays import StoredArray
from dasklrr.store.dataset import StoredDataset
from dasklrr.types import Array
from dasklrr.workflow.clustering import ClusteringResult
from dasklrr.workflow.propagation import LabellingResult

type Columns = dict[str, pa.Array]

# An upper bound on a table's columns, excluding passthrough and probability columns.
N_BASE_COLUMNS = 11
PROBABILITY_PREFIX = "probability_"
CLASS_COLUMNS = ("label", "runner_up", "suggested")
NO_LABELS = (np.empty(0, np.int64), np.empty(0, np.int64))


@dataclass(frozen=True)
class _TextAppender:
    """A kernel that reads a block's ids and passthrough columns and returns its table chunk."""

    ids: StoredArray | None
    passthrough_names: list[str]
    passthrough: list[StoredArray]

    def __call__(self, columns: Columns, span: range) -> pa.Table:
        ids = self.ids and self.ids.read(span)
        texts = [column.read(span) for column in self.passthrough]
        return make_table_chunk(columns, span, ids, self.passthrough_names, texts)


def get_class_names(labels: NamedLabels | None, n_clusters: int | None) -> pa.Array:
    """Return the name of each class code. Without `labels`, clusters are named by integers."""
    if labels is None:
        return from_numpy(np.arange(n_clusters or 0))
    candidates = map("cluster {}".format, itertools.count(labels.n_classes))
    unused = (name for name in candidates if name not in labels.classes)
    n_unnamed = max((n_clusters or 0) - labels.n_classes, 0)
    return to_string_array([*labels.classes, *itertools.islice(unused, n_unnamed)])


def make_table_chunk(
    columns: Columns, span: range, ids: pa.Array | None, names: Sequence[str], texts: list[pa.Array]
) -> pa.Table:
    """Return a table of `ids` (default: `span`), `columns`, and `texts` under their `names`."""
    ids = from_numpy(np.arange(span.start, span.stop)) if ids is None else ids
    columns = append_passthrough({"id": ids} | columns, names, texts)
    return pa.Table.from_arrays(list(columns.values()), list(columns))


def make_probability_columns(probabilities: Array, class_names: pa.Array) -> Columns:
    """Return one column per class. The prefix prevents collisions with other column names."""
    by_class = np.ascontiguousarray(probabilities.T, np.float32)
    pairs = zip(class_names.to_pylist(), by_class, strict=False)  # later names have no probability
    return {f"{PROBABILITY_PREFIX}{name}": from_numpy(values) for name, values in pairs}


def rank_classes(
    probabilities: Array, labelled: Sequence[Array] = NO_LABELS
) -> tuple[Array, Array, Array]:
    """Return each row's class code, its probability, and the runner-up's code; -1 is no class.

    `probabilities` has shape (n_rows, n_classes). `labelled` starts with the indices and the codes
    of the rows that keep their label.
    """
    rows, codes = np.arange(len(probabilities)), predict_class_indices(probabilities)
    codes[labelled[0]] = labelled[1]
    remaining = probabilities.copy()
    remaining[rows, codes] = 0
    return codes, probabilities[rows, codes], predict_class_indices(remaining)


def make_base_columns(
    class_names: pa.Array, codes: Array, confidence: Array, annotated_indices: Array | None = None
) -> Columns:
    """Return the columns label, confidence and status."""
    status = np.where(codes < 0, 2, 1)
    if annotated_indices is not None:
        status[annotated_indices] = 0
    return {
        "label": decode_classes(class_names, codes),
        "confidence": _make_score_column(confidence),
        "status": decode_classes(to_string_array(["given", "inferred", "unreached"]), status),
    }


def decode_classes(class_names: pa.Array, codes: Array) -> pa.Array:
    """Return the name of each of `codes`, and null for -1."""
    return class_names.take(mask_as_null(from_numpy(codes < 0), from_numpy(codes)))


def build_labelling_table(
    data: StoredDataset,
    annotations: Annotations,
    labelling: LabellingResult,
    audit: tuple[Evaluation, Annotations] | None = None,
    *,
    probabilities: bool = False,
) -> ResultTable:
    """Return the lazy table of `labelling`, with a column per class if `probabilities` is set.

    `audit`, an evaluation and its true labels, adds the column `accepted`. That is true for rows
    at or above the threshold and for annotated rows, which then include those of the audit.
    """
    # The rows whose label replaces the prediction although they were not training labels.
    overrides = dict.fromkeys(annotations.outside.tolist(), NONE_OF_THESE)
    if audit:
        indices, texts = audit[1].annotated_indices, audit[1].get_label_texts()
        is_new = ~np.isin(indices, annotations.annotated_indices)
        overrides |= zip(indices[is_new].tolist(), texts[is_new], strict=True)
    names = dict.fromkeys([*annotations.classes, *overrides.values()])
    codes_by_name = {name: code for code, name in enumerate(names)}
    ranges, class_names = data.X.ranges, to_string_array(names)
    indices = np.array(sorted(overrides), np.int64)
    codes = np.array([codes_by_name[overrides[index]] for index in indices], np.int32)
    labelled = ranges.partition_indices(
        annotations.rows, annotations.codes, labelling.suspicion, labelling.suggested
    )
    columns = labelled.map(
        _make_labelling_columns,
        ranges.partition_indices(indices, codes),
        labelling.probabilities.rechunk(ranges.bounds),
        labelling.outliers.rechunk(ranges.bounds),
        labelling.novelty.rechunk(ranges.bounds),
        class_names,
        audit and (audit[0].threshold,),
        probabilities,
    )
    return _make_result_table(columns, data, class_names, probabilities * annotations.n_classes)


def _make_labelling_columns(
    labelled: tuple[Array, Array, Array, Array],
    overrides: tuple[Array, Array],
    scores: Array,
    outliers: Array,
    novelty: Array,
    class_names: pa.Array,
    threshold: tuple[float | None] | None,
    probabilities: bool,
) -> Columns:
    """Return a block's columns. `threshold` is None without an audit, (None,) if uncertified."""
    labelled_indices, _, label_error, out_of_fold_codes = labelled
    indices, new_codes = overrides
    codes, confidence, runner_up = rank_classes(scores, labelled)
    runner_up[indices] = np.where(codes[indices] == new_codes, runner_up[indices], codes[indices])
    codes[indices], confidence[indices] = new_codes, 1
    annotated_indices = np.r_[labelled_indices, indices]
    suspect, suggested = np.full(len(codes), np.nan), np.full(len(codes), -1)
    suspect[labelled_indices], suggested[labelled_indices] = label_error, out_of_fold_codes
    columns = make_base_columns(class_names, codes, confidence, annotated_indices)
    columns["runner_up"] = decode_classes(class_names, runner_up)
    columns["outlier"] = _make_score_column(outliers)
    columns["suspect"] = _make_score_column(suspect)
    columns["suggested"] = decode_classes(class_names, suggested)
    columns["novelty"] = _make_score_column(novelty)
    columns["unfamiliar"] = mask_as_null(from_numpy(np.isnan(novelty)), from_numpy(novelty > 0))
    if threshold:
        accepted = is_accepted(confidence, *threshold)
        accepted[annotated_indices] = True
        columns["accepted"] = from_numpy(accepted)
    return columns | (make_probability_columns(scores, class_names) if probabilities else {})


def build_clustering_table(
    data: StoredDataset, labels: NamedLabels | None, clustering: ClusteringResult
) -> ResultTable:
    """Return the lazy table of `clustering`. Rows with seed `labels` keep them."""
    ranges, class_names = data.X.ranges, get_class_names(labels, clustering.n_clusters)
    labelled = ranges.partition_indices(*((labels.rows, labels.codes) if labels else NO_LABELS))
    fields = clustering.labels, clustering.confidence, clustering.outliers
    codes, confidence, outliers = (field.rechunk(ranges.bounds) for field in fields)
    columns = labelled.map(_make_clustering_columns, codes, confidence, outliers, class_names)
    return _make_result_table(columns, data, class_names)


def _make_clustering_columns(
    labelled: tuple[Array, Array], codes: Array, confidence: Array, outliers: Array, names: pa.Array
) -> Columns:
    is_unassigned, codes = from_numpy(codes < 0), codes.copy()
    codes[labelled[0]] = labelled[1]
    columns = make_base_columns(names, codes, confidence, labelled[0])
    return columns | {"outlier": _make_score_column(outliers), "unfamiliar": is_unassigned}


def _make_result_table(
    columns: RowBlocks[Columns], data: StoredDataset, names: pa.Array, n_probabilities: int = 0
) -> ResultTable:
    append_text = _TextAppender(data.ids, data.shown_names, data.shown)
    chunks = columns.map(append_text, columns.get_row_ranges())
    text_bytes = data.measure_text_bytes() // data.X.chunk_rows  # a byte counts as a cell
    return ResultTable([chunks], data.n_rows, N_BASE_COLUMNS + text_bytes + n_probabilities, names)


def _make_score_column(values: Array) -> pa.Array:
    """Return `values` as float32, with null for NaN."""
    return mask_as_null(from_numpy(np.isnan(values)), from_numpy(values.astype(np.float32)))
