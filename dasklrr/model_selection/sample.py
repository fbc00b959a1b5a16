"""The sample on which candidate models are evaluated."""

from dataclasses import dataclass

import numpy as np

from dasklrr.blocks import RowBlocks, sample_indices
from dasklrr.labels import Labels
from dasklrr.types import Array

MAX_SAMPLE_VALUES = 2**24
MAX_SAMPLE_LABELS = 400
MAX_SAMPLE_CLASSES = 80


@dataclass(frozen=True)
class SelectionSample:
    """Raw rows `X`, and the `labels` among them, with classes renumbered from 0."""

    X: Array
    labels: Labels

    @classmethod
    def from_rows(
        cls, X: RowBlocks[Array], labels: Labels | None, n_rows: int, seed: int
    ) -> SelectionSample:
        """Sample about `n_rows` rows of `X`, and a bounded number of `labels`, in one pass.

        Data with up to 1.5 times `n_rows` rows is taken whole.
        """
        n_rows = int(np.clip(MAX_SAMPLE_VALUES // X.n_columns, 256, n_rows))
        indices = sample_indices(len(X), len(X) if 2 * len(X) <= 3 * n_rows else n_rows, seed)
        labels = _sample_labels(labels, seed) if labels else Labels(indices[:0], indices[:0], 0)
        indices = np.union1d(indices, labels.rows)
        sample, positions = X.take(indices), np.searchsorted(indices, labels.rows)
        # A labelled duplicate of a held-out row would leak its class.
        distinct = sorted(
            {sample[position].tobytes(): i for i, position in enumerate(positions)}.values()
        )
        classes, codes = np.unique(labels.codes[distinct], return_inverse=True)
        return cls(sample, Labels(positions[distinct], codes, len(classes)))


def _sample_labels(labels: Labels, seed: int) -> Labels:
    """Return a class-balanced sample of `labels`, preferring classes with two labels or more."""
    order = np.random.default_rng(seed).permutation(len(labels))
    order = order[np.argsort(~labels.can_hold_out[order], kind="stable")]
    codes = labels.codes[order]
    order = order[np.isin(codes, list(dict.fromkeys(codes.tolist()))[:MAX_SAMPLE_CLASSES])]
    balanced = labels.select_subset(order).sample_balanced(MAX_SAMPLE_LABELS)
    return labels.select_subset(np.sort(order[balanced]))
