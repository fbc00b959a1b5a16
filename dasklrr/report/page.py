"""The report: one self-contained HTML page on a stored run, with no scripts or external loads."""

from collections.abc import Iterator
from importlib.resources import files
from pathlib import PurePosixPath

from dasklrr.io.location import Location
from dasklrr.io.table import validate_output
from dasklrr.pipeline.stored_run import StoredRun, open_leased_model
from dasklrr.report import diagnostics, findings
from dasklrr.report.markup import Html, make_tag
from dasklrr.report.report_data import ReportData, collect_report_data

_CONTENT_SECURITY_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def write_report(store: Location, out: Location = "report.html") -> None:
    """Write an HTML report on the last finished labelling or clustering in `store`.

    The page is self-contained, and its size does not grow with the number of rows.

    Parameters
    ----------
    store : str or path
        The path or URL of the run store.
    out : str or path, default="report.html"
        The output file. It must end in .html or .htm.

    Raises
    ------
    InputError
        If `out` has another suffix, overlaps an input or may not be replaced.
    StoreError
        If `store` is missing, corrupt or has no finished model.
    """
    with open_leased_model(store, "report") as run:
        output = validate_output(out, run.list_inputs(out), (".html", ".htm"))
        page = _render_page(run, collect_report_data(run))
    with output.open_writer() as file:
        file.write(page.encode(errors="replace"))


def _render_page(run: StoredRun, data: ReportData) -> str:
    data_name = PurePosixPath(run.request.data).name
    title = f"{'Clusters' if run.n_clusters else 'Labels'} of {data_name}"
    head = [
        Html('<meta charset="utf-8">'),
        Html('<meta name="viewport" content="width=device-width, initial-scale=1">'),
        Html(f'<meta http-equiv="Content-Security-Policy" content="{_CONTENT_SECURITY_POLICY}">'),
        make_tag("title", title),
        make_tag("style", Html(files("dasklrr.report").joinpath("style.css").read_text("utf-8"))),
    ]
    headings = make_tag("p", "dasklrr report"), make_tag("h1", title)
    header = make_tag("header", *headings, *findings.render_headline(run, data))
    body = make_tag("body", header, make_tag("main", *_render_sections(run, data)))
    return "<!DOCTYPE html>\n" + make_tag("html", make_tag("head", *head), body, lang="en")


def _render_sections(run: StoredRun, data: ReportData) -> Iterator[Html]:
    """Yield the nonempty sections, findings first. style.css refers to their element ids."""
    for element_id, title, render in [
        ("missing", "Missing classes", findings.render_novel_classes),
        ("classes", "Clusters" if run.n_clusters else "Classes", findings.render_classes),
        ("confused", "Confused pairs", findings.render_confused_pairs),
        ("margins", "Confidence", findings.render_margins),
        ("coverage", "How many rows to accept", findings.render_coverage),
        ("map", "Map", findings.render_map),
        ("suspects", "Suspect labels", findings.render_label_errors),
        ("outliers", "Outliers", findings.render_outliers),
        ("model", "Model", diagnostics.render_model),
        ("graph", "Sorted graph", diagnostics.render_graph),
        ("convergence", "Convergence", diagnostics.render_convergence),
        ("time", "Time", diagnostics.render_timings),
        ("settings", "Settings", diagnostics.render_settings),
    ]:
        if elements := list(render(run, data)):
            yield make_tag("section", make_tag("h2", title), *elements, id=element_id)
