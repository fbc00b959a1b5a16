"""The entry point `suggest`. The package imports it eagerly, so it loads no numerical library."""

from typing import Any

from dasklrr.io.location import Location
from dasklrr.store.job_state import ProgressListener
from dasklrr.types import Json


def suggest(
    store: Location | None = None,
    count: int = 20,
    out: Location = "suggestions.csv",
    *,
    data: Location | None = None,
    audit: bool = False,
    seed: int | None = None,
    progress: ProgressListener | None = None,
    **options: Any,
) -> Json:
    """Write a table of rows to label next. Once filled in, it is a label file.

    From a labelled `store`, the rows are an active-learning query, the most informative first.
    From `data`, or from a store without labels, they are representative rows for a cold start.

    Parameters
    ----------
    store : str or path, optional
        The run store. With `data`, it receives the copy of the data unless it holds a run.
    count : int, default=20
        The number of rows to select.
    out : str or path, default="suggestions.csv"
        The output table: .csv, .parquet or .xlsx.
    data : str or path, optional
        A feature file of shape (n_rows, n_features), for a cold start.
    audit : bool, default=False
        Draw a uniform random test sample of the store's unlabelled rows, for `evaluate`.
    seed : int, optional
        The random seed. By default the model's for an active-learning query, otherwise 0.
    progress : callable, optional
        Called with each progress `Event` while `data` is ingested.
    **options
        Fields of `ReadOptions`, such as `id_column` or `show`.

    Returns
    -------
    dict
        ``out``, ``n_suggested`` and ``next``, a description of the next step. An active-learning
        query adds ``n_unreached``, the number of selected rows without a prediction.

    Raises
    ------
    InputError
        If both `store` and `data` are None, `audit` is combined with `data`, no row is left to
        select, or `out` may not be replaced.
    StoreError
        If `store` is missing, corrupt or lacks a required stage.
    """
    from dasklrr.pipeline.suggestion_table import write_suggestions

    return write_suggestions(store, count, out, data, audit, seed, progress, options)
