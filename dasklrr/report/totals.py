"""Each row's predicted class, and the report's sums over all rows."""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from dasklrr.blocks import RowBlocks
from dasklrr.pipeline.stored_run import StoredRun
from dasklrr.pipeline.tables import NO_LABELS, rank_classes
from dasklrr.types import Array
from dasklrr.workflow.clustering import ClusteringJob

#: The lower edges of the confidence bins.
THRESHOLDS = np.arange(100) / 100
MAX_LISTED = 10
#: The class codes of rows that no label reaches, and of rows annotated as out-of-class.
UNREACHED, OUT_OF_CLASS = -1, -2


class Predictions(NamedTuple):
    """A class code and its confidence for each row."""

    codes: Array
    confidence: Array


class Totals(NamedTuple):
    """Sums over the rows. All but `class_sizes` and `outliers` exclude the annotated rows."""

    class_sizes: Array
    n_unreached: int
    #: The number of rows and their summed confidence, by class.
    n_inferred: Array
    confidence_sums: Array
    #: The same by confidence bin.
    histogram: Array
    binned_confidence_sums: Array
    #: At [a, b], the expected number of rows of class b among those with class a and runner-up b.
    confusion: sp.csr_array
    #: The highest outlier scores, as (score, row index, class code).
    outliers: list[tuple[float, int, int]]

    def compute_coverage(self) -> tuple[Array, Array, Array]:
        """Return the count, fraction and mean confidence of the rows at or above each threshold.

        The fraction is of all rows without an annotation, including the unreached ones.
        """
        counts = np.cumsum(self.histogram[::-1])[::-1]
        sums = np.cumsum(self.binned_confidence_sums[::-1])[::-1]
        return counts, counts / max(counts[0] + self.n_unreached, 1), sums / np.maximum(counts, 1)

    def find_confused_pairs(self) -> list[tuple[int, int, float]]:
        """Return the `MAX_LISTED` largest (class, class, expected number of confused rows)."""
        pairs = sp.triu(self.confusion + self.confusion.T, format="coo")
        largest = np.argsort(-pairs.data, kind="stable")[:MAX_LISTED]
        return [(int(pairs.row[i]), int(pairs.col[i]), float(pairs.data[i])) for i in largest]


def compute_totals(
    run: StoredRun, outliers: RowBlocks[Array], n_classes: int
) -> tuple[RowBlocks[Predictions], Totals]:
    """Return the predictions of `run` and their totals, in one pass with the scores `outliers`."""
    labels = (run.labels.rows, run.labels.codes) if run.labels else NO_LABELS
    if isinstance(job := run.result, ClusteringJob):
        codes, confidence = job.clustering.labels, job.clustering.confidence
        labelled = codes.partition_indices(*labels)
        top_two = codes.map(_rank_cluster_block, confidence.rechunk(codes.bounds), labelled)
    else:
        annotations, labelling = run.load_labelling("a report")
        labelled = labelling.probabilities.partition_indices(*labels)
        out_of_class = labelled.partition_indices(annotations.outside)
        top_two = labelling.probabilities.map(_rank_class_block, labelled, out_of_class)
    outliers, spans = outliers.rechunk(labelled.bounds), labelled.get_row_ranges()
    predictions, totals = top_two.map_reduce(_sum_block, outliers, labelled, spans, n_classes)
    return predictions, totals._replace(outliers=sorted(totals.outliers, reverse=True)[:MAX_LISTED])


def _rank_cluster_block(
    codes: Array, confidence: Array, labelled: tuple[Array, Array]
) -> tuple[Predictions, Predictions]:
    """Return the clusters, with the seed labels `labelled` applied, and no runners-up."""
    codes = codes.copy()
    codes[labelled[0]] = labelled[1]
    runners_up = Predictions(np.full_like(codes, -1), np.zeros_like(confidence))
    return Predictions(codes, confidence), runners_up


def _rank_class_block(
    probabilities: Array, labelled: tuple[Array, Array], out_of_class: tuple[Array]
) -> tuple[Predictions, Predictions]:
    """Return the predicted classes and the runners-up."""
    codes, confidence, runner_up = rank_classes(probabilities, labelled)
    codes[out_of_class[0]] = OUT_OF_CLASS
    runners_up = Predictions(runner_up, probabilities[np.arange(len(codes)), runner_up])
    return Predictions(codes, confidence), runners_up


def _sum_block(
    top_two: tuple[Predictions, Predictions],
    outliers: Array,
    labelled: tuple[Array, Array],
    span: range,
    n_classes: int,
) -> tuple[Predictions, Totals]:
    (codes, confidence), (runner_up, runner_up_confidence) = top_two
    is_inferred = codes >= 0
    is_inferred[labelled[0]] = False
    confidence, has_runner_up = confidence[is_inferred].clip(0, 1), is_inferred & (runner_up >= 0)
    bins = np.searchsorted(THRESHOLDS.astype(confidence.dtype), confidence, side="right") - 1
    pairs = codes[has_runner_up], runner_up[has_runner_up]
    pair_weights = runner_up_confidence[has_runner_up].astype(float)
    top_outliers = np.argsort(-outliers, kind="stable")[:MAX_LISTED]
    return top_two[0], Totals(
        np.bincount(codes[codes >= 0], minlength=n_classes),
        int(np.count_nonzero(codes == UNREACHED)),
        np.bincount(codes[is_inferred], minlength=n_classes),
        np.bincount(codes[is_inferred], confidence, n_classes),
        np.bincount(bins, minlength=len(THRESHOLDS)),
        np.bincount(bins, confidence, len(THRESHOLDS)),
        sp.csr_array((pair_weights, pairs), (n_classes, n_classes)),
        [(float(outliers[i]), span[i], int(codes[i])) for i in top_outliers],
    )
