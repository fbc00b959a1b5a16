"""`affinity="precomputed"`: X is an adjacency matrix."""

from typing import Any

import numpy as np
import scipy.sparse as sp

from dasklrr.diagnostics.novelty import CERTAIN_NOVELTY
from dasklrr.errors import InputError
from dasklrr.estimators.anndata_input import get_anndata_graph, is_anndata
from dasklrr.graph.user_graph import as_weights, validate_adjacency
from dasklrr.types import Array


def read_graph(X: Any) -> sp.csr_array:
    """Return the validated adjacency matrix in `X`, a matrix or an AnnData."""
    W = get_anndata_graph(X) if is_anndata(X) else X
    return validate_adjacency(W, 'with affinity="precomputed", X')


def predict_from_edges(X: Any, probabilities: Array, novelty: Array) -> tuple[Array, Array, Array]:
    """Average the `probabilities` and `novelty` of the fitted rows over the edge weights `X`.

    `X` has shape (n_queries, n_samples). Returns the probabilities of the queries (zero if
    unreached), their novelty flags and their novelty scores.
    """
    if is_anndata(X) or np.shape(X)[1:] != novelty.shape:
        raise InputError(
            'with affinity="precomputed", X must be a matrix of the weights from each new row '
            f"to the {len(novelty):,} fitted rows"
        )
    W = as_weights(X, "X") @ sp.diags_array(1.0 * probabilities.any(axis=1))
    degrees = W.sum(axis=1)
    W = sp.diags_array(1 / np.where(degrees > 0, degrees, 1)) @ W
    query_novelty = np.where(degrees > 0, W @ novelty, CERTAIN_NOVELTY)
    return W @ probabilities, query_novelty > 0, query_novelty
