"""Detection of NaN and infinity in the features, before any expensive computation."""

from typing import Any

import numpy as np

from dasklrr.blocks.sparse import is_sparse
from dasklrr.errors import InputError

#: The row index, column index and value.
type NonFiniteEntry = tuple[int, int, float]

MAX_REPORTED_ENTRIES = 5


def find_non_finite(block: Any, span: range) -> list[NonFiniteEntry]:
    """Return the first non-finite entry of the first few rows of `block`, whose rows are `span`."""
    if is_sparse(block):
        positions = np.flatnonzero(~np.isfinite(block.data))
        rows = block.indptr.searchsorted(positions, "right") - 1
        rows, first = np.unique(rows, return_index=True)
        k = positions[first[:MAX_REPORTED_ENTRIES]]
        entries = zip(rows, block.indices[k], block.data[k], strict=False)
        return [(span.start + int(i), int(j), float(value)) for i, j, value in entries]
    if block.dtype.kind != "f" or (is_finite := np.isfinite(block)).all():
        return []
    rows = np.flatnonzero(~is_finite.all(axis=1))[:MAX_REPORTED_ENTRIES]
    entries = zip(rows, is_finite[rows].argmin(axis=1), strict=True)
    return [(span.start + int(i), int(j), float(block[i, j])) for i, j in entries]


def raise_if_non_finite(
    entries: list[NonFiniteEntry], source: str, names: tuple[str, ...] | None = None
) -> None:
    """Raise `InputError` if `source` has non-finite `entries`. `names` are its column names."""
    if entries:
        details = ", ".join(
            f"{'NaN' if np.isnan(value) else value} in row {i}, column {names[j] if names else j!r}"
            for i, j, value in entries[:MAX_REPORTED_ENTRIES]
        )
        raise InputError(f"{source} has {details} (counting from 0); fill in or drop such values")
