"""Evaluation of a stored labelling on a file of ground-truth labels."""

import warnings
from dataclasses import asdict, replace
from typing import Any

import pyarrow.compute as pc

from dasklrr.errors import DasklrrWarning, InputError
from dasklrr.evaluation import audit
from dasklrr.evaluation.certification import validate_precision
from dasklrr.io.annotations import RANDOM, TYPICAL, UNCERTAIN, Annotations
from dasklrr.io.arrow import format_truncated_list, is_empty, to_numpy, to_string_array
from dasklrr.io.labels import LabelFile, is_given, read_labels
from dasklrr.io.location import Location
from dasklrr.io.table import validate_output
from dasklrr.pipeline.ingestion import join_label_files
from dasklrr.pipeline.output import WriteCounters, write_result
from dasklrr.pipeline.request import LabelFiles, resolve_label_files
from dasklrr.pipeline.stored_run import StoredRun, open_leased_model
from dasklrr.pipeline.tables import build_labelling_table
from dasklrr.pipeline.workers import check_workers
from dasklrr.store.job_state import Event, ProgressListener
from dasklrr.store.serialization import to_json_value
from dasklrr.types import Array, Json


def evaluate(
    store: Location,
    labels: LabelFiles,
    precision: float = 0.95,
    out: Location | None = None,
    *,
    progress: ProgressListener | None = None,
    **options: Any,
) -> Json:
    """Estimate a run's accuracy on a random test sample, and certify a confidence threshold.

    Parameters
    ----------
    store : str or path
        A run store with a finished labelling.
    labels : str, path or sequence of them
        Files with the true labels of randomly drawn rows, such as those of
        ``suggest(store, audit=True)``. Rows that the model was fitted on are excluded.
    precision : float, default=0.95
        The fraction of the rows at or above the threshold that must be correct.
    out : str or path, optional
        A .csv or .parquet file for the run's table with the added column ``accepted``. The rows
        of `labels` get their true label and the status ``given``.
    progress : callable, optional
        Called with an `Event` when `out` has been written.
    **options
        Fields of `ReadOptions` for reading `labels`, where they differ from those of the run.

    Returns
    -------
    dict
        ``store``, ``labels``, ``out`` and the fields of `Evaluation`, including ``accuracy``,
        ``interval``, ``threshold`` and ``coverage``. ``set_aside`` lists the excluded ids.

    Raises
    ------
    InputError
        If the run is a clustering, `labels` are not a random sample or predate the model, or
        `out` may not be replaced.
    StoreError
        If `store` is missing, corrupt or has no finished model.
    """
    validate_precision(precision)
    urls, output = resolve_label_files(labels), None
    with open_leased_model(store, "evaluate") as run:
        annotations, labelling = run.load_labelling("evaluate")
        if out is not None:
            inputs = [*run.list_inputs(out), *urls]
            output = validate_output(out, inputs, options=run.get_read_options(options))
        truth = _read_true_labels(urls, run, annotations.annotated_indices, options)
        check_workers(run.store)
        result = audit.evaluate_audit(
            labelling.probabilities,
            annotations.classes,
            annotations.annotated_indices,
            truth.annotated_indices,
            truth.get_label_texts().tolist(),
            precision,
            run.ids,
            skipped=truth.skipped.tolist(),
        )
        if output:
            table = build_labelling_table(run.data, annotations, labelling, (result, truth))
            write_result(output, table, WriteCounters())
            if progress:
                progress(Event("table", 1.0, "written", done=True))
        summary = {"store": run.url, "labels": urls, "out": output and output.url, **asdict(result)}
        return to_json_value(summary | {"set_aside": run.ids(result.set_aside)})


def _read_true_labels(
    urls: list[str], run: StoredRun, fitted_indices: Array, options: Json
) -> Annotations:
    """Read the test sample from `urls`. `fitted_indices` are the model's training rows."""
    if not urls:
        raise InputError("evaluate needs true labels; pass --labels FILE")
    files = [_drop_nonrandom_rows(read_labels(url, run.get_read_options(options))) for url in urls]
    fitted_ids = run.ids(fitted_indices) if any(file.picked is not None for file in files) else []
    for file in files:
        _raise_if_stale(file, fitted_ids)
    return join_label_files([_drop_unreviewed_rows(file) for file in files], run.data)


def _raise_if_stale(file: LabelFile, fitted_ids: list[str]) -> None:
    """Raise if the audit `file` predates the model: a current one has none of `fitted_ids`."""
    if file.picked is None or file.ids is None:
        return
    audit_ids = file.ids.filter(pc.is_in(file.picked, to_string_array([RANDOM])))
    if len(leaked_ids := audit_ids.filter(pc.is_in(audit_ids, to_string_array(fitted_ids)))):
        raise InputError(
            f"the audit {file.url} is older than this model, which was fitted on "
            f"{len(leaked_ids):,} of its rows: {format_truncated_list(leaked_ids)}; the remaining "
            "rows are a biased sample, so draw a new one with suggest --audit"
        )


def _drop_unreviewed_rows(file: LabelFile) -> LabelFile:
    """Drop the unlabelled tail of `file`. Earlier rows with an id and no label count as skipped."""
    if file.ids is None:
        return file
    has_label = is_given(file.labels, file.options)
    is_used = pc.or_(has_label, pc.invert(is_empty(file.ids)))
    ids, labels, has_label = (c.filter(is_used) for c in (file.ids, file.labels, has_label))
    n_rows = audit.count_reviewed_rows(~to_numpy(has_label), lambda start: ids[start:])
    strategies = to_string_array([RANDOM] * n_rows)
    return replace(file, ids=ids[:n_rows], labels=labels[:n_rows], picked=strategies)


def _drop_nonrandom_rows(file: LabelFile) -> LabelFile:
    """Drop the rows that `file` marks as chosen by representative or uncertainty sampling."""
    if file.picked is None or file.ids is None:
        return file
    is_random = pc.invert(pc.is_in(file.picked, to_string_array([TYPICAL, UNCERTAIN])))
    if not pc.any(is_random).as_py():
        raise InputError(
            f"{file.url} holds rows that suggest chose, which are not a random sample; "
            "label the rows of suggest --audit"
        )
    if len(excluded_ids := file.ids.filter(pc.invert(is_random))):
        message = (
            f"{len(excluded_ids):,} rows of {file.url} are set aside, as they were not drawn at "
            f"random: {format_truncated_list(excluded_ids)}"
        )
        warnings.warn(message, DasklrrWarning, stacklevel=2)
    ids, labels, strategies = (c.filter(is_random) for c in (file.ids, file.labels, file.picked))
    return replace(file, ids=ids, labels=labels, picked=strategies)
