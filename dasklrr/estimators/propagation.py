"""`propagate`: label propagation over a precomputed graph."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from dasklrr.blocks import as_row_blocks, as_shards
from dasklrr.config import ModelConfig
from dasklrr.errors import InputError
from dasklrr.estimators.targets import Targets
from dasklrr.graph.sharded import ShardedGraph
from dasklrr.graph.user_graph import as_square_weights, reorder_nodes, symmetrize_adjacency
from dasklrr.linalg.convergence import Convergence
from dasklrr.semi_supervised.propagation import propagate_scores, warn_if_incomplete
from dasklrr.types import Array


@dataclass(frozen=True)
class Propagation:
    """The result of `propagate`.

    Attributes
    ----------
    labels : ndarray of shape (n_nodes,)
        Class of each node; the unlabelled marker of `y` where `reached` is False.
    scores : ndarray of shape (n_nodes, n_classes)
        Raw score of each class; zero where `reached` is False.
    classes : ndarray of shape (n_classes,)
        The sorted classes.
    reached : ndarray of shape (n_nodes,)
        Whether the connected component of each node contains a label.
    convergence : Convergence
        Termination status of the conjugate gradient solver.
    """

    labels: Array
    scores: Array
    classes: Array
    reached: Array
    convergence: Convergence


def propagate(
    W: Any,
    y: Any,
    method: str = "lgc",
    *,
    alpha: float | None = None,
    sigma: float | None = None,
    tol: float | None = None,
) -> Propagation:
    """Propagate labels over a weighted graph.

    Parameters
    ----------
    W : array-like or sparse matrix of shape (n_nodes, n_nodes)
        Non-negative edge weights. The graph is ``(W + W.T) / 2`` without its diagonal.
    y : array-like of shape (n_nodes,)
        Classes, with -1 (among integers), None or NaN for unlabelled nodes. Labels are kept.
    method : {"lgc", "harmonic", "poisson", "smooth"}, default="lgc"
        Local and global consistency (Zhou et al. 2004), harmonic functions (Zhu et al. 2003),
        Poisson learning (Calder et al. 2020), or Laplacian smoothing of noisy labels.
        `dasklrr.semi_supervised.propagation` states the formulas.
    alpha : float, optional
        Fraction of a node's score that "lgc" takes from its neighbours; 0.99 by default.
    sigma : float, optional
        Label noise of "smooth"; 3 by default.
    tol : float, optional
        Relative residual at which conjugate gradients stop. By default it depends on the numbers
        of nodes and labels.

    Returns
    -------
    Propagation
        The `labels`, `scores`, `classes`, `reached` mask and `convergence` status.

    Raises
    ------
    InputError
        If an argument is invalid, or no node has a label.
    """
    params = {"propagation": method, "alpha": alpha, "sigma": sigma}
    config = ModelConfig().with_overrides({k: v for k, v in params.items() if v is not None})
    if tol is not None and not 0 < tol < 1:
        raise InputError(f"tol must be a number above 0 and below 1, not {tol!r}")
    W = symmetrize_adjacency(as_square_weights(W))
    targets, labels = Targets.read(y, W.shape[0])
    if not labels:
        raise InputError("no node has a label; give at least one for each class")
    row_bytes = 12 * (W.nnz // W.shape[0] + labels.n_classes)
    W, nodes = reorder_nodes(W)
    graph = ShardedGraph.from_adjacency(as_shards(W, row_bytes), as_row_blocks(nodes))
    result = propagate_scores(graph, labels, config, tol=tol)
    del graph  # free the shards before gathering the scores
    scores, reached = result.scores.zip(result.reached).gather()
    warn_if_incomplete(labels, int(np.count_nonzero(~reached)), "nodes")
    codes = np.where(reached, scores.argmax(axis=1), -1)
    codes[labels.rows] = labels.codes
    decoded = targets.decode_fitted(codes)
    return Propagation(decoded, scores, targets.classes, reached, result.convergence)
