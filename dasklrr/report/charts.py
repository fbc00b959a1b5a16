"""The report's charts, as inline SVG."""

import base64
import colorsys
import struct
import zlib
from collections.abc import Callable, Sequence

import numpy as np

from dasklrr.report.markup import Html, make_tag, truncate_text
from dasklrr.report.report_data import AdjacencyHeatmap
from dasklrr.types import Array

WIDTH = 480
# The edges of the plotting area, in SVG units.
LEFT, RIGHT, TOP, BOTTOM = 58, 462, 12, 182
TICKS = (0, 0.25, 0.5, 0.75, 1)


def get_class_color(code: int) -> str:
    """Return the colour of class `code`: golden-angle hues in three shades; grey if negative."""
    if code < 0:
        return "#9aa3af"
    lightness = (0.46, 0.64, 0.33)[code % 3]
    channels = colorsys.hls_to_rgb((0.59 + 0.382 * code) % 1, lightness, 0.66)
    return "#" + bytes(round(255 * channel) for channel in channels).hex()


def plot_heatmap(heatmap: AdjacencyHeatmap, get_class_name: Callable[[int], str]) -> Html:
    """Plot `heatmap`, with strips of the class colours along the top and left edges."""
    weights, margin, size = heatmap.weights, 10, WIDTH - 10
    darkness = np.sqrt(np.minimum(weights / np.quantile(weights[weights > 0], 0.8), 1))
    pixels = (255 - darkness[..., None] * np.array([232, 200, 140])).astype(np.uint8)
    image = "data:image/png;base64," + base64.b64encode(_encode_png(pixels)).decode()
    marks = [make_tag("image", href=image, x=margin, y=margin, width=size, height=size)]
    bin_size = size / len(weights)
    classes = np.unique(heatmap.codes, return_index=True, return_counts=True)
    for code, first_bin, n_bins in zip(*classes, strict=True):
        start, length = margin + first_bin * bin_size, n_bins * bin_size
        title = make_tag("title", truncate_text(get_class_name(code), 100))
        color = get_class_color(code)
        marks.append(make_tag("rect", title, x=start, width=length, height=7, fill=color))
        marks.append(make_tag("rect", title, y=start, height=length, width=7, fill=color))
    return _make_svg("Link weights between sorted rows", WIDTH, *marks)


def _encode_png(pixels: Array) -> bytes:
    """Encode uint8 `pixels` of shape (height, width, 3)."""
    header = struct.pack(">2I5B", pixels.shape[1], len(pixels), 8, 2, 0, 0, 0)  # 8-bit RGB
    scanlines = zlib.compress(b"".join(b"\0" + line.tobytes() for line in pixels))
    png = b"\x89PNG\r\n\x1a\n"
    for chunk_type, payload in (b"IHDR", header), (b"IDAT", scanlines), (b"IEND", b""):
        chunk = chunk_type + payload
        png += struct.pack(">I", len(payload)) + chunk + struct.pack(">I", zlib.crc32(chunk))
    return png


def plot_histogram(counts: Array) -> Html:
    """Plot `counts` in equal bins of confidence from 0 to 1."""
    bin_width, max_count, bars = 1 / len(counts), max(counts.max(), 1), []
    for i, count in enumerate(counts):
        low, high = i * bin_width, (i + 1) * bin_width
        title = make_tag("title", f"{low:.2f} to {high:.2f}: {count:,} rows")
        x, y = _scale_x(low) + 1, _scale_y(count / max_count)
        size = {"width": bin_width * (RIGHT - LEFT) - 2, "height": BOTTOM - y}
        bars.append(make_tag("rect", title, x=x, y=y, **size, class_="mark"))
    x_ticks = {tick: f"{tick:g}" for tick in TICKS}
    y_ticks = {count / max_count: f"{count:,}" for count in (0, max_count // 2, max_count)}
    return _plot_on_axes("confidence", x_ticks, y_ticks, *bars)


def plot_coverage(coverage: Array, precision: Array) -> Html:
    """Plot the expected `precision` against `coverage`, the fraction of rows accepted."""
    low = min(np.floor(precision.min() * 10) / 10, 0.9)
    # The rows of the highest bin are not ranked, so the curve is constant down to coverage 0.
    line = _make_polyline(np.r_[coverage, 0], (np.r_[precision, precision[-1]] - low) / (1 - low))
    x_ticks = {tick: f"{tick:.0%}" for tick in TICKS}
    y_ticks = {tick: f"{low + tick * (1 - low):.0%}" for tick in (0, 0.5, 1)}
    return _plot_on_axes("rows accepted, the most confident first", x_ticks, y_ticks, line)


def plot_convergence(history: Sequence[Sequence[float]]) -> Html:
    """Plot the [iteration, positive value] pairs of `history` on a logarithmic y axis."""
    steps, values = np.array(history, float).T
    steps, exponents = steps - steps[0], np.log10(values)
    low = int(np.floor(exponents.min()))
    n_decades, last = max(int(np.ceil(exponents.max())) - low, 1), max(steps[-1], 1)
    line = _make_polyline(steps / last, (exponents - low) / n_decades)
    x_ticks = {step / last: f"{step + history[0][0]:.0f}" for step in (0, last // 2, last)}
    y_ticks = {i / n_decades: f"1e{low + i}" for i in range(0, n_decades + 1, n_decades // 6 + 1)}
    return _plot_on_axes("iteration", x_ticks, y_ticks, line)


def _make_polyline(xs: Array, ys: Array) -> Html:
    points = (f"{_scale_x(x):.1f},{_scale_y(y):.1f}" for x, y in zip(xs, ys, strict=True))
    return make_tag("polyline", points=" ".join(points))


def _scale_x(fraction: float) -> float:
    return float(LEFT + fraction * (RIGHT - LEFT))


def _scale_y(fraction: float) -> float:
    return float(BOTTOM - fraction * (BOTTOM - TOP))


def _plot_on_axes(
    x_label: str, x_ticks: dict[float, str], y_ticks: dict[float, str], *marks: Html
) -> Html:
    """Return a chart of `marks`. The ticks map a fraction of the axis to a label."""
    axes = [make_tag("text", x_label, x=_scale_x(0.5), y=BOTTOM + 34)]
    axes += [make_tag("text", text, x=_scale_x(x), y=BOTTOM + 17) for x, text in x_ticks.items()]
    for y, text in y_ticks.items():
        axes.append(make_tag("line", x1=LEFT, x2=RIGHT, y1=_scale_y(y), y2=_scale_y(y)))
        axes.append(make_tag("text", text, x=LEFT - 5, y=_scale_y(y) + 4, class_="end"))
    return _make_svg(f"Chart by {x_label}", BOTTOM + 40, *axes, *marks)


def _make_svg(label: str, height: int, *marks: Html) -> Html:
    return make_tag("svg", *marks, viewBox=f"0 0 {WIDTH} {height}", role="img", aria_label=label)
