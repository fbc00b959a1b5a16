"""Selection of the graph without labels, by the normalised cut of a sample.

The loss is the cut value relative to the next eigenvalues of the same graph, as in the eigengap
heuristic. That ratio is comparable between graphs; the cut value alone favours low dimensions.
"""

from functools import partial

import numpy as np

from dasklrr.blocks import (
    RowBlocks,
    as_row_blocks,
)
from dasklrr.cluster.count import CLUSTER_COUNT_BOUNDS, compute_min_nodes, estimate_n_clusters
from dasklrr.cluster.metrics import compute_imbalance
from dasklrr.cluster.seeded import match_classes
from dasklrr.cluster.spectral import compute_cut_spectrum, reweight_by_density, solve_normalized_cut
from dasklrr.config import ModelConfig
from dasklrr.graph.knn import build_knn_graph
from dasklrr.graph.near_duplicates import merge_near_duplicates
from dasklrr.graph.sharded import ShardedGraph
from dasklrr.labels import Labels
from dasklrr.model_selection.candidates import (
    Settings,
    make_candidates,
    needs_model_selection,
    select_explicit_model,
)
from dasklrr.model_selection.evaluator import (
    CandidateEvaluator,
    SampleEmbedder,
    use_sample_executor,
)
from dasklrr.model_selection.result import CandidateScore, SelectionResult, describe_config
from dasklrr.model_selection.sample import SelectionSample
from dasklrr.preprocessing.pca import MAX_COMPONENTS
from dasklrr.types import Array

# The sample has `ROWS_PER_CLUSTER` rows for each cluster, within these bounds.
SELECTION_SAMPLE_BOUNDS = (2000, 4000)
ROWS_PER_CLUSTER = 40
MAX_SELECTION_CLUSTERS = 400
# A graph with more connected components than this per cluster has a zero cut on any data.
MAX_COMPONENTS_PER_CLUSTER = 5
# Normalised cut values below this are not distinguished.
CUT_VALUE_FLOOR = 1e-3
# The reduction of the loss for each labelled row that is in its class's cluster.
LABEL_WEIGHT = 0.2
# In high dimensions any lower-rank model has lower cuts, right or wrong, so the default's loss is
# reduced by this much. Below `ROWS_PER_CLUSTER` no cut is low, and the bonus shrinks.
DEFAULT_LOSS_BONUS = 0.85
# In high dimensions the default has one neighbour for this many rows of a cluster, within bounds.
ROWS_PER_NEIGHBOR, N_NEIGHBORS_BOUNDS = 8, (10, 15)
# Count data is mostly sampling noise beyond this many principal components, or two per cluster.
COUNT_DATA_COMPONENTS = 32


def select_model_by_cut(
    X: RowBlocks[Array], labels: Labels | None, user_params: Settings, n_clusters: int
) -> SelectionResult:
    """Select the candidate whose graph of a sample has the best normalised cut.

    Parameters
    ----------
    X : RowBlocks of shape (n_samples, n_features)
    labels : Labels or None
        If given, cuts that agree with them are favoured.
    user_params : mapping
        The settings that the user fixed. If they name a model, it is not compared with others.
    n_clusters : int
        With 0, candidates are compared at the number that the default has on the sample.

    Returns
    -------
    SelectionResult
    """
    if not needs_model_selection(user_params):
        return select_explicit_model(X, user_params)
    n_rows = int(np.clip(ROWS_PER_CLUSTER * n_clusters, *SELECTION_SAMPLE_BOUNDS))
    seed = ModelConfig().with_overrides(user_params).seed
    sample = SelectionSample.from_rows(X, labels, n_rows, seed)
    if not n_clusters:
        n_clusters = max(
            _estimate_default_n_clusters(sample, user_params), labels.n_classes if labels else 1
        )
    configs = _make_clustering_candidates(sample.X, len(X), n_clusters, user_params)
    default, cluster_size = configs[0], len(X) / n_clusters
    evaluator = CandidateEvaluator(sample, default, partial(_score_cut, sample.labels, n_clusters))
    if 1 < n_clusters <= min(MAX_SELECTION_CLUSTERS, len(sample.X) // 4):
        evaluator.evaluate_candidates(configs)
    is_high_dimensional = default.affinity == "cosine" and not default.rank
    if scores := evaluator.results:
        reason = f"Of {len(scores)} graphs tried on {len(sample.X):,} rows, this cut most cleanly"
        if is_high_dimensional and default in scores:
            scores[default]["loss"] -= DEFAULT_LOSS_BONUS * min(cluster_size / ROWS_PER_CLUSTER, 1)
            reason += ", given a head start for the usual one"
        selection = evaluator.select_best(scores, f"{reason}.")
    else:
        reason = "A sample cannot compare models here, so the usual one is used."
        selection = SelectionResult.from_config(default, reason)
    if selection.config != default or not is_high_dimensional:
        return selection
    n_neighbors = int(np.clip(cluster_size / ROWS_PER_NEIGHBOR, *N_NEIGHBORS_BOUNDS))
    config = default.with_overrides({"n_neighbors": n_neighbors, **user_params})
    return SelectionResult.from_config(config, selection.reason, selection.candidates)


def _make_clustering_candidates(
    sample: Array, n_rows: int, n_clusters: int, user_params: Settings
) -> list[ModelConfig]:
    """Adapt `make_candidates` to clustering. The default comes first."""
    default, *others = make_candidates(sample, n_rows, n_clusters, user_params)
    if default.scaling == "robust-root" and not default.rank and (sample == 0).mean() > 0.5:
        n_components = min(max(COUNT_DATA_COMPONENTS, 2 * n_clusters), MAX_COMPONENTS)
        default = default.with_overrides({"directions": n_components, **user_params})
    # A kernel smooths the graph, so its cut values are misleadingly low.
    configs = [default, *(c for c in others if c.model != "klrr" or default.model == "klrr")]
    configs.append(
        default.with_overrides({"scaling": "standard", "affinity": "auto", **user_params})
    )
    if sample.shape[1] > 2:  # a subspace passes through 0, not the mean, and may hold x and -x
        uncentered = {
            "scaling": "unit",
            "antipodal": bool((sample < 0).mean() > 0.01),
            **user_params,
        }
        configs += [config.with_overrides(uncentered) for config in configs]
    return configs


def _estimate_default_n_clusters(sample: SelectionSample, user_params: Settings) -> int:
    default = make_candidates(sample.X, len(sample.X), 1, user_params)[0]
    with use_sample_executor():
        points = SampleEmbedder(sample.X)(default)
    if not points.size:
        return 1
    return estimate_n_clusters_on_sample(points, default, CLUSTER_COUNT_BOUNDS[1])


def estimate_n_clusters_on_sample(
    points: Array, config: ModelConfig, max_clusters: int = CLUSTER_COUNT_BOUNDS[-1]
) -> int:
    """Return the number of clusters, up to `max_clusters`, in the k-NN graph of `points`."""
    with use_sample_executor():
        graph = _build_sample_graph(as_row_blocks(points, len(points)), config)
        return estimate_n_clusters(graph, config.seed, max_clusters)


def _build_sample_graph(
    points: RowBlocks[Array], config: ModelConfig, n_clusters: int | None = None
) -> ShardedGraph:
    graph = build_knn_graph(points, config)
    graph = merge_near_duplicates(points, graph, config, compute_min_nodes(n_clusters))
    sharded = ShardedGraph.from_adjacency(graph.build_adjacency(), graph.nodes)
    return reweight_by_density(sharded, graph.kth_neighbor_distance)


def _score_cut(
    labels: Labels, n_clusters: int, embedding: Array, config: ModelConfig
) -> CandidateScore | None:
    """Cut the graph of `embedding`. Return None if it has too few nodes or too many components."""
    with use_sample_executor():
        points = as_row_blocks(embedding, len(embedding))
        graph = _build_sample_graph(points, config, n_clusters)
        max_components = MAX_COMPONENTS_PER_CLUSTER * n_clusters
        if len(graph.degrees) < 2 * n_clusters or graph.n_components > max_components:
            return None
        eigenpairs = compute_cut_spectrum(graph, n_clusters, config.seed)
        cut = solve_normalized_cut(graph, points, n_clusters, config.seed, eigenpairs)
        clusters, n_agreeing = cut.labels.gather(), 0
    if labels:
        class_of_cluster = match_classes(clusters[labels.rows], labels.codes, n_clusters)
        n_agreeing = int((class_of_cluster[clusters[labels.rows]] == labels.codes).sum())
    next_eigenvalues = eigenpairs.values[n_clusters:].mean() + 1e-9
    loss = np.log((cut.cut_value + CUT_VALUE_FLOOR) / next_eigenvalues) + 2 * cut.cut_value
    loss += compute_imbalance(clusters, n_clusters) / 2
    return {
        "name": describe_config(config),
        "loss": float(loss - LABEL_WEIGHT * n_agreeing),
        "cut": cut.cut_value,
        "accuracy": n_agreeing / len(labels) if labels else None,
    }
