"""The solver's starting point as a one-pass solution, for loose tolerances.

`initialization` defines the diagonal filter g. A row's coefficients under it follow from that row's
features, so only the embedding is stored.
"""

import numpy as np

from dasklrr.blocks import MaxAccumulator, RowBlocks, broadcast_value, iter_tiles
from dasklrr.blocks.reductions import add_partials
from dasklrr.config import RepresentationConfig
from dasklrr.linalg.convergence import Convergence
from dasklrr.linalg.distances import compute_squared_norms
from dasklrr.linalg.svd import compute_gram_product, compute_svd_from_gram
from dasklrr.preprocessing.features import LinearMap
from dasklrr.representation.coefficients import SpectralFilter
from dasklrr.representation.lrr.splitting.initialization import MIN_GAIN, fit_initial_filter
from dasklrr.representation.lrr.splitting.reduction import Rotation
from dasklrr.representation.lrr.splitting.row_step import (
    compute_multipliers,
    find_roots,
    initialize_roots,
)
from dasklrr.representation.result import RepresentationFit
from dasklrr.types import Array

# The filter's certified gap is typically 1% to 2%, so it is tried at this tolerance and above.
LOOSE_TOL = 0.03
FLOAT16_ROUNDOFF = 2**-11


def solve_filtered(
    features: RowBlocks[Array], config: RepresentationConfig
) -> RepresentationFit | None:
    """Solve unconstrained LRR by the filter; return None if its gap exceeds `config.tol`."""
    rotation = Rotation.fit(features, False, np.float32)
    s, (g, lam) = rotation.values, fit_initial_filter(features, rotation, config, np.float32)
    g = np.where(g > MIN_GAIN, g, 0).astype(np.float64)
    kept = np.argsort(-g, kind="stable")[: np.count_nonzero(g)]
    embedding, errors, (YY, YA, error_sum, max_norm) = features.map_reduce(
        _filter_block, broadcast_value(rotation), g, kept, lam, n_outputs=2
    )
    nuclear_norm = compute_svd_from_gram(YY * np.outer(s * g, s * g)).values.sum()
    objective = float(nuclear_norm + lam * error_sum)
    # Rounding the embedding perturbs each fitted row, of mean norm at most 1, by this fraction.
    upper_bound = objective + FLOAT16_ROUNDOFF * (objective + lam * len(features))
    gap = max(1 - _compute_lower_bound(YY, YA, s) / max(max_norm / lam, 1) / upper_bound, 0.0)
    if not (len(kept) and gap <= config.tol):
        return None
    roots = np.sqrt(g[kept])
    embed = rotation.basis @ (YA[kept].T * (s[kept] * roots) / s[:, None] ** 2)
    return RepresentationFit(
        embedding=embedding,
        embed=LinearMap(embed, np.zeros(len(kept))),
        coefficients=SpectralFilter(roots, rotation.basis[:, kept] / s[kept]),
        errors=errors.map(np.multiply, rotation.scale),
        lam=lam / rotation.scale,
        rank=len(kept),
        objective=objective,
        convergence=Convergence(True, 0, gap),
        method="diagonal filter",
    )


def _filter_block(
    features: Array, rotation: Rotation, g: Array, kept: Array, lam: float
) -> tuple[Array, Array, tuple[Array, Array, float, MaxAccumulator]]:
    """Return the embedding, the error norms, and (Y'Y, Y'A, sum of errors, largest |y|)."""
    w = (rotation.values**2 * g).astype(np.float32)
    embedding, errors = np.empty((len(features), len(kept)), np.float16), np.empty(len(features))
    sums = np.zeros((len(g), len(g))), np.zeros((len(g), len(g))), 0.0, MaxAccumulator(0)
    for tile in iter_tiles(len(features), 1024):
        A = rotation(features[tile], np.float32)
        roots = find_roots(A, w, lam, initialize_roots(A, lam), False, 1e-3)
        Y = compute_multipliers(A, w, roots, False)
        norms = np.sqrt(compute_squared_norms(Y))
        embedding[tile], errors[tile] = Y.take(kept, axis=1) * np.sqrt(w[kept]), roots * norms
        partial = compute_gram_product(Y), Y.T @ A, errors[tile].sum(), MaxAccumulator(norms.max())
        sums = add_partials(sums, partial)
    return embedding, errors, sums


def _compute_lower_bound(YY: Array, YA: Array, s: Array) -> float:
    """Return <Y K, A>, for a K that increases no row norm of Y and makes |Y K diag(s)|_2 <= 1.

    K solves K Y'Y K = H, where H is Y'Y with the offending eigenvalues clipped. Rounding may
    violate both properties slightly, so the bound is divided by the measured violation.
    """
    values, V = compute_svd_from_gram(YY * np.outer(s, s))
    sqrt_H = V * np.minimum(values, 1) / s[:, None]
    Y_values, R = compute_svd_from_gram(YY)
    half = (R * Y_values).T @ sqrt_H
    inner_values, M = compute_svd_from_gram(half @ half.T)
    outer = (R / Y_values) @ M
    K = (outer * inner_values) @ outer.T
    excess = np.linalg.eigvalsh([K, (K * s).T @ YY @ (K * s)])[:, -1] ** [1, 0.5]
    return float(np.vdot(K, YA) / max(*excess, 1))
