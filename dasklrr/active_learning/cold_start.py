"""Cold-start active learning: representative rows to label when there are no labels."""

import numpy as np

from dasklrr.active_learning.suggestions import validate_suggestion_count
from dasklrr.blocks import (
    IterationCallback,
    RowBlocks,
    as_row_blocks,
    sample_indices,
    use_callback,
    use_local_executor,
)
from dasklrr.config import ModelConfig
from dasklrr.graph.knn import build_knn_graph
from dasklrr.graph.sharded import ShardedGraph
from dasklrr.graph.smoothing import smooth_features
from dasklrr.linalg.distances import compute_squared_norms, normalize_rows
from dasklrr.model_selection.supervised import SOFT_EDGE_SETTINGS
from dasklrr.neighbors.quantizer import group_indices_by_label
from dasklrr.preprocessing.default_scaling import infer_default_scaling
from dasklrr.preprocessing.pca import MAX_COMPONENTS, PCATransform
from dasklrr.preprocessing.sampling import sample_raw_rows
from dasklrr.types import Array

# The sample size per suggestion, and the bounds of the total.
SAMPLE_ROWS_PER_SUGGESTION = 20
COLD_START_SAMPLE_BOUNDS = (20_000, 50_000)
# The bound on n_rows * n_clusters * n_init of k-means.
RESTART_BUDGET = 2**20


def select_initial_samples(
    X: RowBlocks[Array], count: int, seed: int = 0, scaling: str | None = None
) -> Array:
    """Return the indices of `count` representative rows of `X`, those of large clusters first.

    A sample is smoothed over its k-NN graph and clustered by k-means. Each cluster contributes the
    row nearest to its mean. `X` is read twice. All rows are returned if there are at most `count`.
    """
    validate_suggestion_count(count)
    raw = sample_raw_rows(X, seed)
    config = ModelConfig(scaling=scaling or infer_default_scaling(raw), seed=seed)
    config = config.with_overrides(SOFT_EDGE_SETTINGS)
    pca = PCATransform.fit(raw, config, MAX_COMPONENTS)
    sample_size = int(np.clip(SAMPLE_ROWS_PER_SUGGESTION * count, *COLD_START_SAMPLE_BOUNDS))
    rows = sample_indices(len(X), sample_size, seed)
    features, is_inlier = X.select_rows(rows).map(_transform_block, pca).gather()
    if count < is_inlier.sum():
        rows, features = rows[is_inlier], features[is_inlier]
    if count >= len(rows):
        return rows
    selected = _select_cluster_representatives(features, pca.unit, config, count)
    remainder = np.setdiff1d(np.arange(len(rows)), selected)  # used if too few rows are distinct
    return rows[np.r_[selected, remainder][:count]]


def _transform_block(block: Array, pca: PCATransform) -> tuple[Array, Array]:
    return pca(block), ~(pca.scaling.is_outlier(block) | pca.scaling.is_degenerate(block))


def _select_cluster_representatives(
    features: Array, unit: bool, config: ModelConfig, count: int
) -> Array:
    from sklearn.cluster import KMeans

    with use_local_executor(), use_callback(IterationCallback()):
        points = as_row_blocks(features)
        graph = build_knn_graph(points, config)
        sharded = ShardedGraph.from_adjacency(graph.build_adjacency(), graph.nodes)
        smoothed = smooth_features(sharded, points).gather()
    smoothed = normalize_rows(smoothed) if unit else smoothed
    count, work = min(count, len(graph.targets)), len(features) * count
    n_init = int(np.clip(RESTART_BUDGET // work, 1, 4))
    init = "k-means++" if work < 32 * RESTART_BUDGET else "random"
    kmeans = KMeans(count, init=init, n_init=n_init, max_iter=20, random_state=config.seed)
    clusters = [rows for _, rows in group_indices_by_label(kmeans.fit_predict(smoothed))]
    clusters.sort(key=len, reverse=True)
    X = np.c_[features, smoothed]
    return np.array([c[compute_squared_norms(X[c] - X[c].mean(axis=0)).argmin()] for c in clusters])
