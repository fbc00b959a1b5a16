"""Gaussian kernel ridge regression from some features to the given labels."""

from dataclasses import dataclass, replace

import numpy as np

from dasklrr.labels import Labels
from dasklrr.linalg.distances import compute_squared_norms
from dasklrr.neighbors import find_exact_neighbors
from dasklrr.preprocessing.features import LinearMap
from dasklrr.preprocessing.kernels import Nystrom
from dasklrr.preprocessing.pca import PCATransform
from dasklrr.types import Array

# The kernel is exp(-d^2 / 2 w). w is this fraction of the total variance or, if less, the squared
# distance within which 90% of rows have a label: labels can be dense in few dimensions.
BANDWIDTH_FRACTION = 0.7
RIDGE_PENALTY = 0.1


class KernelRidge:
    """The kernel between `features` and their rows `labelled`, cached for repeated fits."""

    def __init__(self, features: Array, labelled: Array) -> None:
        center = features.mean(axis=0)
        points = features - center
        variance = _compute_winsorized_mean(compute_squared_norms(points))
        queries = points[:: len(points) // 500 + 1]
        distances = find_exact_neighbors(queries, points[labelled], 1)[1]
        distances = distances[distances > 1e-5 * variance]  # the rest are labelled rows themselves
        coverage = np.quantile(distances, 0.9) if len(distances) else np.inf
        width = float(np.sqrt(min(BANDWIDTH_FRACTION * variance, coverage))) or 1.0
        points = points / width
        self.map = Nystrom(None, center, width, points[labelled], np.empty(0))
        self.kernel, self.labelled = self.map.compute_kernel(points), labelled

    def fit(self, labels: Labels, sample_weight: Array) -> Nystrom:
        """Return the map from features to class scores. A `sample_weight` of 0 omits a label."""
        active = np.flatnonzero(sample_weight)
        targets = np.float32(1) * (labels.codes[active, None] == np.arange(labels.n_classes))
        penalty = RIDGE_PENALTY / sample_weight[active]
        system = self.kernel[np.ix_(self.labelled[active], active)] + np.diag(penalty)
        weights = np.zeros((len(labels), labels.n_classes), np.float32)
        weights[active] = np.linalg.solve(system, targets - targets.mean(axis=0))
        return replace(self.map, whiten=weights)


def _compute_winsorized_mean(squares: Array) -> float:
    """Return the mean of `squares`, clipped at their 99th percentile."""
    return float(np.minimum(squares, np.quantile(squares, 0.99, method="lower")).mean())


@dataclass(frozen=True)
class InductiveModel:
    """The ensemble's terms that need no graph: raw rows to (n_samples, n_classes) scores."""

    pca: PCATransform
    kernel: Nystrom
    linear: LinearMap | None

    def __call__(self, block: Array) -> Array:
        features = self.pca(block)
        scores = self.kernel(features)[0]
        return scores + self.linear(features) if self.linear else scores
