"""Nystrom feature maps F with K = F F', and their manifold-adaptive warp."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from dasklrr.blocks import RowBlocks, iter_tiles, require_memory, sample_indices
from dasklrr.config import RepresentationConfig
from dasklrr.errors import InputError
from dasklrr.linalg.distances import compute_squared_norms
from dasklrr.linalg.svd import compute_gram_product, compute_svd_from_gram
from dasklrr.neighbors import find_row_neighbors
from dasklrr.types import Array

WARP_NEIGHBORS = 5
WARP_SAMPLE_SIZE = 10_000


@dataclass(frozen=True)
class Nystrom:
    """The Nystrom feature map F = k(X, landmarks) k(landmarks, landmarks)^(-1/2).

    It is exact on the span of the landmarks. The Gaussian kernel is exp(-|x - y|^2 / 2 width^2),
    and the polynomial kernel (1 + <x, y> / width^2)^degree.

    Attributes
    ----------
    degree : int or None
        The degree of the polynomial kernel; None for the Gaussian kernel.
    center : ndarray of shape (n_features,)
    width : float
    landmarks : ndarray of shape (n_landmarks, n_features)
        Stored as (y - center) / width.
    whiten : ndarray of shape (n_landmarks, n_components)
        k(landmarks, landmarks)^(-1/2), up to a rotation.
    """

    degree: int | None
    center: Array
    width: float
    landmarks: Array
    whiten: Array

    @classmethod
    def fit(cls, landmarks: Array, config: RepresentationConfig, dtype: type) -> Nystrom:
        """Fit the feature map.

        Parameters
        ----------
        landmarks : ndarray of shape (n_landmarks, n_features)
            Scaled rows. The width is `config.bandwidth` times their mean pairwise distance for the
            Gaussian kernel, and their root mean square norm for the polynomial kernel.
        config : RepresentationConfig
            Supplies `kernel`, `bandwidth` and `degree`.
        dtype : type
            The precision of the features.

        Raises
        ------
        InputError
            If the width is zero.
        LimitError
            If the landmarks' kernel matrix does not fit in memory.
        """
        require_memory(40 * len(landmarks) ** 2, "the landmarks' kernel", "use fewer landmarks")
        is_gaussian = config.kernel == "gaussian"
        points = landmarks.astype(np.float64)
        center = points.mean(axis=0) * is_gaussian
        points = points - center
        gram = points @ points.T
        squares = np.diag(gram)
        width = np.sqrt(squares.mean())
        if is_gaussian and width:
            distances = np.sqrt(np.maximum(squares[:, None] + squares - 2 * gram, 0))
            width = config.bandwidth * distances.sum() / (len(points) * (len(points) - 1))
        if not width:
            raise InputError(f"all rows (n_samples={len(points)}) are identical once scaled")
        degree = None if is_gaussian else config.degree
        nystrom = cls(degree, center, float(width), points / width, gram)  # `whiten` follows
        floor = 1e-12 if dtype is np.float64 else 1e-7
        values, vectors = compute_svd_from_gram(nystrom.compute_kernel(nystrom.landmarks), floor)
        whiten = (vectors / values).astype(dtype)
        return replace(nystrom, landmarks=nystrom.landmarks.astype(dtype), whiten=whiten)

    def compute_kernel(self, points: Array) -> Array:
        """Return k(points, landmarks), for `points` given as (x - center) / width."""
        K = points @ self.landmarks.T
        if self.degree:
            return (K + 1) ** self.degree
        K -= compute_squared_norms(points)[:, None] / 2
        K -= compute_squared_norms(self.landmarks) / 2
        return np.exp(np.clip(K, -60, 0, out=K), out=K)  # the lower bound avoids slow denormals

    def __call__(self, block: Array) -> tuple[Array, Array]:
        """Return the features of `block`, and k(x, x), which their squared norms approximate."""
        points = ((block - self.center) / self.width).astype(self.whiten.dtype)
        diagonal = np.ones(len(block))
        if self.degree:
            diagonal = (compute_squared_norms(points) + 1) ** self.degree
        return self.compute_kernel(points) @ self.whiten, diagonal


def compute_manifold_warp(
    scaled: RowBlocks[Array], feature_map: Callable[[Array], Array], config: RepresentationConfig
) -> Array:
    """Return (I + gamma F'LF)^(-1/2), for F = feature_map(scaled) and L the 5-NN graph's Laplacian.

    F times this has the kernel K - gamma K (I + gamma L K)^-1 L K of Peng et al. (2018).
    F'LF sums (f_i - f_j)'(f_i - f_j) over the unweighted edges; for more than `WARP_SAMPLE_SIZE`
    rows it is estimated from the edges of that many.
    """
    neighbors = find_row_neighbors(scaled, WARP_NEIGHBORS, config.recall, config.seed)[0].persist()
    sources = sample_indices(len(scaled), WARP_SAMPLE_SIZE, config.seed)
    targets = neighbors.take(sources)
    edges = np.c_[np.repeat(sources, targets.shape[1]), targets.ravel()]
    edges = edges[edges[:, 1] >= 0]
    is_mutual = (neighbors.take(edges[:, 1]) == edges[:, :1]).any(axis=1)
    weights = np.sqrt(np.where(is_mutual, 0.5, 1) * len(scaled) / len(sources))
    endpoints, edges = np.unique(edges, return_inverse=True)
    points = scaled.take(endpoints)
    F = np.vstack([feature_map(points[tile]) for tile in iter_tiles(len(points))])
    energy = np.zeros((F.shape[1], F.shape[1]))
    for tile in iter_tiles(len(edges), 4096):
        difference = F[edges[tile, 0]] - F[edges[tile, 1]]
        energy += compute_gram_product(difference * weights[tile, None].astype(F.dtype))
    values, vectors = compute_svd_from_gram(np.eye(len(energy)) + config.gamma * energy, floor=0)
    return vectors / values
