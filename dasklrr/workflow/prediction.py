"""Prediction for new rows from a model of bounded size, without the data or a cluster."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dasklrr.blocks import RowBlocks, sample_indices
from dasklrr.config import ModelConfig
from dasklrr.diagnostics.calibration import with_floor
from dasklrr.diagnostics.novelty import CERTAIN_NOVELTY, discount_by_novelty
from dasklrr.diagnostics.outliers import PCAResidualModel
from dasklrr.graph.affinities import as_points, compute_query_edges
from dasklrr.graph.knn import compute_edge_weights
from dasklrr.linalg.distances import compute_squared_norms
from dasklrr.neighbors import find_exact_neighbors
from dasklrr.neighbors.index import IVFIndex
from dasklrr.representation.coefficients import from_padded
from dasklrr.representation.result import Embedder, Representation
from dasklrr.semi_supervised.ensemble.kernel_ridge import InductiveModel
from dasklrr.semi_supervised.joint import EmbeddingAugmenter
from dasklrr.semi_supervised.scores import compute_softmax
from dasklrr.types import Array

MAX_ANCHORS = 50_000
N_PROBE_ANCHORS = 500
# A distance is novel above this quantile of the fitted rows' distances.
REFERENCE_QUANTILE = 0.99


def sample_anchor_indices(n_rows: int, seed: int) -> Array:
    """Return the indices, among `n_rows` fitted rows, of those that a predictor keeps."""
    return sample_indices(n_rows, MAX_ANCHORS, seed)


@dataclass(frozen=True)
class NoveltyModel:
    """Scores a new row by the novelty of its nearest `anchors`, and by its PCA residual.

    `novelty_precision` is the estimated fraction of flagged rows that belong to no labelled class.
    """

    anchors: Array
    novelty_precision: float
    residual_model: PCAResidualModel

    def __call__(self, block: Array, neighbors: Array, weights: Array, squares: Array) -> Array:
        """Return the novelty of the raw rows `block`.

        `neighbors` indexes the nearest anchors, with `weights` and squared distances `squares`.
        """
        inherited = (weights * self.anchors[neighbors]).sum(axis=1) / (weights.sum(axis=1) + 1e-30)
        residuals = self.residual_model(block)
        residual_novelty = score_distances(residuals, self.residual_model.reference_residuals)
        return np.where(residual_novelty > 0, np.maximum(inherited, residual_novelty), inherited)


def score_distances(distances: Array, reference: Array) -> Array:
    """Map `distances` to novelty, from 0 at a high quantile of `reference` to `CERTAIN_NOVELTY`."""
    median, threshold = np.quantile(reference, [0.5, REFERENCE_QUANTILE])
    excess = (distances - threshold) / max(threshold - median, 0.05 * threshold, 1e-4)
    return CERTAIN_NOVELTY * excess.clip(0, 1)


def find_probe_distances(anchors: Array, n_neighbors: int, antipodal: bool) -> Array:
    """Return the squared distances from a sample of `anchors` to their `n_neighbors` nearest."""
    probes = np.arange(0, len(anchors), max(len(anchors) // N_PROBE_ANCHORS, 1))
    return find_exact_neighbors(anchors[probes], anchors, n_neighbors, probes, antipodal)[1]


@dataclass(frozen=True)
class Predictor:
    """A k-NN predictor on a sample of the fitted rows, the anchors.

    Attributes
    ----------
    config : ModelConfig
    embedder, augmenter
        Map raw rows to the space of the anchors.
    anchors : array of shape (n_anchors, n_components)
    probabilities : array of shape (n_anchors, n_classes)
        What a new row averages over its neighbours; for a clustering, boolean memberships.
    max_squared_distance, center, radius
        A row is certainly novel beyond that distance from every anchor or, raw, from `center`.
    novelty_model : NoveltyModel
    regression : InductiveModel or None
        Its scores, times `inverse_temperature`, are added to the logarithms of the averages.
    floor : array of shape (n_classes,), or None
        The minimum probability of each class.
    """

    config: ModelConfig
    embedder: Embedder
    augmenter: EmbeddingAugmenter | None
    anchors: Array
    probabilities: Array
    max_squared_distance: float
    center: Array
    radius: float
    novelty_model: NoveltyModel
    regression: InductiveModel | None = None
    inverse_temperature: float = 0.0
    floor: Array | None = None

    @classmethod
    def fit(
        cls,
        representation: Representation,
        config: ModelConfig,
        probabilities: Array,
        novelty_model: NoveltyModel,
        sample: Array,
        points: RowBlocks[Array],
        augmenter: EmbeddingAugmenter | None = None,
    ) -> Predictor:
        """Return the predictor of the embedded `points`, whose anchors have these `probabilities`.

        `sample` holds raw rows. If there is an `augmenter`, `points` already include its columns.
        """
        anchors = points.take(sample_anchor_indices(len(points), config.seed)).astype(np.float32)
        antipodal = config.antipodal and augmenter is None
        distances = find_probe_distances(anchors, config.n_neighbors, antipodal)
        max_distance = 2 * float(distances[np.isfinite(distances)].max(initial=0))
        sample = representation.features.scaling.drop_outliers(sample)
        center = sample.mean(axis=0, dtype=np.float64)
        radius = 3 * float(np.linalg.norm(sample - center, axis=1).max())
        maps, bounds = (representation.embedder, augmenter), (max_distance, center, radius)
        return cls(config, *maps, anchors, probabilities, *bounds, novelty_model)

    @cached_property
    def _index(self) -> IVFIndex:
        config, k = self.config, min(self.config.n_neighbors, len(self.anchors))
        antipodal = config.antipodal and self.augmenter is None
        return IVFIndex(self.anchors, k, config.recall, antipodal, config.seed)

    def __call__(self, block: Array) -> tuple[Array, Array, Array]:
        """Return the probabilities (zero if unreached), novelty flags and novelty of `block`."""
        block = block.astype(np.result_type(block.dtype, np.float32), copy=False)
        config, points = self.config, as_points(self.embedder(block), self.config)
        if self.augmenter:
            points = self.augmenter(points, block)
        neighbors, distances = self._index(points)
        sparse_edges = None if self.augmenter else compute_query_edges(points, self.anchors, config)
        neighbors, weights = sparse_edges or (
            neighbors,
            compute_edge_weights(distances, config.sharpness),
        )
        scaling = self.embedder.features.scaling
        probabilities = self._compute_probabilities(block, neighbors, weights)
        probabilities[scaling.is_missing(block)] = 0
        with np.errstate(over="ignore"):
            offsets = (block - self.center.astype(block.dtype)) / (self.radius or 1e-30)
            is_distant = scaling.is_degenerate(block) | (compute_squared_norms(offsets) > 1)
        is_distant |= distances[:, 0] > self.max_squared_distance
        is_clustering = self.probabilities.dtype == bool
        novelty = self.novelty_model(block, neighbors, weights, distances)
        precision = self.novelty_model.novelty_precision
        novelty = np.where(is_distant, np.maximum(novelty, CERTAIN_NOVELTY), novelty).astype(
            np.float32
        )
        # Memberships are 0 or 1, so a probability of 0 does not rule out a cluster.
        probabilities = discount_by_novelty(probabilities, novelty, precision, is_clustering)
        return probabilities, novelty > 0, novelty

    def _compute_probabilities(self, block: Array, neighbors: Array, weights: Array) -> Array:
        averaged = from_padded(neighbors, weights, len(self.anchors)) @ self.probabilities
        is_reached = averaged.any(axis=1, keepdims=True)
        logits = np.log(averaged, np.full_like(averaged, -np.inf), where=averaged > 0)
        if self.regression:
            logits += self.inverse_temperature * self.regression(block)
        probabilities = compute_softmax(np.where(is_reached, logits, 0)) * (averaged > 0)
        return is_reached * (
            probabilities if self.floor is None else with_floor(probabilities, self.floor)
        )
