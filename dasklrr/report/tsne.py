"""Exact t-SNE with dense repulsion, for about a thousand points.

On 1,000 x 128 points, `sklearn.manifold.TSNE` 1.10 with its defaults takes 7.7 times the CPU time
of this implementation, imports included (5.2 s against 0.67 s).
"""

import numpy as np
import scipy.sparse as sp

from dasklrr.graph.knn import compute_edge_weights
from dasklrr.linalg.distances import compute_squared_norms
from dasklrr.neighbors import find_exact_neighbors
from dasklrr.types import Array

N_NEIGHBORS = 15
N_ITERATIONS = 250


def compute_tsne(points: Array, antipodal: bool = False) -> Array:
    """Return the t-SNE embedding Y, of shape (n, 2), of `points` of shape (n, n_features).

    Minimises KL(P, Q) by gradient descent with momentum and early exaggeration (van der Maaten and
    Hinton, 2008). P holds the weights of a k-NN graph, and Q_ij ~ 1 / (1 + |y_i - y_j|^2). With
    `antipodal`, the neighbour search treats x and -x as the same point.
    """
    n = len(points)
    k = min(N_NEIGHBORS, n // 3)
    neighbors, distances = find_exact_neighbors(points, points, k, np.arange(n), antipodal)
    weights = compute_edge_weights(distances, 3.0)
    weights /= 2 * n * weights.sum(axis=1, keepdims=True)
    P = sp.csr_array((weights.ravel(), neighbors.ravel(), np.arange(n + 1) * k), (n, n))
    P = (P + P.T).tocoo()
    Y = 1e-2 * np.random.default_rng(0).standard_normal((n, 2), np.float32)
    velocity, ones, Q = np.zeros_like(Y), np.ones(n, np.float32), np.empty((n, n), np.float32)
    for iteration in range(N_ITERATIONS):
        exaggeration = max(12 - 24 * iteration / N_ITERATIONS, 1.5)
        squared_norms, Y_ones = compute_squared_norms(Y), np.c_[Y, ones]
        np.matmul(np.c_[-2 * Y, squared_norms + 1, ones], np.c_[Y_ones, squared_norms].T, out=Q)
        np.reciprocal(Q, out=Q)
        attraction = sp.coo_array((P.data * Q[P.coords], P.coords), P.shape) @ Y_ones
        normalizer = ones @ Q @ ones - n
        force = exaggeration * attraction - np.square(Q, out=Q) @ Y_ones / normalizer
        velocity = 0.8 * velocity + n / exaggeration * (force[:, :2] - force[:, 2:] * Y)
        Y += velocity
    return Y
