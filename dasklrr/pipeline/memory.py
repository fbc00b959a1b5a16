"""Estimates of the memory that a job's process needs, excluding blocks that can be spilled."""

from contextlib import AbstractContextManager

from dasklrr.active_learning.suggestions import SUGGESTION_SAMPLE_SIZE
from dasklrr.blocks import compute_block_rows
from dasklrr.blocks.executors import reserve_memory
from dasklrr.blocks.sparse import PROJECTION_COMPONENTS
from dasklrr.labels import Labels
from dasklrr.pipeline.ingestion import TEXT_COPIES
from dasklrr.pipeline.request import Request
from dasklrr.preprocessing.projection import MAX_COLUMNS, PROJECTION_SAMPLE_SIZE
from dasklrr.store.dataset import StoredDataset
from dasklrr.workflow.preparation import is_projected

# The largest samples of rows, columns and labels that any stage holds in memory.
MAX_SAMPLED_ROWS, MAX_SAMPLED_COLUMNS, MAX_SAMPLED_LABELS = 50_000, 1024, 2048
# Bytes for a row's neighbours, for each of its values and for each score, copies included.
ROW_BYTES, VALUE_BYTES, SCORE_BYTES = 2000, 8, 20
# In-memory models are fitted on this many rows, at this many bytes per row and column or label.
MAX_FITTED_ROWS, FITTED_VALUE_BYTES = 8192, 16
# Bytes to fit a projection, per component of each sampled row and column.
PROJECTED_VALUE_BYTES = 10
# Bytes to select suggestions, per pair of sampled rows.
SUGGESTION_PAIR_BYTES = 13
# Less task memory m means more shards, and a shuffle keeps a record for each pair of shards: about
# (n_rows / m)^2. Their number stays small while m >= SHUFFLE_BYTES * n_rows^(2/3).
SHUFFLE_BYTES = 10_000


def reserve_job_memory(
    data: StoredDataset, labels: Labels | None, request: Request, graph_bytes: int = 0
) -> AbstractContextManager[None]:
    """Reserve the memory for the job `request`; raise `LimitError` if it exceeds the limit.

    `graph_bytes` is the memory that a precomputed graph takes.
    """
    n_rows, n_columns = data.X.shape
    description, projection_bytes = f"a job on {n_rows:,} x {n_columns:,} values", 0
    block_rows = compute_block_rows(n_rows, n_columns) if data.is_sparse else data.X.chunk_rows
    if is_projected(data.X.shape, data.is_sparse, request.settings):
        n_vectors = min(n_rows, PROJECTION_SAMPLE_SIZE) + min(n_columns, MAX_COLUMNS)
        projection_bytes = PROJECTED_VALUE_BYTES * PROJECTION_COMPONENTS * n_vectors
        n_columns, block_rows = PROJECTION_COMPONENTS, data.X.chunk_rows
    n_clusters = request.n_clusters if isinstance(request.n_clusters, int) else 0
    n_classes = n_clusters or (labels.n_classes if labels else 0)
    description += f" in {n_classes:,} classes" if n_classes else ""
    max_rank = request.settings.get("rank") or MAX_SAMPLED_COLUMNS
    n_sampled_columns = min(n_columns, 2 * max_rank, MAX_SAMPLED_COLUMNS)
    n_labels = min(len(labels or ()), MAX_SAMPLED_LABELS)

    row_bytes = ROW_BYTES + VALUE_BYTES * n_sampled_columns + SCORE_BYTES * n_classes
    sample_bytes = min(n_rows, MAX_SAMPLED_ROWS) * row_bytes
    fit_bytes = FITTED_VALUE_BYTES * min(n_rows, MAX_FITTED_ROWS) * (n_sampled_columns + n_labels)
    block_bytes = block_rows * (VALUE_BYTES * n_columns + SCORE_BYTES * n_classes)
    gram_bytes = 5 * VALUE_BYTES * min(n_rows, n_columns, MAX_SAMPLED_COLUMNS) ** 2
    text_bytes = TEXT_COPIES * data.measure_text_bytes()
    shuffle_bytes = int(SHUFFLE_BYTES * n_rows ** (2 / 3))
    # The padded copy of a precomputed graph takes up to a third of the reader's peak, in blocks.
    task_bytes = max(block_bytes, text_bytes, gram_bytes, shuffle_bytes, graph_bytes // 3)
    process_bytes = max(sample_bytes + fit_bytes, projection_bytes, text_bytes) + graph_bytes
    return reserve_memory(process_bytes, task_bytes, description)


def reserve_reader_memory(
    data: StoredDataset, n_classes: int, model_bytes: int, command: str
) -> AbstractContextManager[None]:
    """Reserve memory for a `command` that loads `model_bytes` and scans the scores of `data`."""
    n_pairs = min(data.n_rows, SUGGESTION_SAMPLE_SIZE) ** 2 if command == "suggest" else 0
    text_bytes = TEXT_COPIES * data.measure_text_bytes()
    task_bytes = max(SCORE_BYTES * data.X.chunk_rows * n_classes, text_bytes)
    process_bytes = model_bytes + max(SUGGESTION_PAIR_BYTES * n_pairs, text_bytes)
    classes = f" in {n_classes:,} classes" if n_classes else ""
    return reserve_memory(process_bytes, task_bytes, f"{command} on {data.n_rows:,} rows{classes}")
