"""k-nearest-neighbour search: exact for few rows, by an inverted-file (IVF) index for many."""

from dasklrr.neighbors.exact import find_exact_neighbors
from dasklrr.neighbors.ivf import Neighbors, expand_to_rows, find_neighbors, find_row_neighbors

__all__ = [
    "Neighbors",
    "expand_to_rows",
    "find_exact_neighbors",
    "find_neighbors",
    "find_row_neighbors",
]
