"""The clustering job: model selection, representation, graph and normalised cut."""

from dataclasses import dataclass, field, replace

import numpy as np

from dasklrr.blocks import RowBlocks
from dasklrr.blocks.selection import delete_rows, insert_rows
from dasklrr.cluster.count import (
    ClusterCountSpec,
    compute_min_nodes,
    estimate_n_clusters,
)
from dasklrr.cluster.discretization import count_eigenvectors
from dasklrr.cluster.refinement import refine_clusters_with_gmm
from dasklrr.cluster.seeded import apply_seed_labels
from dasklrr.cluster.spectral import (
    Partition,
    reweight_by_density,
    solve_normalized_cut,
    validate_n_clusters,
)
from dasklrr.diagnostics.outliers import BLANK_ROW_SCORE, PCAResidualModel
from dasklrr.errors import InputError
from dasklrr.graph.affinities import resolve_affinity
from dasklrr.graph.edges import Graph
from dasklrr.graph.near_duplicates import merge_near_duplicates
from dasklrr.graph.sharded import ShardedGraph
from dasklrr.labels import Labels
from dasklrr.linalg.convergence import Convergence
from dasklrr.linalg.eigen import choose_block_size
from dasklrr.model_selection.result import SelectionResult
from dasklrr.model_selection.unsupervised import estimate_n_clusters_on_sample, select_model_by_cut
from dasklrr.preprocessing.sampling import sample_raw_rows
from dasklrr.types import Array
from dasklrr.workflow.graph import GraphJob, JobInputs, run_graph_stage, score_outliers
from dasklrr.workflow.prediction import NoveltyModel, Predictor, sample_anchor_indices
from dasklrr.workflow.stages import NO_CACHE, StageCache, select_fields
from dasklrr.workflow.zero_rows import exclude_from_labels, exclude_from_model, find_zero_rows

# The number of clusters is estimated on a sample of this size, unless the graph is hardly larger.
COUNT_SAMPLE_SIZE = 10_000


@dataclass(frozen=True)
class ClusteringResult:
    """The cluster, the margin (0 to 1) and the outlier score of each row, and the predictor.

    `zero_rows` indexes the zero vectors that are missing data. Their cluster is -1.
    """

    labels: RowBlocks[Array]
    confidence: RowBlocks[Array]
    outliers: RowBlocks[Array]
    predictor: Predictor
    n_components: int
    convergence: Convergence
    zero_rows: Array = field(default_factory=lambda: np.empty(0, np.int64))

    @property
    def n_clusters(self) -> int:
        return int(self.predictor.probabilities.shape[1])


@dataclass(frozen=True)
class ClusteringJob(GraphJob):
    """The results of every stage of a clustering job."""

    clustering: ClusteringResult


def run_clustering_job(
    inputs: JobInputs,
    labels: Labels | None,
    n_clusters: int | str,
    cache: StageCache = NO_CACHE,
    resolution: float = 1.0,
) -> ClusteringJob:
    """Cluster the rows.

    Parameters
    ----------
    inputs : JobInputs
        The rows and the user's settings; model selection completes those.
    labels : Labels or None
        Seed labels: class c becomes cluster c, and further clusters are found among the other rows.
    n_clusters : int or "auto"
    cache : StageCache
    resolution : float
        With "auto", the estimated number of clusters is multiplied by this.

    Returns
    -------
    ClusteringJob
    """
    spec = ClusterCountSpec.from_arguments(n_clusters, resolution)
    labels = labels and select_fields(labels, Labels)
    selection = select_clustering_model(inputs, labels, n_clusters, cache)
    job = run_graph_stage(inputs, labels, selection, cache)
    clustering = cache.get_or_compute("cluster", run_cluster_stage, inputs.X, labels, job, spec)
    return ClusteringJob(selection, job.representation, job.graph, clustering)


def select_clustering_model(
    inputs: JobInputs, labels: Labels | None, n_clusters: int | str, cache: StageCache = NO_CACHE
) -> SelectionResult:
    """Validate `n_clusters` against `inputs` and `labels`, and run the model selection stage."""
    if count := ClusterCountSpec.from_arguments(n_clusters).n_clusters:
        validate_n_clusters(count, len(inputs.X))
    if count and labels and labels.n_classes > count:
        raise InputError(
            f"the labels name {labels.n_classes} classes, more than n_clusters={count}"
        )
    labels = labels and select_fields(labels, Labels)
    # "auto" is passed as 0, which tells this key from that of a labelling.
    return cache.get_or_compute(
        "choose", select_model_by_cut, inputs.X, labels, inputs.user_params, count or 0
    )


def run_cluster_stage(
    X: RowBlocks[Array], labels: Labels | None, job: GraphJob, spec: ClusterCountSpec
) -> ClusteringResult:
    """Cut the graph of `job` into the clusters of `spec`, seeded by `labels` if there are any."""
    if not len(zero_rows := find_zero_rows(X, job)):
        return _cluster_all_rows(X, labels, job, spec)
    labels = labels and exclude_from_labels(labels, zero_rows)
    job = exclude_from_model(job, zero_rows)
    clustering = _cluster_all_rows(delete_rows(X, zero_rows), labels, job, spec)
    return replace(
        clustering,
        labels=insert_rows(clustering.labels, zero_rows, -1, X.bounds),
        confidence=insert_rows(clustering.confidence, zero_rows, 0, X.bounds),
        outliers=insert_rows(clustering.outliers, zero_rows, BLANK_ROW_SCORE, X.bounds),
        zero_rows=zero_rows,
    )


def _cluster_all_rows(
    X: RowBlocks[Array], labels: Labels | None, job: GraphJob, spec: ClusterCountSpec
) -> ClusteringResult:
    """Like `run_cluster_stage`, for rows `X` without missing data."""
    config, seed = job.config, job.config.seed
    partition, n_clusters, graph = _partition_graph(job, labels, spec)
    anchor_clusters = partition.labels.take(sample_anchor_indices(len(X), seed))
    memberships, sample = np.eye(n_clusters, dtype=bool)[anchor_clusters], sample_raw_rows(X, seed)
    residual_model = PCAResidualModel.fit(sample, job.representation.features.scaling, seed)
    # Every anchor is in a cluster, so a new row inherits no novelty from its neighbours.
    novelty_model = NoveltyModel(np.zeros(len(memberships), np.float32), 0.0, residual_model)
    return ClusteringResult(
        labels=partition.labels,
        confidence=partition.confidence,
        outliers=score_outliers(X, residual_model, job, graph),
        predictor=Predictor.fit(
            job.representation, config, memberships, novelty_model, sample, job.points
        ),
        n_components=graph.n_components,
        convergence=partition.convergence,
    )


def _resolve_n_clusters(
    edges: Graph, job: GraphJob, labels: Labels | None, resolution: float
) -> int:
    """Return `resolution` times the estimated number of clusters, and at least one per class.

    A large k-NN graph is represented by a sample, so that neither the estimate nor its cost grows
    with the rows.
    """
    n_nodes, distances, seed = len(edges.targets), edges.kth_neighbor_distance, job.config.seed
    if distances is not None and n_nodes > 1.5 * COUNT_SAMPLE_SIZE:
        sample = job.points.sample(COUNT_SAMPLE_SIZE, seed)
        estimate = estimate_n_clusters_on_sample(sample, job.config)
    else:
        graph = ShardedGraph.from_adjacency(edges.build_adjacency(), edges.nodes)
        estimate = estimate_n_clusters(reweight_by_density(graph, distances), seed)
    return max(round(min(resolution * estimate, n_nodes)), labels.n_classes if labels else 1)


def _partition_graph(
    job: GraphJob, labels: Labels | None, spec: ClusterCountSpec
) -> tuple[Partition, int, ShardedGraph]:
    """Return the partition of the graph of `job`, its number of clusters, and that graph."""
    edges, config, points, seed = job.graph, job.config, job.points, job.config.seed
    if resolve_affinity(config) in ("cosine", "euclidean") and not config.label_constraint:
        edges = merge_near_duplicates(points, edges, config, compute_min_nodes(spec.n_clusters))
    n_clusters = spec.n_clusters or _resolve_n_clusters(edges, job, labels, spec.resolution)
    validate_n_clusters(n_clusters, len(points))
    # The shards are sized for the eigenvectors, so they depend on `n_clusters`.
    n_vectors = choose_block_size(count_eigenvectors(n_clusters))
    graph = ShardedGraph.from_adjacency(edges.build_adjacency(n_vectors), edges.nodes)
    distances = edges.kth_neighbor_distance
    reweighted = reweight_by_density(graph, distances)
    partition = solve_normalized_cut(reweighted, points, n_clusters, seed)
    partition.convergence.warn_if_unconverged("the eigensolver")
    if distances is not None and config.model == "neighbors":  # subspaces are not Gaussian
        partition = refine_clusters_with_gmm(reweighted, points, partition, n_clusters, seed)
    if labels and n_clusters > 1:
        partition = apply_seed_labels(graph, partition, labels, n_clusters, config)
    if edges is not job.graph:  # near duplicates were merged for the cut only
        graph = ShardedGraph.from_adjacency(job.graph.build_adjacency(), job.graph.nodes)
    return partition, n_clusters, graph
