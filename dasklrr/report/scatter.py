"""The scatter plot of the t-SNE sample, with non-overlapping captions."""

import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dasklrr.report.charts import get_class_color
from dasklrr.report.markup import Html, make_tag, truncate_text
from dasklrr.report.report_data import EmbeddedSample
from dasklrr.types import Array

SIZE = np.array([1100, 800])
MARGIN = 24
MAX_CAPTION_LENGTH = 36
MAX_LARGE_CAPTIONS, LARGE_FONT_SIZE, SMALL_FONT_SIZE = 20, 17, 11
# As fractions of the font size.
CHARACTER_WIDTH, LINE_HEIGHT = 0.58, 1.2
# The vertical offsets to try for a caption, in lines.
LINE_OFFSETS = (-1, 1, 0, -2, 2)
DENSITY_RADIUS = 25


class Caption(NamedTuple):
    """`text` to draw near the density peak of the sample's points `point_indices`."""

    text: str
    point_indices: Array
    css_class: str


def plot_scatter(
    sample: EmbeddedSample, tooltips: Sequence[str], captions: Sequence[Caption]
) -> tuple[Html, list[bool]]:
    """Return the plot, and whether each of `captions` was drawn. Earlier ones have priority."""
    low, high = sample.coordinates.min(axis=0), sample.coordinates.max(axis=0)
    xy = MARGIN + (sample.coordinates - low) / np.maximum(high - low, 1e-9) * (SIZE - 2 * MARGIN)
    z_order = map(int, np.argsort(sample.is_annotated, kind="stable"))
    marks = [_make_marker(sample, i, xy[i], tooltips[i]) for i in z_order]
    em = LARGE_FONT_SIZE if len(captions) <= MAX_LARGE_CAPTIONS else SMALL_FONT_SIZE
    boxes, is_drawn = np.empty((0, 3)), []
    for text, indices, css_class in captions:
        text, anchor = truncate_text(text, MAX_CAPTION_LENGTH), _find_density_peak(xy[indices])
        box = _find_free_box(anchor, em * _estimate_width(text), em * LINE_HEIGHT, boxes)
        is_drawn.append(box is not None)
        if box is not None:
            boxes = np.vstack([boxes, box])
            marks.append(make_tag("text", text, x=box[0], y=box[1] + em / 3, class_=css_class))
    attributes = {"viewBox": "0 0 {} {}".format(*SIZE), "role": "img", "font_size": em}
    figure = make_tag("svg", *marks, **attributes, aria_label="Map of a sample of the rows")
    return make_tag("div", figure, class_="scroll"), is_drawn


def _make_marker(sample: EmbeddedSample, index: int, xy: Array, tooltip: str) -> Html:
    color, style = get_class_color(sample.codes[index]), {"r": 3.2, "class": "dot"}
    if sample.is_annotated[index]:
        style = {"r": 4.2, "class": "given"}
    elif sample.is_novel[index]:
        style |= {"class": "unfamiliar", "stroke": color}
    return make_tag("circle", make_tag("title", tooltip), cx=xy[0], cy=xy[1], fill=color, **style)


def _find_density_peak(points: Array) -> Array:
    """Return the centroid of the densest neighbourhood; the overall mean may lie between modes."""
    is_neighbor = np.linalg.norm(points[:, None] - points, axis=2) < DENSITY_RADIUS
    return points[is_neighbor[is_neighbor.sum(axis=1).argmax()]].mean(axis=0)


def _estimate_width(text: str) -> float:
    """Return the width of `text` in units of the font size."""
    extra = sum(c.isupper() / 4 + (unicodedata.east_asian_width(c) in "WF") for c in text)
    return CHARACTER_WIDTH * (len(text) + extra)


def _find_free_box(anchor: Array, width: float, height: float, boxes: Array) -> Array | None:
    """Return a box [centre x, centre y, width] near `anchor` that overlaps none of `boxes`."""
    x = np.clip(anchor[0], width / 2, SIZE[0] - width / 2)
    overlaps_x = np.abs(boxes[:, 0] - x) < (boxes[:, 2] + width) / 2
    for y in anchor[1] + height * np.array(LINE_OFFSETS):
        overlaps = overlaps_x & (np.abs(boxes[:, 1] - y) < 0.99 * height)
        if height / 2 <= y <= SIZE[1] - height / 2 and not overlaps.any():
            return np.array([x, y, width])
    return None
