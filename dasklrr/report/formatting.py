"""Class names, ids and passthrough text as table cells and tooltips of bounded length."""

import re

from numpy.typing import ArrayLike

from dasklrr.pipeline.stored_run import StoredRun
from dasklrr.report.charts import get_class_color
from dasklrr.report.markup import Html, make_tag, truncate_text
from dasklrr.report.report_data import ReportData

MAX_PASSTHROUGH_COLUMNS = 3
MAX_CELL_LENGTH = 240
MAX_TOOLTIP_LENGTH = 100


def make_class_cell(data: ReportData, code: int) -> Html:
    """Return the colour and name of class `code`. The name can wrap after "_" and "/"."""
    words = re.split(r"(?<=[_/])", truncate_text(data.get_class_name(code), MAX_CELL_LENGTH))
    name = make_tag("bdi", *(part for word in words for part in (Html("<wbr>"), word)))
    swatch = make_tag("i", style=f"background:{get_class_color(code)}")
    return make_tag("span", swatch, name, class_="class")


def make_row_cells(run: StoredRun, row_indices: ArrayLike) -> tuple[list[str], list[list[Html]]]:
    """Return the header, and for each of `row_indices` its full id and its passthrough text."""
    passthrough, rows = _read_passthrough(run, row_indices), []
    for id_, *texts in zip(run.ids(row_indices), *passthrough.values(), strict=True):
        cells = (make_tag("bdi", truncate_text(t, MAX_CELL_LENGTH), class_="shown") for t in texts)
        rows.append([make_tag("bdi", id_, class_="id"), *cells])
    return ["Id", *(truncate_text(name, MAX_TOOLTIP_LENGTH) for name in passthrough)], rows


def make_tooltips(run: StoredRun, row_indices: ArrayLike, class_names: list[str]) -> list[str]:
    """Return for each of `row_indices` a line of id and class, then one per passthrough column."""
    passthrough = _read_passthrough(run, row_indices)
    rows = zip(run.ids(row_indices), class_names, *passthrough.values(), strict=True)
    truncated = ([truncate_text(text, MAX_TOOLTIP_LENGTH) for text in row] for row in rows)
    return ["\n".join([f"{id_}: {name}", *texts]) for id_, name, *texts in truncated]


def _read_passthrough(run: StoredRun, row_indices: ArrayLike) -> dict[str, list[str]]:
    return dict(list(run.shown(row_indices).items())[:MAX_PASSTHROUGH_COLUMNS])
