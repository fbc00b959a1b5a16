"""Inductive prediction: labelling new rows with a stored model, in parallel."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dasklrr.blocks import RowBlocks, broadcast_value, compute_block_rows
from dasklrr.blocks.executors import get_executor
from dasklrr.errors import DasklrrError, InputError
from dasklrr.io import location
from dasklrr.io.arrow import from_numpy
from dasklrr.io.location import Location
from dasklrr.io.options import ReadOptions
from dasklrr.io.passthrough import unpack_passthrough
from dasklrr.io.readers import Batch, Source, is_key_applicable, open_features
from dasklrr.linalg.finite import find_non_finite, raise_if_non_finite
from dasklrr.pipeline import tables
from dasklrr.pipeline.destination import Destination
from dasklrr.pipeline.output import (
    MAX_BUFFERED_CELLS,
    ResultTable,
    WriteCounters,
    is_partitioned_output,
)
from dasklrr.pipeline.request import make_read_options, validate_read_options
from dasklrr.pipeline.stored_run import StoredRun, open_leased_model
from dasklrr.pipeline.workers import can_workers_read
from dasklrr.preprocessing.batch_correction import BATCH_PREDICTION_ERROR
from dasklrr.preprocessing.projection import SparseProjection
from dasklrr.store.dataset import as_floats
from dasklrr.store.job_state import Event, ProgressListener
from dasklrr.types import Json
from dasklrr.workflow.prediction import Predictor

# The maximum number of rows in a batch.
MAX_ROWS = 8192
# The maximum number of batches buffered from a file that only this process can read.
MAX_BATCHES = 16
# The run's read options that apply to all new data, unless they are overridden.
_INHERITED_OPTIONS = ["id_column", "label_column", "ignore_columns"]


def predict(
    data: Location,
    store: Location,
    out: Location,
    *,
    probabilities: bool = False,
    progress: ProgressListener | None = None,
    **options: Any,
) -> Json:
    """Label the new rows in `data` with the last finished model in `store`, without refitting.

    Parameters
    ----------
    data : str or path
        The path or URL of features of shape (n_rows, n_features), with the run's features.
    store : str or path
        A run store with a finished labelling or clustering.
    out : str or path
        The output: a .csv or .parquet table, or an .h5ad copy of AnnData input. Its columns are
        id, label, confidence, status, runner_up, unfamiliar and novelty.
    probabilities : bool, default=False
        Add a column of probabilities for each class.
    progress : callable, optional
        Called with each progress `Event`.
    **options
        Fields of `ReadOptions`. The run's id, label, ignored and passthrough columns are inherited.

    Returns
    -------
    dict
        ``data``, ``store``, ``out``, ``n_rows``, ``n_unreached``, ``n_unfamiliar`` (the rows
        flagged as novel) and ``seconds``.

    Raises
    ------
    InputError
        If `data` is invalid or has other features, the run used batch correction, or `out` may
        not be replaced.
    StoreError
        If `store` is missing, corrupt or has no finished model.
    """
    start, options = time.perf_counter(), validate_read_options(options, "predict")
    with open_leased_model(store, "predict") as run:
        if run.request.batch:
            raise InputError(BATCH_PREDICTION_ERROR)
        summary = _write_predictions(run, data, out, options, probabilities, progress)
    seconds = round(time.perf_counter() - start, 3)
    if progress:
        progress(Event("predict", 1.0, f"{seconds:.1f} s", done=True))
    return summary | {"seconds": seconds}


def _write_predictions(
    run: StoredRun,
    data: Location,
    out: Location,
    options: Json,
    probabilities: bool,
    progress: ProgressListener | None,
) -> Json:
    """Label `data`, read with `options`, by the model of `run`; return the locations and counts."""
    source, read_options = _open_new_data(run, location.resolve_location(data), options)
    inputs = [source.url, *run.list_inputs(out)]
    destination = Destination.from_arguments(
        out, source, inputs, read_options, probabilities, with_graph=False
    )
    class_names = tables.get_class_names(run.labels, run.n_clusters)
    predictor, projection = run.load_final_stage().predictor, run.load_projection()
    model = _BatchPredictor(predictor, projection, source, class_names, destination.probabilities)

    def report_progress(n_rows: int) -> None:
        if progress:
            fraction = n_rows / source.n_rows if source.n_rows else 0.0
            progress(Event("predict", fraction, f"{n_rows:,} rows"))

    counters, chunks = WriteCounters(report_progress), _iter_predictions(model, destination.url)
    try:
        table = ResultTable(chunks, source.n_rows, model.n_columns, class_names, _count_predictions)
        destination.write(table, counters, bool(run.n_clusters))
    except DasklrrError:
        with source.require_unchanged():  # a task may have failed because the file was modified
            raise
    return {"data": source.url, "store": run.url, "out": destination.url, **counters.counts}


def _open_new_data(run: StoredRun, url: str, options: Json) -> tuple[Source, ReadOptions]:
    """Open `url` with the features of `run`, and `options` merged over those it inherits."""
    request, inherited_names = run.request, list(_INHERITED_OPTIONS)
    if location.get_suffix(url) == location.get_suffix(request.data):
        inherited_names.append("samples")
    if (key := request.options.get("key")) and is_key_applicable(key, request.data, url):
        inherited_names.append("key")
    inherited = {name: value for name, value in request.options.items() if name in inherited_names}
    passthrough, feature_names = request.options.get("show", []), run.data.feature_names
    show = list(dict.fromkeys([*passthrough, *options.get("show", [])]))
    merged = make_read_options(inherited | options | {"show": show})
    source = open_features(
        url, merged, optional_columns=passthrough, fitted_features=feature_names or ()
    )
    return source.align_features(run.data.X.shape[1], feature_names), merged


@dataclass(frozen=True)
class _BatchPredictor:
    """The broadcast state with which a task converts a batch of `source` to a table chunk."""

    predictor: Predictor
    projection: SparseProjection | None
    source: Source
    class_names: pa.Array
    probabilities: bool

    @property
    def n_columns(self) -> int:
        """The approximate number of output cells per row. A byte of text counts as a cell."""
        n_probabilities = self.probabilities * len(self.class_names)
        return tables.N_BASE_COLUMNS + self.source.text_bytes + n_probabilities

    @property
    def batch_rows(self) -> int:
        if self.projection:
            input_rows = self.source.compute_block_rows()
        else:
            input_rows = compute_block_rows(None, self.source.n_features)
        output_rows = compute_block_rows(None, len(self.class_names))
        return self.source.limit_rows(min(input_rows, output_rows, MAX_ROWS))

    def iter_batches(self, start: int = 0, stop: int | None = None) -> Iterator[Batch]:
        sparse = self.projection is not None
        return self.source.iter_batches(self.batch_rows, start, stop, sparse=sparse)


def _iter_predictions(model: _BatchPredictor, out: str) -> Iterator[RowBlocks[pa.Table]]:
    """Yield the lazy chunks of the table `out`.

    Each task reads its own rows if the source allows that; otherwise this process reads them.
    """
    source, batch_rows, n_cores = model.source, model.batch_rows, get_executor().count_cores()
    bounds = [*(start for start, _ in source.plan_read_ranges(batch_rows)), source.n_rows or 0]
    max_span_rows = int(np.diff(bounds).max())
    n_buffered_spans = 1 if is_partitioned_output(out, source.n_rows) else n_cores
    fits_buffer = n_buffered_spans * max_span_rows * model.n_columns <= MAX_BUFFERED_CELLS
    has_usable_spans = max_span_rows == batch_rows or (len(bounds) > n_cores and fits_buffer)
    if can_workers_read(source) and len(bounds) > 2 and has_usable_spans:
        yield RowBlocks.from_bounds(bounds).map(_predict_span, broadcast_value(model))
        with source.require_unchanged():  # checked before an existing table is replaced
            return
    start, broadcast, batches = 0, broadcast_value(model), model.iter_batches()
    while buffer := list(islice(batches, min(2 * n_cores, MAX_BATCHES))):
        bounds = list(accumulate((batch.n_rows for batch in buffer), initial=start))
        blocks = RowBlocks.from_bounds(bounds).with_blocks(buffer)
        yield blocks.map(_predict_batch, blocks.with_blocks(bounds[:-1]), broadcast)
        start = bounds[-1]


def _predict_span(span: range, model: _BatchPredictor) -> pa.Table:
    pairs = zip(span[:: model.batch_rows], model.iter_batches(span.start, span.stop), strict=True)
    return pa.concat_tables(_predict_batch(batch, start, model) for start, batch in pairs)


def _predict_batch(batch: Batch, start: int, model: _BatchPredictor) -> pa.Table:
    """Return the table chunk for `batch`, whose first row has the index `start`."""
    source, class_names, span = model.source, model.class_names, range(start, start + batch.n_rows)
    X = as_floats(batch.X)
    raise_if_non_finite(find_non_finite(X, span), source.url, source.feature_names)
    X = model.projection(X) if model.projection else X
    scores, is_novel, novelty = model.predictor(X)
    codes, confidence, runner_up = tables.rank_classes(scores)
    columns = tables.make_base_columns(class_names, codes, confidence)
    columns["runner_up"] = tables.decode_classes(class_names, runner_up)
    columns["unfamiliar"] = from_numpy(is_novel)
    columns["novelty"] = from_numpy(novelty.astype(np.float32))
    columns |= tables.make_probability_columns(scores, class_names) if model.probabilities else {}
    texts = unpack_passthrough(batch.passthrough)
    return tables.make_table_chunk(columns, span, batch.ids, source.passthrough_columns, texts)


def _count_predictions(chunk: pa.Table) -> dict[str, int]:
    n_unreached, n_novel = chunk["label"].null_count, pc.sum(chunk["unfamiliar"]).as_py()
    return {"n_rows": len(chunk), "n_unreached": n_unreached, "n_unfamiliar": n_novel}
