"""The implementation of `suggest`: select rows and write them as a table to fill in."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dasklrr.active_learning.cold_start import select_initial_samples
from dasklrr.active_learning.suggestions import select_suggestions, validate_suggestion_count
from dasklrr.config import ModelConfig
from dasklrr.errors import DasklrrWarning, InputError
from dasklrr.evaluation.sampling import sample_audit_rows
from dasklrr.io import location
from dasklrr.io.annotations import PICKED_AS, RANDOM, TYPICAL, UNCERTAIN
from dasklrr.io.arrow import from_numpy, to_string_array
from dasklrr.io.directory import StorageDirectory
from dasklrr.io.location import Location
from dasklrr.io.options import ReadOptions
from dasklrr.io.output_file import Output
from dasklrr.io.passthrough import append_passthrough
from dasklrr.io.staging import create_staging_directory
from dasklrr.io.table import validate_output, write_table
from dasklrr.pipeline.jobs import ingest
from dasklrr.pipeline.memory import reserve_job_memory
from dasklrr.pipeline.preparation import prepare_stored_inputs
from dasklrr.pipeline.request import make_read_options, validate_read_options
from dasklrr.pipeline.stored_run import StoredRun, open_leased_model, open_run
from dasklrr.pipeline.tables import Columns, decode_classes, rank_classes
from dasklrr.pipeline.workers import check_workers
from dasklrr.store.job_state import ProgressListener, get_finished_model
from dasklrr.store.run_store import RunStore
from dasklrr.types import Array, Json

_NEXT_STEPS = {
    TYPICAL: "then label the data with this table as --labels",
    UNCERTAIN: "then label again with one more --labels file",
    RANDOM: "from the top and leaving none out, then evaluate with this table as --labels",
}


class _Selection(NamedTuple):
    """The selected rows, the sampling strategy, and the columns with the model's predictions."""

    row_indices: Array
    strategy: str
    predictions: Columns


def write_suggestions(
    store: Location | None,
    count: int,
    out: Location,
    data: Location | None,
    audit: bool,
    seed: int | None,
    progress: ProgressListener | None,
    options: Json,
) -> Json:
    """Run `dasklrr.pipeline.suggest`, which documents the parameters."""
    validate_suggestion_count(count)
    seed = None if seed is None else ModelConfig().with_overrides({"seed": seed}).seed
    if data is None:
        if store is None:
            raise InputError("suggest needs DATA for the first rows, or --store RUN for more")
        with open_leased_model(store, "suggest") as run:
            read_options = run.get_read_options(options)
            output = _validate_output(out, run.list_inputs(out), read_options)
            check_workers(run.store)
            if audit:
                selection = _select_audit_rows(run, count, seed)
            elif run.labels is None and not run.n_clusters:
                selection = _select_initial_rows(run, count, seed)
            else:
                selection = _select_uncertain_rows(run, count, seed)
            return _write_selection(output, run, selection, read_options)
    if audit:
        raise InputError("an audit evaluates a finished run; pass --store RUN without DATA")
    read_options = make_read_options(validate_read_options(options, "suggest"))
    output = _validate_output(out, [data, store], read_options)
    with _use_ingestion_store(store, output) as ingestion_store:
        ingest(data, ingestion_store, progress=progress, **options)
        run = open_run(ingestion_store)
        return _write_selection(output, run, _select_initial_rows(run, count, seed), read_options)


def _select_initial_rows(run: StoredRun, count: int, seed: int | None) -> _Selection:
    if run.labels:
        message = (
            f"the {len(run.labels):,} labels in {run.request.data} are not used for these "
            'suggestions; to use them, run "dasklrr label" and then "suggest --store"'
        )
        warnings.warn(message, DasklrrWarning, stacklevel=4)
    request = replace(run.request, settings={"seed": seed or 0}, batch=None, graph=None)
    with reserve_job_memory(run.data, None, request):
        inputs = prepare_stored_inputs(request, run.data)
        row_indices = select_initial_samples(inputs.X, count, **inputs.user_params)
    return _Selection(row_indices, TYPICAL, {})


def _select_audit_rows(run: StoredRun, count: int, seed: int | None) -> _Selection:
    """Draw `count` random rows. Predictions are omitted, since they would bias the annotator."""
    annotations, _ = run.load_labelling("an audit")
    row_indices = sample_audit_rows(run.n_rows, annotations.annotated_indices, count, seed or 0)
    return _Selection(row_indices, RANDOM, {})


def _select_uncertain_rows(run: StoredRun, count: int, seed: int | None) -> _Selection:
    annotations, labelling = run.load_labelling("suggest")
    job, class_names = run.result, to_string_array(run.classes)
    row_indices = select_suggestions(
        job.graph,
        job.points,
        labelling.probabilities,
        annotations,
        count,
        job.config.seed if seed is None else seed,
        job.config.antipodal,
        np.union1d(annotations.skipped, labelling.zero_rows),
        annotations.outside,
    )
    codes, confidence, runner_up = rank_classes(labelling.probabilities.take(row_indices))
    predictions = {
        "guess": decode_classes(class_names, codes),
        "confidence": from_numpy(confidence.astype(np.float64).round(3)),
        "runner_up": decode_classes(class_names, runner_up),
    }
    return _Selection(row_indices, UNCERTAIN, predictions)


def _write_selection(
    output: Output, run: StoredRun, selection: _Selection, options: ReadOptions
) -> Json:
    """Write `selection` with the id and label columns that `options` name; return the summary."""
    row_indices, strategy, predictions = selection
    if not (n_rows := len(row_indices)):
        raise InputError(
            f"every row of {run.url} has a label or was skipped, so there is nothing to suggest"
        )
    label_column, passthrough = options.label_column or "label", run.shown(row_indices)
    columns = {options.id_column or "id": to_string_array(run.ids(row_indices))}
    columns[label_column] = pa.nulls(n_rows, pa.string())
    texts = [to_string_array(column) for column in passthrough.values()]
    columns = append_passthrough(columns, list(passthrough), texts)
    added = predictions | {PICKED_AS: to_string_array([strategy] * n_rows)}
    write_table(output, [pa.record_batch([*columns.values(), *added.values()], [*columns, *added])])
    unreached = {"n_unreached": predictions["guess"].null_count} if predictions else {}
    next_step = f"fill in the column {label_column!r}, {_NEXT_STEPS[strategy]}"
    return {"out": output.url, "n_suggested": n_rows, **unreached, "next": next_step}


@contextmanager
def _use_ingestion_store(store: Location | None, output: Output) -> Iterator[Location]:
    """Yield `store`, or a temporary store beside `output`, where the workers can access it.

    The latter is used if `store` is None or holds a run, whose request an ingest would replace.
    """
    if store is not None:
        if not _contains_run(url := location.resolve_location(store)):
            yield store
            return
        message = (
            f"{url} holds a run, which is left unchanged and is not used for these suggestions; "
            "to use it, omit DATA"
        )
        warnings.warn(message, DasklrrWarning, stacklevel=5)
    with create_staging_directory(output.url, output.permissions) as directory:
        yield f"{directory}/scratch.zarr"


def _contains_run(store: str) -> bool:
    """Return whether `store` has any result besides ingested data."""
    if not StorageDirectory(store).list_names():
        return False
    record = RunStore(store).read_job_record() or {}
    return bool(get_finished_model(record) or record.get("stages", {}).keys() - {"ingest"})


def _validate_output(
    out: Location, inputs: Sequence[Location | None], options: ReadOptions
) -> Output:
    output = validate_output(out, inputs, (".csv", ".parquet", ".xlsx"), options)
    if output.guard.has_result_table():
        raise InputError(f"{output.url} is a result, not suggestions; choose another --out")
    return output
