"""Read-only access to a finished run. It needs no cluster and no ownership of the store."""

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property

from numpy.typing import ArrayLike

from dasklrr.config import ModelConfig
from dasklrr.errors import DasklrrWarning, InputError, StoreError
from dasklrr.graph.edges import Graph
from dasklrr.io import location
from dasklrr.io.annotations import Annotations
from dasklrr.io.location import Location
from dasklrr.io.options import ReadOptions
from dasklrr.model_selection.result import SelectionResult
from dasklrr.pipeline.memory import reserve_reader_memory
from dasklrr.pipeline.request import Request, make_read_options, validate_read_options
from dasklrr.preprocessing.projection import SparseProjection
from dasklrr.representation.result import Representation
from dasklrr.store import job_state
from dasklrr.store.dataset import StoredDataset
from dasklrr.store.migrations import SCHEMA
from dasklrr.store.run_store import RunStore, classify_missing_file
from dasklrr.store.serialization import count_stored_bytes, load_tree
from dasklrr.types import Json
from dasklrr.workflow.clustering import ClusteringJob, ClusteringResult
from dasklrr.workflow.graph import GraphJob, RepresentationJob
from dasklrr.workflow.labelling import LabellingJob
from dasklrr.workflow.propagation import LabellingResult


class StoredRun:
    """The stored stages of one job, open for reading. Create it with `open_run`.

    Arrays with one row per sample are read lazily, and every chunk's checksum is verified.

    Attributes
    ----------
    url : str
        The URL of the run store.
    data : StoredDataset
        The stored copy of the input. ``data.X.rows()`` gives the features as `RowBlocks` of
        shape (n_rows, n_features).
    labels : Annotations or None
        The labels that the job used.
    classes : list of str
        The class names, in the order of their codes.
    n_rows : int
        The number of rows.
    request : Request
        The job's inputs and user-fixed settings.
    summary : dict
        The summary that the job returned.
    """

    def __init__(self, store: RunStore, record: Json) -> None:
        self.store, self.url = store, store.url
        self._stages: Json = record.get("stages", {})
        self.data = self.load_stage("ingest", StoredDataset)
        labels = self.load_stage("labels", Annotations) if "labels" in self._stages else None
        self.labels = labels or None
        self.request = Request(**record["request"])
        self.summary: Json = record["summary"] or {}
        self.n_rows = self.data.n_rows
        self.classes = self.labels.classes if self.labels else []

    @cached_property
    def job(self) -> RepresentationJob:
        """The results of all finished stages, from the representation on.

        ``job.config`` is the resolved configuration, and
        ``job.representation.fit.embedding.gather()`` the embedding, with one row per sample. Later
        stages add ``graph``, and ``labelling`` or ``clustering``. Raises `StoreError` if the run
        has no representation.
        """
        if self._stages.keys() & job_state.FINAL_STAGES:
            return self.result
        representation = self.load_stage("represent", Representation)
        if "choose" not in self._stages and "recipe" in self.summary:  # no labels, so no selection
            selection = SelectionResult(ModelConfig(**self.summary["recipe"]))
        else:
            selection = self.load_stage("choose", SelectionResult)
        if "graph" in self._stages:
            return GraphJob(selection, representation, self.load_stage("graph", Graph))
        return RepresentationJob(selection, representation)

    @cached_property
    def result(self) -> LabellingJob | ClusteringJob:
        """Like `job`, but raises `StoreError` if the run has no labelling or clustering."""
        final = self.load_final_stage()
        selection = self.load_stage("choose", SelectionResult)
        representation = self.load_stage("represent", Representation)
        graph = self.load_stage("graph", Graph)
        if isinstance(final, ClusteringResult):
            return ClusteringJob(selection, representation, graph, final)
        return LabellingJob(selection, representation, graph, final)

    @cached_property
    def n_clusters(self) -> int | None:
        """The number of clusters, requested or estimated; None for a labelling."""
        if isinstance(self.request.n_clusters, str):
            return self.load_stage("cluster", ClusteringResult).n_clusters
        return self.request.n_clusters

    def load_final_stage(self) -> LabellingResult | ClusteringResult:
        """Load only the labelling or clustering, which includes its predictor."""
        if self.request.n_clusters:
            return self.load_stage("cluster", ClusteringResult)
        return self.load_stage("propagate", LabellingResult)

    def load_projection(self) -> SparseProjection | None:
        """Load the projection to apply to new rows before the predictor, if the run has one."""
        return self.load_stage("project", SparseProjection) if "project" in self._stages else None

    def load_labelling(self, purpose: str) -> tuple[Annotations, LabellingResult]:
        """Return the annotations and the labelling. The error for a clustering names `purpose`."""
        labelling = self.load_final_stage()
        if not isinstance(labelling, LabellingResult) or self.labels is None:
            raise InputError(
                f'{self.url} is a clustering; {purpose} needs a run of "dasklrr label"'
            )
        return self.labels, labelling

    def get_read_options(self, options: Json) -> ReadOptions:
        """Return the run's read options with `options` merged over them."""
        options = validate_read_options(options, "this command")
        self.data.require_passthrough(options.get("show", ()), self.url)
        return make_read_options(self.request.options | options)

    def list_inputs(self, out: Location) -> list[str]:
        """Return the inputs that `out` must not overlap, and that limit its permissions.

        The store's root bounds access to everything below it. Unless `out` overlaps the store, the
        root's metadata file therefore represents it, which saves a `stat` call per stored chunk.
        """
        is_overlapping = location.is_overlapping(location.resolve_location(out), self.url)
        return [self.url if is_overlapping else f"{self.url}/zarr.json", *self.request.inputs]

    def load_stage[T](self, stage: str, result_type: type[T]) -> T:
        """Load the result of `stage`. `result_type` only informs the type checker."""
        manifest = self._read_manifest(stage)
        directory = self.store.get_version_directory(stage, manifest)
        return load_tree(manifest["result"], directory, SCHEMA)

    def ids(self, rows: ArrayLike) -> list[str]:
        """Return the ids of `rows`, reading only the chunks that contain them.

        Parameters
        ----------
        rows : array-like of int, shape (n,)
            Row indices, in any order.

        Returns
        -------
        list of str
            The id of each row, or its index as text if the data has no ids.
        """
        return self.data.get_ids(rows)

    def shown(self, rows: ArrayLike) -> dict[str, list[str]]:
        """Return the values of `rows` in the passthrough columns, those named by ``--show``.

        Parameters
        ----------
        rows : array-like of int, shape (n,)
            Row indices, in any order.

        Returns
        -------
        dict of str to list of str
            The n values of each column, by column name.
        """
        return self.data.get_passthrough(rows)

    def count_loaded_bytes(self) -> int:
        """Return the size of the arrays that loading every stage reads into this process."""
        return sum(count_stored_bytes(self._read_manifest(name), "array") for name in self._stages)

    def lease_model(self) -> AbstractContextManager[None]:
        """Return a context within which newer jobs do not delete this run's results."""
        return self.store.lease_versions([stage["version"] for stage in self._stages.values()])

    def _read_manifest(self, stage: str) -> Json:
        if stage in self._stages:
            version = self._stages[stage]["version"]
            if manifest := self.store.read_manifest(stage, version):
                return manifest
            raise classify_missing_file(f"{self.url}/{stage}/{version}/zarr.json")
        raise StoreError(
            f"{self.url} has not finished the stage {stage!r} for its latest data and settings; "
            'run "dasklrr label", "propagate" or "cluster" to completion first'
        )


def open_run(store: Location) -> StoredRun:
    """Open a run store for reading.

    Parameters
    ----------
    store : str or path
        The path or URL of the run store.

    Returns
    -------
    StoredRun
        The stages of the latest job if it has finished, otherwise those of the last finished model.

    Raises
    ------
    StoreError
        If `store` is missing, corrupt or has no ingested data.

    Warns
    -----
    DasklrrWarning
        If the latest job is unfinished, so that an older model is returned.
    """
    run_store = RunStore(store)
    record = run_store.read_job_record() or {}
    return StoredRun(run_store, record) if record.get("state") == "finished" else open_model(store)


def open_model(store: Location) -> StoredRun:
    """Open the last finished model in `store`. Warn if a later job has not replaced it."""
    run_store = RunStore(store)
    record = run_store.read_job_record() or {}
    if not (model := job_state.get_finished_model(record)):
        return StoredRun(run_store, record)
    if record["state"] != "finished" or not job_state.FINAL_STAGES & record["stages"].keys():
        warnings.warn(
            f"using the model of {model['request']['data']} that was finished at "
            f"{job_state.format_local_time(model['finished'])}; the latest job on {run_store.url} "
            f"({record['command']}: {job_state.get_job_status(record)}) has not replaced it",
            DasklrrWarning,
            stacklevel=2,
        )
    return StoredRun(run_store, model)


@contextmanager
def open_leased_model(store: Location, command: str) -> Iterator[StoredRun]:
    """Yield the last finished model of `store`, leased and with memory reserved for `command`."""
    run = open_model(store)
    with (
        run.lease_model(),
        reserve_reader_memory(run.data, len(run.classes), run.count_loaded_bytes(), command),
    ):
        yield run
