"""HTML and SVG elements. Every string is escaped unless it is already `Html`."""

from collections.abc import Iterable, Iterator, Sequence
from html import escape


class Html(str):
    """Markup that is not escaped again."""


type Elements = Iterator[Html]


def make_tag(name: str, /, *children: str, **attributes: object) -> Html:
    """Return an element. In `attributes`, `class_` is class and `stroke_width` is stroke-width."""
    pairs = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_format_attribute(value)}"'
        for key, value in attributes.items()
    )
    inner = "".join(child if isinstance(child, Html) else escape(child) for child in children)
    return Html(f"<{name}{pairs}>{inner}</{name}>")


def _format_attribute(value: object) -> str:
    return f"{value:.1f}" if isinstance(value, float) else escape(str(value))


def make_table(header: Sequence[str], rows: Iterable[Sequence[str]], n_text: int = 1) -> Html:
    """Return a table whose first `n_text` columns are aligned as text, the others as numbers."""

    def make_row(tag: str, cells: Sequence[str]) -> Html:
        pairs = zip(cells, ["text"] * n_text + ["number"] * (len(cells) - n_text), strict=True)
        return make_tag("tr", *(make_tag(tag, cell, class_=css_class) for cell, css_class in pairs))

    head = make_tag("thead", make_row("th", header))
    body = make_tag("tbody", *(make_row("td", row) for row in rows))
    return make_tag("div", make_tag("table", head, body), class_="scroll")


def make_note(*children: str) -> Html:
    return make_tag("p", *children, class_="note")


def make_bar(fraction: float | None, text: str | None = None) -> Html:
    """Return a bar filled to `fraction`, beside `text`, which defaults to the percentage."""
    label = make_tag("span", text or format_percent(fraction))
    if fraction is None:
        return label
    filled = make_tag("span", style=f"width:{min(max(fraction, 0), 1):.1%}")
    return make_tag("span", make_tag("span", filled, class_="bar"), label, class_="measure")


def format_percent(fraction: float | None) -> str:
    return "\N{EN DASH}" if fraction is None else f"{fraction:.1%}"


def format_number(value: float | None) -> str:
    return "\N{EN DASH}" if value is None else f"{value:.3g}"


def truncate_text(text: str, max_length: int) -> str:
    """Return `text` on one line, cut to `max_length` characters with an ellipsis."""
    text = " ".join(text.split())
    return text if len(text) <= max_length else text[: max_length - 1] + "\N{HORIZONTAL ELLIPSIS}"
