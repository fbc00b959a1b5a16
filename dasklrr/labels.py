"""The class labels of the labelled rows."""

from dataclasses import dataclass

import numpy as np

from dasklrr.types import Array


@dataclass(frozen=True)
class Labels:
    """The labelled rows of a data set.

    Attributes
    ----------
    rows : ndarray of shape (n_labels,)
        Row indices, in increasing order.
    codes : ndarray of shape (n_labels,)
        Class index of each of those rows, in [0, n_classes).
    n_classes : int
    """

    rows: Array
    codes: Array
    n_classes: int

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def counts(self) -> Array:
        """The number of labels in each class."""
        return np.bincount(self.codes, minlength=self.n_classes)

    @property
    def can_hold_out(self) -> Array:
        """Mask of the labels whose class has another label; all False with one labelled class."""
        counts = self.counts
        return (counts[self.codes] > 1) & (np.count_nonzero(counts) > 1)

    @property
    def singleton_classes(self) -> Array:
        """The indices of the classes with fewer than two labels, of which none can be held out."""
        return np.flatnonzero(self.counts < 2)

    def get_class_name(self, code: int) -> str:
        """Return the name of the class `code` for a message."""
        return f"class {code}"

    def format_class_names(self, codes: Array) -> str:
        """Return the names of the first ten classes in `codes`, and the number of the rest."""
        suffix = f" and {len(codes) - 10:,} more" if len(codes) > 10 else ""
        return ", ".join(map(self.get_class_name, codes[:10])) + suffix

    def select_subset(self, selection: Array) -> Labels:
        """Return the labels at `selection`, a mask or an array of indices into `rows`."""
        return Labels(self.rows[selection], self.codes[selection], self.n_classes)

    def sample_balanced(self, max_size: int) -> Array:
        """Return sorted indices into `rows` of a class-balanced sample of at most `max_size`."""
        order = np.random.default_rng(0).permutation(len(self))
        order = order[np.argsort(self.codes[order], kind="stable")]
        class_ranks = np.arange(len(self)) - np.searchsorted(self.codes[order], self.codes[order])
        return np.sort(order[np.argsort(class_ranks, kind="stable")[:max_size]])

    def select_unlabelled(self, row_indices: Array) -> Array:
        """Return the unlabelled `row_indices`, or all of them if under 10% are unlabelled."""
        unlabelled = row_indices[~np.isin(row_indices, self.rows)]
        return unlabelled if 10 * len(unlabelled) >= len(row_indices) else row_indices


@dataclass(frozen=True)
class NamedLabels(Labels):
    """Labels with class names: row `rows[i]` is in the class `classes[codes[i]]`."""

    classes: list[str]

    def get_class_name(self, code: int) -> str:
        return self.classes[code]


def get_block_codes(row_range: range, block_labels: tuple[Array, ...]) -> Array:
    """Return the class index of each row in `row_range`, or -1 if it is unlabelled.

    `block_labels` is one block of `RowBlocks.partition_indices(labels.rows, labels.codes)`.
    """
    codes = np.full(len(row_range), -1, dtype=np.int32)
    codes[block_labels[0]] = block_labels[1]
    return codes
