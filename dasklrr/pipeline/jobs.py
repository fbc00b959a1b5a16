"""The commands that write to a run store. Each reuses every stage whose inputs are unchanged."""

import os
import warnings
from dataclasses import replace
from typing import Any

from dasklrr.cluster.count import ClusterCountSpec
from dasklrr.errors import DasklrrWarning, InputError
from dasklrr.io import location
from dasklrr.io.directory import StorageDirectory
from dasklrr.io.location import Location
from dasklrr.pipeline.request import LabelFiles, Request, read_last_request
from dasklrr.pipeline.run import Run
from dasklrr.store.groups import read_group
from dasklrr.store.job_state import ProgressListener, get_finished_model
from dasklrr.store.run_store import RunStore
from dasklrr.types import Json


def label(
    data: Location,
    labels: LabelFiles,
    out: Location,
    store: Location | None = None,
    *,
    probabilities: bool = False,
    progress: ProgressListener | None = None,
    **settings: Any,
) -> Json:
    """Classify every row of `data` from a few labelled rows, and write the result table.

    A rerun reuses every stage in `store` whose inputs and settings are unchanged.

    Parameters
    ----------
    data : str or path
        The path or URL of the features, of shape (n_rows, n_features).
    labels : str, path, sequence of them, or None
        Files of ids and labels. If None, the label column of `data` is used.
    out : str or path
        The output: a .csv or .parquet table, or an .h5ad copy of AnnData input.
    store : str or path, optional
        The run store. By default `out` with the suffix .zarr.
    probabilities : bool, default=False
        Add a column of probabilities for each class.
    progress : callable, optional
        Called with each progress `Event`.
    **settings
        Fields of `ModelConfig` and `ReadOptions`; also `graph`, a precomputed graph, and `batch`,
        the column for batch correction. Each has the meaning of the flag of that name.

    Returns
    -------
    dict
        The summary that ``--json`` prints, including ``n_rows``, ``n_classes``, ``n_unreached``,
        ``recipe`` (the resolved configuration), ``choice`` (model selection and metrics) and
        ``stages`` (each stage's time and whether it was reused).

    Raises
    ------
    InputError
        If an input or setting is invalid, or `out` may not be replaced.
    LimitError
        If the job would exceed the memory limit.
    StoreError
        If `store` is unusable, or a newer job takes ownership of it.
    """
    request = Request(location.resolve_location(data)).with_overrides(labels, settings)
    store = store or _choose_default_store(out, request)
    return Run("label", request, store, out, probabilities).execute(progress)


def cluster(
    data: Location,
    n_clusters: int | str = "auto",
    out: Location | None = None,
    store: Location | None = None,
    labels: LabelFiles = None,
    *,
    resolution: float = 1.0,
    progress: ProgressListener | None = None,
    **settings: Any,
) -> Json:
    """Partition the rows of `data` by spectral clustering, and write the result table.

    Parameters
    ----------
    data : str or path
        The path or URL of the features, of shape (n_rows, n_features).
    n_clusters : int or "auto", default="auto"
        The number of clusters. "auto" estimates it.
    out : str or path
        The output: a .csv or .parquet table, or an .h5ad copy of AnnData input. Required.
    store : str or path, optional
        The run store. By default `out` with the suffix .zarr.
    labels : str, path or sequence of them, optional
        Files of labels that seed and name clusters. A label column of `data` is ignored.
    resolution : float, default=1.0
        A factor on the estimated number of clusters. Needs ``n_clusters="auto"``.
    progress : callable, optional
        Called with each progress `Event`.
    **settings
        As for `label`.

    Returns
    -------
    dict
        The summary, as for `label`, including ``n_clusters`` and ``n_components``.

    Raises
    ------
    InputError, LimitError, StoreError
        As for `label`.
    """
    if out is None:
        raise InputError('cluster needs an output table; pass out, such as out="clusters.csv"')
    spec = ClusterCountSpec.from_arguments(n_clusters, resolution)
    url = location.resolve_location(data)
    request = Request(url, n_clusters=spec.n_clusters or "auto", resolution=spec.resolution)
    request = request.with_overrides(labels, settings)
    store = store or _choose_default_store(out, request)
    return Run("cluster", request, store, out).execute(progress)


def ingest(
    data: Location,
    store: Location,
    labels: LabelFiles = None,
    *,
    progress: ProgressListener | None = None,
    **settings: Any,
) -> Json:
    """Copy `data` into `store`, starting a run that `represent`, `graph` and `propagate` continue.

    Parameters
    ----------
    data : str or path
        The path or URL of the features, of shape (n_rows, n_features).
    store : str or path
        The run store. It is created if it does not exist.
    labels : str, path or sequence of them, optional
        Files of ids and labels. By default the label column of `data`, if it has one.
    progress : callable, optional
        Called with each progress `Event`.
    **settings
        As for `label`. They are stored for the later stages.

    Returns
    -------
    dict
        The summary, as for `label`, without the entries that describe a model.

    Raises
    ------
    InputError, LimitError, StoreError
        As for `label`.
    """
    request = Request(location.resolve_location(data)).with_overrides(labels, settings)
    return Run("ingest", request, store).execute(progress)


def represent(
    store: Location,
    labels: LabelFiles = None,
    *,
    progress: ProgressListener | None = None,
    **settings: Any,
) -> Json:
    """Continue the run in `store` up to and including the representation.

    Parameters
    ----------
    store : str or path
        A run store with ingested data.
    labels : str, path or sequence of them, optional
        Label files that replace those of the run.
    progress : callable, optional
        Called with each progress `Event`.
    **settings
        As for `label`, merged over those of the run. Passing any setting of this stage discards
        the run's earlier settings of this stage.

    Returns
    -------
    dict
        The summary, as for `label`, including ``rank``, ``lam``, ``objective`` and ``solver``.

    Raises
    ------
    InputError, LimitError, StoreError
        As for `label`. `StoreError` also if `store` has no data.
    """
    request = read_last_request(store).with_overrides(labels, settings, "represent")
    return Run("represent", request, store).execute(progress)


def graph(
    store: Location,
    labels: LabelFiles = None,
    *,
    progress: ProgressListener | None = None,
    **settings: Any,
) -> Json:
    """Continue the run in `store` up to and including the graph.

    Parameters
    ----------
    store : str or path
        A run store with ingested data.
    labels : str, path or sequence of them, optional
        Label files that replace those of the run.
    progress : callable, optional
        Called with each progress `Event`.
    **settings
        As for `represent`.

    Returns
    -------
    dict
        The summary, as for `represent`, and the ``recall`` of the neighbour search.

    Raises
    ------
    InputError, LimitError, StoreError
        As for `represent`.
    """
    request = read_last_request(store).with_overrides(labels, settings, "graph")
    return Run("graph", request, store).execute(progress)


def propagate(
    store: Location,
    labels: LabelFiles = None,
    out: Location | None = None,
    *,
    probabilities: bool = False,
    progress: ProgressListener | None = None,
    **settings: Any,
) -> Json:
    """Continue the run in `store` through label propagation.

    Parameters
    ----------
    store : str or path
        A run store with ingested data.
    labels : str, path or sequence of them, optional
        Label files that replace those of the run. Required if the run has no labels.
    out : str or path, optional
        The output, as for `label`. By default the result is only stored.
    probabilities : bool, default=False
        Add a column of probabilities for each class. Needs `out`.
    progress : callable, optional
        Called with each progress `Event`.
    **settings
        As for `represent`.

    Returns
    -------
    dict
        The summary, as for `label`.

    Raises
    ------
    InputError, LimitError, StoreError
        As for `represent`.
    """
    request = read_last_request(store).with_overrides(labels, settings, "propagate")
    request = replace(request, n_clusters=None)
    return Run("propagate", request, store, out, probabilities).execute(progress)


def _choose_default_store(out: Location, request: Request) -> str:
    """Return the default store for the table `out`: r.zarr for r.parquet.

    It is r.parquet.zarr if that exists, or if r.zarr has the model of another table.
    """
    url = location.resolve_location(out)
    default, fallback = f"{os.path.splitext(url)[0]}.zarr", f"{url}.zarr"
    if not (_has_other_model(default, url, request) or StorageDirectory(fallback).list_names()):
        return default
    message = f"{default} is reserved for another table's model, so this run's store is {fallback}"
    warnings.warn(message, DasklrrWarning, stacklevel=3)
    return fallback


def _has_other_model(store: str, out: str, request: Request) -> bool:
    """Return whether the model in `store` differs in its table's suffix and in data or task."""
    is_store = StorageDirectory(store).list_names() and read_group(StorageDirectory(store))
    if not (is_store and (model := get_finished_model(RunStore(store).read_job_record() or {}))):
        return False
    previous, previous_out = Request(**model["request"]), (model["summary"] or {}).get("out") or out
    is_same_task = (previous.n_clusters is None) == (request.n_clusters is None)
    is_same_job = is_same_task and location.is_within(request.data, previous.data)
    return not is_same_job and location.get_suffix(previous_out) != location.get_suffix(out)
