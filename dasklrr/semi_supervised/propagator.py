"""Propagation of any subset of a job's labels, with imputation and joint refinement."""

from dataclasses import replace
from typing import NamedTuple

from dasklrr.blocks import RowBlocks
from dasklrr.config import ModelConfig
from dasklrr.graph.edges import Graph
from dasklrr.graph.knn import build_knn_graph
from dasklrr.graph.sharded import ShardedGraph
from dasklrr.labels import Labels
from dasklrr.linalg.convergence import Convergence
from dasklrr.semi_supervised.joint import (
    EmbeddingAugmenter,
    blend_scores,
    fit_whitening,
    run_joint_refinement,
)
from dasklrr.semi_supervised.scores import compute_score_scale, propagate_and_center, sample_scores
from dasklrr.semi_supervised.unlabelled_components import impute_unreached_scores
from dasklrr.types import Array


class PropagatorResult(NamedTuple):
    """The propagated scores, and the points whose graph gave them, after `augmenter` if any."""

    scores: RowBlocks[Array]
    points: RowBlocks[Array]
    augmenter: EmbeddingAugmenter | None
    convergence: Convergence


class Propagator:
    """Propagates labels over the `graph` of `points`, with `config.joint` refinement iterations.

    `sample` holds raw rows of `X`. If `features` is set, scores in unlabelled components are
    imputed from the nearest reached rows in that space.
    """

    def __init__(
        self,
        X: RowBlocks[Array],
        sample: Array,
        graph: Graph,
        points: RowBlocks[Array],
        features: RowBlocks[Array] | None,
        config: ModelConfig,
        n_classes: int,
    ) -> None:
        self.config, self.n_classes, self.features = config, n_classes, features
        self.graph, self.points = self._shard_graph(graph), points.rechunk(X.bounds)
        self.joint = None
        if config.joint and n_classes > 1:
            pca = fit_whitening(sample, len(X), config)
            self.joint = pca, X.map_broadcast(pca).persist()

    def _shard_graph(self, graph: Graph) -> ShardedGraph:
        return ShardedGraph.from_adjacency(graph.build_adjacency(self.n_classes), graph.nodes)

    def __call__(
        self, labels: Labels, sample_weight: Array | None = None, tol_factor: float = 1
    ) -> PropagatorResult:
        """Propagate `labels` with `sample_weight`, at `tol_factor` times the default tolerance."""
        config = self.config

        def propagate_on(graph: ShardedGraph) -> tuple[RowBlocks[Array], Convergence]:
            result = propagate_and_center(graph, labels, config, sample_weight, tol_factor)
            scores = result.scores.rechunk(self.points.bounds)
            if self.features is not None and graph.n_components > 1:
                scores = impute_unreached_scores(scores, self.features, labels, config.seed)
            return scores, result.convergence

        def score_points(points: RowBlocks[Array]) -> RowBlocks[Array]:
            sharded = self._shard_graph(build_knn_graph(points, replace(config, antipodal=False)))
            return propagate_on(sharded)[0]

        initial, convergence = propagate_on(self.graph)
        if not self.joint:
            return PropagatorResult(initial, self.points, None, convergence)
        pca, Z = self.joint
        joint, points, weights = run_joint_refinement(self.points, Z, initial, config, score_points)
        after = compute_score_scale(sample_scores(joint, labels, config.seed))
        before = compute_score_scale(sample_scores(initial, labels, config.seed))
        blended = joint.map(blend_scores, initial, after / before)
        return PropagatorResult(blended, points, EmbeddingAugmenter(pca, weights), convergence)
