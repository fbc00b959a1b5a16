"""The sections on the model and its solvers. Each yields nothing if it does not apply."""

import numpy as np

from dasklrr.pipeline.stored_run import StoredRun
from dasklrr.report import charts
from dasklrr.report.markup import (
    Elements,
    format_number,
    format_percent,
    make_bar,
    make_note,
    make_table,
    make_tag,
)
from dasklrr.report.report_data import ReportData
from dasklrr.workflow.labelling import LabellingJob

MAX_CANDIDATES = 6


def render_model(run: StoredRun, data: ReportData) -> Elements:
    """Yield the selected model, the best candidates and the ensemble weights."""
    selection = run.job.selection
    yield make_tag("p", selection.description, class_="chosen")
    yield make_tag("p", selection.reason)
    if candidates := selection.candidates[:MAX_CANDIDATES]:
        if run.n_clusters:
            rows = [(c["name"], format_number(c["loss"])) for c in candidates]
        else:
            rows = [(c["name"], format_percent(c["accuracy"])) for c in candidates]
        metric = "Loss (lower is better)" if run.n_clusters else "Right in trial"
        yield make_table(["Best graphs tried", metric], rows)
    if data.metrics and data.metrics.weights:
        weights = sorted(data.metrics.weights.items(), key=lambda item: -item[1])
        rows = [(name, make_bar(weight)) for name, weight in weights]
        yield make_table(["Votes in the result", "Weight"], rows)


def render_graph(run: StoredRun, data: ReportData) -> Elements:
    """Yield the heatmap of the adjacency matrix, sorted by class."""
    if (heatmap := data.heatmap) is None:
        return
    noun = "cluster" if run.n_clusters else "class"
    yield charts.plot_heatmap(heatmap, data.get_class_name)
    yield make_note(
        f"Links of a sample, with rows sorted by their {noun} in the result and then by falling "
        f"confidence. {heatmap.intra_class_fraction:.1%} of the weight stays within one {noun}."
    )


def render_convergence(run: StoredRun, data: ReportData) -> Elements:
    """Yield each solver's termination status and history, and the graph's statistics."""
    job = run.result
    final = job.labelling if isinstance(job, LabellingJob) else job.clustering
    stages = {
        "Representation": job.representation.fit.convergence,
        "Cut" if run.n_clusters else "Propagation": final.convergence,
    }
    solvers = {name: convergence for name, convergence in stages.items() if convergence}
    rows = (
        (name, c.measure, format_number(c.gap), f"{c.n_iter:,}", "yes" if c.converged else "NO")
        for name, c in solvers.items()
    )
    yield make_table(["Solver", "Measure", "Reached", "Iterations", "Converged"], rows, 2)
    for name, convergence in solvers.items():
        history = [pair for pair in convergence.history if 0 < pair[1] < np.inf]
        if len(history) > 1:
            yield charts.plot_convergence(history)
            yield make_note(f"{name}: the solver's running estimate of its error.")
    yield make_note(
        f"Connected components of the graph: {final.n_components:,}. "
        f"Share of the true neighbours that the search found: {job.graph.recall:.1%}."
    )


def render_timings(run: StoredRun, data: ReportData) -> Elements:
    if not (stages := run.summary.get("stages")):
        return
    max_seconds, rows = max(stage["seconds"] for stage in stages.values()) or 1, []
    for name, stage in stages.items():
        bar = make_bar(stage["seconds"] / max_seconds, f"{stage['seconds']:,.2f}")
        rows.append((name + " (from an earlier run)" * stage["reused"], bar))
    yield make_table(["Stage", "Seconds"], rows)


def render_settings(run: StoredRun, data: ReportData) -> Elements:
    """Yield the user-fixed settings and the resolved configuration."""
    fixed, resolved = (
        [make_tag("code", f"{name} = {value}") for name, value in settings.items()]
        for settings in (run.request.settings, vars(run.job.config))
    )
    yield make_tag("p", "Fixed by you: ", *fixed or ["nothing."])
    summary = make_tag("summary", "All settings of the model")
    yield make_tag("details", summary, make_tag("p", *resolved))
