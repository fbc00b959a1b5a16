"""Reading a job's rows, batches and graph for `workflow.preparation`."""

import math

import pyarrow as pa

from dasklrr.errors import LimitError
from dasklrr.io.arrow import to_numpy
from dasklrr.io.readers import MAX_FEATURES
from dasklrr.io.readers.base import normalize_column_name
from dasklrr.io.readers.graph_file import GraphFile
from dasklrr.labels import Labels
from dasklrr.pipeline.graph_input import align_graph_to_rows
from dasklrr.pipeline.request import Request
from dasklrr.preprocessing.batch_correction import Batches
from dasklrr.preprocessing.projection import PROJECTED_SCALING
from dasklrr.store.dataset import StoredDataset, as_floats, iter_text_chunks
from dasklrr.store.stage_cache import StoredStageCache, is_small
from dasklrr.workflow.graph import JobInputs
from dasklrr.workflow.preparation import prepare_inputs
from dasklrr.workflow.stages import NO_CACHE


def prepare_stored_inputs(
    request: Request,
    data: StoredDataset,
    graph: GraphFile | None = None,
    labels: Labels | None = None,
    cache: StoredStageCache | None = None,
) -> JobInputs:
    """Return the inputs of the job `request` on the stored `data`, with the user's `graph`."""
    settings, n_features = request.settings, data.X.shape[1]
    if (
        n_features > MAX_FEATURES
        and settings.get("scaling", PROJECTED_SCALING) != PROJECTED_SCALING
    ):
        raise LimitError(
            f"scaling={settings['scaling']} densifies sparse rows, which supports at most "
            f"{MAX_FEATURES:,} features, not {n_features:,}; use scaling={PROJECTED_SCALING}"
        )
    W = None if graph is None else align_graph_to_rows(graph, data).sorted_indices()
    if batches := _read_batch_column(data, request.batch) if request.batch else None:
        batches.warn_if_unlabelled(labels if request.n_clusters is None else None)
    X = data.X.rows().map(as_floats)
    X = X.persist() if is_small(8 * math.prod(data.X.shape)) else X
    if cache:
        cache.keys.register(X, data.digest)
    return prepare_inputs(X, data.is_sparse, settings, cache or NO_CACHE, batches=batches, graph=W)


def _read_batch_column(data: StoredDataset, column: str) -> Batches:
    """Return each row's batch, from the passthrough `column` of `data`."""
    names = [normalize_column_name(name.rpartition("/")[2]) for name in (*data.shown_names, column)]
    stored = data.shown[names.index(names[-1])]
    encoded = pa.concat_arrays(iter_text_chunks(stored)).dictionary_encode()
    return Batches(to_numpy(encoded.indices), encoded.dictionary.to_pylist())
