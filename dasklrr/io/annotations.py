"""A user's annotations of rows: a class, "none of these", or a skipped suggestion."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from dasklrr.io.classes import NONE_OF_THESE
from dasklrr.labels import NamedLabels
from dasklrr.types import Array

SKIPPED = ""
# The column of a suggestions table that holds the sampling strategy, and its three values.
PICKED_AS, TYPICAL, UNCERTAIN, RANDOM = "picked_as", "typical", "uncertain", "random"


@dataclass(frozen=True)
class Annotations(NamedLabels):
    """Class labels, out-of-class rows and skipped rows, as disjoint sorted row indices.

    Attributes
    ----------
    outside : ndarray of int64
        The rows annotated as `NONE_OF_THESE`, which belong to no known class.
    skipped : ndarray of int64
        The rows that were suggested for labelling and left blank.
    """

    outside: Array
    skipped: Array

    @classmethod
    def from_codes(cls, rows: Array, codes: Array, names: list[str]) -> Self:
        """Partition `rows` by their annotation `names[code]`. Empty classes are dropped."""
        is_outside = np.array([name == NONE_OF_THESE for name in names], bool)
        is_skipped = np.array([name == SKIPPED for name in names], bool)
        is_class = (np.bincount(codes, minlength=len(names)) > 0) & ~is_outside & ~is_skipped
        new_codes, is_labelled = (np.cumsum(is_class) - 1).astype(np.int32), is_class[codes]
        classes = [names[i] for i in np.flatnonzero(is_class)]
        labels = rows[is_labelled], new_codes[codes[is_labelled]], len(classes), classes
        return cls(*labels, rows[is_outside[codes]], rows[is_skipped[codes]])

    @property
    def annotated_indices(self) -> Array:
        """The sorted indices of the labelled and the out-of-class rows."""
        return np.union1d(self.rows, self.outside)

    def get_label_texts(self) -> Array:
        """Return the class name or `NONE_OF_THESE` for each of `annotated_indices`."""
        codes = np.r_[self.codes, np.full(len(self.outside), -1)]
        order = np.argsort(np.r_[self.rows, self.outside])
        return np.array([*self.classes, NONE_OF_THESE], object)[codes[order]]
