"""Clusters of novel rows, which are candidates for a class that has no label."""

from typing import TypedDict

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components

from dasklrr.blocks import RowBlocks, sample_indices
from dasklrr.linalg.distances import compute_squared_norms
from dasklrr.neighbors import find_exact_neighbors
from dasklrr.neighbors.quantizer import group_indices_by_label
from dasklrr.types import Array

NOVEL_CLASS_SAMPLE_SIZE = 8192
N_NEIGHBORS = 10
# A novel row is a core point if this fraction of its neighbours is novel too.
CORE_FRACTION = 0.8
# The minimum size of a group, as a fraction of the median class size.
MIN_SIZE_FRACTION = 0.25
MAX_GROUPS = 10
N_EXAMPLES = 3


class NovelGroup(TypedDict):
    """A candidate novel class: its estimated `size`, and the indices of representative `rows`."""

    size: int
    rows: list[int]


def find_novel_classes(
    features: RowBlocks[Array],
    novelty: RowBlocks[Array],
    sizes: Array,
    out_of_class: Array,
    seed: int,
) -> list[NovelGroup]:
    """Return the largest clusters of rows with `novelty > 0`.

    They are connected components of the mutual k-NN graph of core points in a sample of `features`.
    `sizes` has the row count of each labelled class. A cluster is skipped if it contains one of the
    row indices `out_of_class`, because it is annotated already.
    """
    sampled = sample_indices(len(features), NOVEL_CLASS_SAMPLE_SIZE, seed)
    annotated = out_of_class[sample_indices(len(out_of_class), NOVEL_CLASS_SAMPLE_SIZE, seed)]
    rows = np.union1d(sampled, annotated)
    is_annotated = np.isin(rows, out_of_class)
    points, scores = features.zip(novelty).take(rows)
    flagged = np.flatnonzero(scores > 0)
    if len(flagged) <= N_NEIGHBORS:
        return []
    neighbors = find_exact_neighbors(points[flagged], points, N_NEIGHBORS, flagged)[0]
    is_core = (scores[neighbors] > 0).mean(axis=1) >= CORE_FRACTION
    ends = flagged[is_core].repeat(N_NEIGHBORS), neighbors[is_core].ravel()
    edges = sp.csr_array((np.ones(len(ends[0])), ends), (len(rows),) * 2)
    component_ids = connected_components(edges.multiply(edges.T), directed=False)[1]
    weight, groups = len(features) / len(sampled), []
    min_size = max(N_NEIGHBORS, MIN_SIZE_FRACTION * np.median(sizes) / weight)
    for _, members in group_indices_by_label(component_ids):
        if len(members) >= min_size and not is_annotated[members].any():
            offsets = points[members] - points[members].mean(axis=0)
            order = np.argsort(compute_squared_norms(offsets))
            examples = rows[members[order[:N_EXAMPLES]]].tolist()
            groups.append({"size": round(weight * len(members)), "rows": examples})
    return sorted(groups, key=lambda group: -group["size"])[:MAX_GROUPS]
