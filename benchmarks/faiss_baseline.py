"""An in-memory baseline: a k-NN graph from faiss's IVF index, then LGC by SciPy's CG."""

import faiss
import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import cg

N_NEIGHBORS = 10


def build_index(points):
    index = faiss.index_factory(points.shape[1], f"IVF{int(2 * np.sqrt(len(points)))},Flat")
    index.cp.niter, index.cp.max_points_per_centroid = 10, 40
    index.train(points)
    index.add(points)
    return index


def build_adjacency(indices, squared_distances):
    n_rows = len(indices)
    weights = np.exp(-4 * squared_distances / squared_distances[:, -1:]).astype(float).ravel()
    A = sp.csr_array(
        (weights, indices.ravel(), np.arange(0, indices.size + 1, N_NEIGHBORS)), (n_rows, n_rows)
    )
    return (A + A.T) / 2


def build_knn_graph(index, points):
    distances, indices = index.search(points, N_NEIGHBORS + 1)
    return build_adjacency(np.maximum(indices[:, 1:], 0), distances[:, 1:])


def propagate_lgc(W, y, alpha=0.99, tol=1e-4):
    scale = sp.diags_array(W.sum(axis=1) ** -0.5)
    A = (sp.eye_array(W.shape[0]) - alpha * (scale @ W @ scale)).astype(np.float32).tocsr()
    columns = ((y == label).astype(np.float32) for label in range(y.max() + 1))
    return np.argmax([cg(A, b, rtol=tol)[0] for b in columns], axis=0)


def label_rows(X, y):
    index = build_index(X)
    index.nprobe = 8
    return propagate_lgc(build_knn_graph(index, X), y)
