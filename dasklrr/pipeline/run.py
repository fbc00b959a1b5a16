"""The execution of a command: validate the inputs, acquire the store, compute, write."""

import time
from dataclasses import asdict
from functools import partial
from typing import Any

from dasklrr.blocks.iteration import use_pass_listener
from dasklrr.errors import InputError, StoreError
from dasklrr.io import location
from dasklrr.io.annotations import Annotations
from dasklrr.io.arrow import is_empty, to_numpy
from dasklrr.io.labels import read_column_labels, read_labels
from dasklrr.io.location import Location
from dasklrr.io.readers import open_features
from dasklrr.io.readers.row_order import validate_row_references
from dasklrr.model_selection.candidates import resolve_explicit_config
from dasklrr.model_selection.result import SelectionResult
from dasklrr.pipeline.destination import Destination
from dasklrr.pipeline.graph_input import open_graph
from dasklrr.pipeline.ingestion import copy_source, join_label_files
from dasklrr.pipeline.memory import reserve_job_memory
from dasklrr.pipeline.output import WriteCounters
from dasklrr.pipeline.preparation import prepare_stored_inputs
from dasklrr.pipeline.request import Request, make_read_options, read_last_request
from dasklrr.pipeline.run_diff import compare_runs
from dasklrr.pipeline.summary import describe_model
from dasklrr.pipeline.tables import build_clustering_table, build_labelling_table
from dasklrr.pipeline.workers import check_workers
from dasklrr.store.arrays import StoredArray
from dasklrr.store.dataset import StoredDataset, iter_text_chunks
from dasklrr.store.groups import compute_digest
from dasklrr.store.job_state import Event, JobState, ProgressListener
from dasklrr.store.run_store import RunStore
from dasklrr.store.serialization import to_json_value
from dasklrr.store.stage_cache import StoredStageCache
from dasklrr.types import Json
from dasklrr.workflow.clustering import ClusteringJob, run_clustering_job, select_clustering_model
from dasklrr.workflow.graph import RepresentationJob, run_graph_stage, run_representation_stage
from dasklrr.workflow.labelling import LabellingJob, run_labelling_job, select_labelling_model

_LABELLING_COMMANDS = ("label", "propagate")


class Run:
    """One `command` on a run `store`. Construction validates `request`; `execute` runs it."""

    def __init__(
        self,
        command: str,
        request: Request,
        store: Location,
        out: Location | None = None,
        probabilities: bool = False,
    ) -> None:
        if probabilities and out is None:
            raise InputError("--probabilities adds columns to a table; name one with --out")
        self.start_time = time.perf_counter()
        self.command, self.request, self.url = command, request, location.resolve_location(store)
        self.options = make_read_options(request.options)
        self.source = self.destination = None
        # A later stage falls back to the store's copy of an input that no longer exists.
        starts_run = command in ("ingest", "label", "cluster")
        if starts_run or location.list_files(request.data):
            self.source = open_features(request.data, self.options)
        has_stored_labels = not starts_run and request.labels == read_last_request(self.url).labels
        use_stored_labels = has_stored_labels and not any(map(location.list_files, request.labels))
        label_urls = [] if use_stored_labels else request.labels
        self.label_files = [read_labels(url, self.options) for url in label_urls]
        if self.source and not (request.labels or self.source.has_labels):
            self._raise_if_labels_required()
        self.graph = open_graph(request)
        if self.source:
            validate_row_references(self.source, [*self.label_files, self.graph])
        request.validate_store(self.url)
        if out is not None:
            inputs = [*request.inputs, self.url]
            self.destination = Destination.from_arguments(
                out, self.source, inputs, self.options, probabilities, with_graph=True
            )

    def execute(self, listener: ProgressListener | None) -> Json:
        """Run the stages, reporting progress to `listener`, and return the summary."""
        inputs = [*self.request.inputs, *(self.source.dependencies if self.source else ())]
        store = RunStore(self.url, create=True, inputs=inputs)
        state = JobState(store, self.command, asdict(self.request), listener)
        with state, use_pass_listener(state.record_progress):
            cache = StoredStageCache(state)
            return cache.run_with_repair(lambda: self._run_stages(cache))

    def _run_stages(self, cache: StoredStageCache) -> Json:
        check_workers(cache.store)
        state, data = cache.job_state, self._load_data(cache)
        labels = self._load_labels(cache, data) or None  # if all annotations are out-of-class
        state.accept_request()
        job, changes = None, None
        if self.command != "ingest":
            graph_bytes = self.graph.peak_bytes if self.graph else 0
            with reserve_job_memory(data, labels, self.request, graph_bytes):
                job = self._run_workflow(data, labels, cache)
                if isinstance(job, LabellingJob) and labels:
                    changes = compare_runs(state, data, labels, job.labelling)
                if self.destination:
                    _write_output(self.destination, state, job, data, labels)
        summary = self._describe_inputs(data, labels) | (describe_model(job, data) if job else {})
        summary |= {"changes": changes, "repaired": cache.corrupt_urls, "stages": state.stages}
        summary["seconds"] = round(time.perf_counter() - self.start_time, 3)
        summary = to_json_value(summary)
        if state.stages.keys() >= state.record["stages"].keys() or self.destination:
            state.write(summary=summary)
        return summary

    def _run_workflow(
        self, data: StoredDataset, labels: Annotations | None, cache: StoredStageCache
    ) -> RepresentationJob:
        """Run the workflow up to the command's last stage."""
        inputs = prepare_stored_inputs(self.request, data, self.graph, labels, cache)
        n_clusters, resolution = self.request.n_clusters, self.request.resolution
        if self.command in _LABELLING_COMMANDS:
            outside = None if labels is None else labels.outside
            return run_labelling_job(inputs, labels, cache, outside=outside)
        if n_clusters is not None:
            if self.command == "cluster":
                return run_clustering_job(inputs, labels, n_clusters, cache, resolution)
            selection = select_clustering_model(inputs, labels, n_clusters, cache)
        elif labels:
            selection = select_labelling_model(inputs, labels, cache)
        else:
            selection = SelectionResult(resolve_explicit_config(inputs.X, inputs.user_params))
        run_stage = run_graph_stage if self.command == "graph" else run_representation_stage
        return run_stage(inputs, labels, selection, cache)

    def _load_data(self, cache: StoredStageCache) -> StoredDataset:
        """Ingest the source if it changed, and return the stored copy."""
        if source := self.source:
            key = {"source": source.fingerprint} | ({"sparse": True} if source.is_sparse else {})
            return cache.load_or_compute("ingest", key, partial(copy_source, source))
        data: StoredDataset = _load_stored_input(cache, "ingest", self.request.data)
        data.require_passthrough(self.options.show, self.url)
        return data

    def _load_labels(self, cache: StoredStageCache, data: StoredDataset) -> Annotations | None:
        """Join the labels to `data`. Every run does so: it is cheap and repeats the warnings."""
        if self.label_files:
            labels = join_label_files(self.label_files, data)
        elif self.request.labels:
            return _load_stored_input(cache, "labels", self.request.labels[0])
        elif data.labels and self._should_read_label_column(data.labels):
            chunks = iter_text_chunks(data.labels)
            labels = read_column_labels(chunks, self.request.data, self.options)
        else:
            self._raise_if_labels_required()
            return None
        key = {"labels": compute_digest(cache.keys.encode_value(labels))}
        return cache.load_or_compute("labels", key, lambda directory: labels)

    def _should_read_label_column(self, column: StoredArray) -> bool:
        """Clustering ignores `column`. An empty one is only an error where labels are required."""
        if self.request.n_clusters is not None:
            return False
        empty_chunks = (to_numpy(is_empty(chunk)).all() for chunk in iter_text_chunks(column))
        return self.command in _LABELLING_COMMANDS or not all(empty_chunks)

    def _raise_if_labels_required(self) -> None:
        if self.command in _LABELLING_COMMANDS:
            column = repr(self.options.label_column) if self.options.label_column else "of labels"
            raise InputError(
                f"{self.request.data} has no column {column}; "
                "pass --labels FILE, or name the column with --label-column"
            )

    def _describe_inputs(self, data: StoredDataset, labels: Annotations | None) -> Json:
        return {
            "data": self.request.data,
            "store": self.url,
            "out": self.destination and self.destination.url,
            "n_rows": data.n_rows,
            "n_features": data.X.shape[1],
            "n_labels": len(labels) if labels else 0,
            "n_classes": labels.n_classes if labels else 0,
            "n_none_of_these": len(labels.outside) if labels else 0,
            "n_skipped": len(labels.skipped) if labels else 0,
            "n_clusters": self.request.n_clusters,
            "settings": self.request.settings,
        }


def _write_output(
    destination: Destination,
    state: JobState,
    job: RepresentationJob,
    data: StoredDataset,
    labels: Annotations | None,
) -> None:
    start, probabilities = time.perf_counter(), destination.probabilities
    if isinstance(job, ClusteringJob):
        table = build_clustering_table(data, labels, job.clustering)
    else:
        assert isinstance(job, LabellingJob)
        assert labels is not None
        table = build_labelling_table(data, labels, job.labelling, probabilities=probabilities)

    def report_progress(n_rows: int) -> None:
        state.emit_event(Event("table", n_rows / data.n_rows))
        state.store.check_owner()

    destination.write(table, WriteCounters(report_progress), isinstance(job, ClusteringJob), job)
    state.emit_event(Event("table", 1.0, f"{time.perf_counter() - start:.1f} s", done=True))


def _load_stored_input(cache: StoredStageCache, stage: str, url: str) -> Any:
    """Return the copy in `stage` of the missing input `url`, if the last job used that copy."""
    manifest, entry = cache.store.read_manifest(stage), cache.job_state.record["stages"].get(stage)
    is_current = manifest and entry and manifest["version"] == entry["version"]
    if is_current and (result := cache.load_stored_result(stage)) is not None:
        return result
    raise StoreError(f"{url} does not exist, and {cache.store.url} has no valid copy of it")
