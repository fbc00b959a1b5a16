"""One Douglas-Rachford iteration on one block of rows.

    T = row step of S;   J = singular value thresholding of M = 2 T - S;   S += 1.6 (J - T)

A labelled row stores all R entries of S. An unlabelled one stores far fewer: its row step moves it
only within the range of Q, so it is stored as z Q' + u V' with V the part of J's right singular
vectors outside that range. This holds because the step on that part is 1, not 1.6; the iteration
converges for any step below 2 on each part. `frame` = [Q, V] maps the stored row [z, u] to S.
"""

from typing import NamedTuple

import numpy as np

from dasklrr.blocks.arrays import compute_tile_rows, iter_tiles
from dasklrr.blocks.reductions import add_partials
from dasklrr.linalg.svd import compute_gram_product
from dasklrr.representation.lrr.splitting.reduction import DataBlock, Problem
from dasklrr.representation.lrr.splitting.row_step import (
    TAU,
    compute_multipliers,
    find_roots,
    initialize_roots,
)
from dasklrr.types import Array

RELAXATION = 1.6
PRODUCT_ROWS = 8192

#: A block of S: z, u and the roots of the unlabelled rows, then S and the roots of the labelled
#: rows. The roots determine the row step. Checkpoints restore it as a plain tuple.
type State = tuple[Array, ...]


class FramedColumns(NamedTuple):
    """A matrix of R rows: `full` multiplies labelled rows, `framed` stored unlabelled rows."""

    full: Array
    framed: Array


class Threshold(NamedTuple):
    """Singular value thresholding, J = (M @ shrink) V', for V = `V.full`. `V.framed` is Q'V."""

    shrink: FramedColumns
    V: FramedColumns


class RowStep(NamedTuple):
    """The change T - S, the multipliers y, the rows that y is paired with, and the roots."""

    delta: Array
    y: Array
    rows: Array
    roots: Array


def _solve_multipliers(
    c: Array, w: Array, roots: Array, problem: Problem, tol: float | None
) -> tuple[Array, Array]:
    """Return the multipliers and the roots, which are first refined to `tol` unless it is None."""
    if tol is not None:
        roots = find_roots(c, w, problem.lam, roots, problem.affine, tol)
    return compute_multipliers(c, w, roots, problem.affine), roots


def compute_unlabelled_step(
    A: Array, z: Array, roots: Array, problem: Problem, tol: float | None
) -> RowStep:
    """Take the row step, elementwise. If `tol` is None, replay the step that gave `roots`."""
    values = problem.values.astype(z.dtype)
    c = z * values
    y, roots = _solve_multipliers(np.subtract(A, c, out=c), TAU * values**2, roots, problem, tol)
    return RowStep(np.multiply(y, TAU * values, out=c), y, A, roots)


def compute_labelled_step(
    block: DataBlock, S: Array, roots: Array, problem: Problem, tol: float | None
) -> RowStep:
    """Take the row step of each class. `y` and `rows` are in its basis, padded with zeros."""
    padded = np.zeros((2, *block.labelled.shape), S.dtype)
    step = RowStep(-S, padded[0], padded[1], roots.copy())
    for group, rows in block.get_class_slices():
        free, *matrices = problem.steps[group]
        basis, dictionary, w = (matrix.astype(S.dtype) for matrix in matrices)
        A = block.labelled[rows] @ basis
        c = A - S[rows, free] @ dictionary
        y, step.roots[rows] = _solve_multipliers(c, w, roots[rows], problem, tol)
        step.delta[rows, free] = (TAU * y) @ dictionary.T
        columns = slice(step.y.shape[1] - len(w), None)
        step.y[rows, columns], step.rows[rows, columns] = y, A
    return step


def join_columns(z: Array, u: Array) -> Array:
    """Return [z, u], without a copy if `u` is empty."""
    return np.hstack([z, u]) if u.shape[1] else z


def initialize_state(block: DataBlock, problem: Problem, g: Array, tol: float) -> State:
    """Return the state at which the row step gives the diagonal filter `g`."""
    dtype = block.unlabelled.dtype
    values, g = problem.values.astype(dtype), g.astype(dtype)
    w = np.maximum(values**2 * g, 0)

    def initialize_rows(A: Array) -> tuple[Array, Array]:
        z, roots = np.empty_like(A), initialize_roots(A, problem.lam)
        for tile in iter_tiles(len(A), compute_tile_rows(A.shape[1])):
            y, roots[tile] = _solve_multipliers(A[tile], w, roots[tile], problem, tol)
            z[tile] = y * (values * (g - TAU))
        return z, roots

    z, roots = initialize_rows(block.unlabelled)
    S, labelled_roots = initialize_rows(block.labelled)
    if problem.Q is not None:
        S = S @ problem.Q.T.astype(dtype)
        labelled_roots = compute_labelled_step(block, S, labelled_roots, problem, tol).roots
    return z, np.empty((len(z), 0), dtype), roots, S, labelled_roots


def _apply_relaxation(S: Array, T: Array, J: Array) -> float:
    """Overwrite T with S + 1.6 (J - T), and return |J - T|^2. J is overwritten too."""
    J -= T
    residual = float(np.vdot(J, J))
    J *= RELAXATION
    np.add(J, S, out=T)
    return residual


def _write_reflection(S: Array, delta: Array, T: Array, M: Array) -> None:
    """Write T = S + delta and M = 2 T - S. T may alias M."""
    np.add(np.add(S, delta, out=T), delta, out=M)


def _update_unlabelled_rows(
    A: Array, old: State, new: State, problem: Problem, threshold: Threshold | None, tol: float
) -> tuple[Array, float]:
    """Return M in the new frame and |J - T|^2; with a threshold, write the new (z, u, roots).

    A tile stays in cache through all steps. With smaller ones, threads would wait for the GIL.
    """
    (z, u, roots), (new_z, new_u, new_roots) = old, new
    n_dims, residual = z.shape[1], 0.0
    framed = np.empty((len(z), n_dims + new_u.shape[1]), z.dtype)
    M = framed[:, :n_dims]
    for t in iter_tiles(len(z), max(4 * compute_tile_rows(n_dims), 256)):
        delta = compute_unlabelled_step(A[t], z[t], roots[t], problem, None).delta
        if threshold:
            _write_reflection(z[t], delta, new_z[t], delta)
            P = join_columns(delta, u[t]) @ threshold.shrink.framed
            new_u[t] = P[:, : new_u.shape[1]]
            np.matmul(P, threshold.V.framed.T, out=delta)  # J reuses the buffer
            residual += _apply_relaxation(z[t], new_z[t], delta)
            delta, _, _, new_roots[t] = compute_unlabelled_step(
                A[t], new_z[t], roots[t], problem, tol
            )
        _write_reflection(new_z[t], delta, M[t], M[t])
    framed[:, n_dims:] = new_u
    return framed, residual


def update_block(
    block: DataBlock,
    state: State,
    problem: Problem,
    threshold: Threshold | None,
    sketch: FramedColumns | None,
    tol: float,
) -> tuple[State, tuple[Array | None, Array | None, float]]:
    """Finish an iteration with `threshold`, if any, then take the next one's row step.

    Returns the new state and partial sums: M'M (or M'M sketch) of the unlabelled rows in the
    frame, the same of the labelled rows, and |J - T|^2. Costs O(D (D + rank)) per unlabelled
    row, or O(D rank) with a sketch.
    """
    z, _, roots, S, labelled_roots = state
    old = new = state[:3]
    if threshold:
        n_extra = 0 if problem.Q is None else threshold.V.full.shape[1]
        new = np.empty_like(z), np.empty((len(z), n_extra), z.dtype), np.empty_like(roots)
    product, labelled_product, residual = None, None, 0.0
    for tile in iter_tiles(len(z), PRODUCT_ROWS):
        before, after = (tuple(part[tile] for part in parts) for parts in (old, new))
        A = block.unlabelled[tile]
        M, tile_residual = _update_unlabelled_rows(A, before, after, problem, threshold, tol)
        product = add_partials(product, compute_gram_product(M, sketch and sketch.framed))
        residual += tile_residual
    if len(S):
        delta = compute_labelled_step(block, S, labelled_roots, problem, None).delta
        if threshold:
            T, (shrink, V) = S + delta, threshold
            residual += _apply_relaxation(S, T, (T + delta) @ shrink.full @ V.full.T)
            S = T
            delta, _, _, labelled_roots = compute_labelled_step(
                block, S, labelled_roots, problem, tol
            )
        labelled_product = compute_gram_product(S + 2 * delta, sketch and sketch.full)
    return (*new, S, labelled_roots), (product, labelled_product, residual)
