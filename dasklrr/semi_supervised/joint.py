"""Joint refinement of the graph and the labels.

Each iteration regresses the predicted classes on the features, appends the regressed class scores
to the embedding, rebuilds the k-NN graph and propagates again. Rows of one regressed class move
closer, so all features inform the graph. The regression is leave-one-out, so that an error cannot
reinforce itself.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from dasklrr.blocks import IterationContext, RowBlocks
from dasklrr.config import ModelConfig
from dasklrr.linalg.distances import compute_squared_norms
from dasklrr.preprocessing.features import LinearMap
from dasklrr.preprocessing.pca import PCATransform
from dasklrr.semi_supervised.scores import predict_class_indices
from dasklrr.types import Array

N_COMPONENTS = 128
RIDGE_PENALTY = 5e-4
INITIAL_SCORE_WEIGHT = 0.6
# Iteration stops once less than this fraction of the rows changes class.
MIN_CHANGED_FRACTION = 0.005


def fit_whitening(sample: Array, n_rows: int, config: ModelConfig) -> PCATransform:
    """Return the map from raw rows to Z, for which Z Z' is the hat matrix of ridge regression.

    It is estimated from a `sample` of the `n_rows` rows.
    """
    pca = replace(PCATransform.fit(sample, config, N_COMPONENTS), unit=False)
    squares = compute_squared_norms(pca(sample).T.astype(np.float64))
    scale = ((squares + RIDGE_PENALTY * squares.sum()) * n_rows / len(sample) + 1e-30) ** -0.5
    return replace(pca, axes=LinearMap(pca.axes.matrix * scale, pca.axes.offset * scale))


@dataclass(frozen=True)
class EmbeddingAugmenter:
    """The result of joint refinement: appends ``pca(raw rows) @ weights`` to embedded points."""

    pca: PCATransform
    weights: Array

    def __call__(self, points: Array, block: Array) -> Array:
        return np.c_[points, self.pca(block) @ self.weights].astype(np.float32)


def _sum_by_class(Z: Array, classes: Array, n_classes: int) -> tuple[Array, Array]:
    one_hot = (classes[:, None] == np.arange(n_classes)).astype(Z.dtype)
    return (Z.T @ one_hot).astype(np.float64), one_hot.sum(axis=0, dtype=np.float64)


def _predict_leave_one_out(
    Z: Array, classes: Array, weights: Array, targets: Array
) -> tuple[Array, float]:
    """Return the predictions and their sum of squares; class -1 has the last of `targets`."""
    leverage = np.minimum(compute_squared_norms(Z), 0.9)[:, None]
    Q = ((Z @ weights - leverage * targets[classes]) / (1 - leverage)).astype(np.float32)
    return Q, float(compute_squared_norms(Q).sum())


def _compute_moments(points: Array) -> tuple[Array, float]:
    points = points.astype(np.float64)
    return points.sum(axis=0), float(compute_squared_norms(points).sum())


def _append_scores(points: Array, Q: Array, factor: float) -> Array:
    return np.c_[points, Q * np.float32(factor)].astype(np.float32, copy=False)


def augment_embedding(
    points: RowBlocks[Array],
    Z: RowBlocks[Array],
    classes: RowBlocks[Array],
    n_classes: int,
    pull: float,
) -> tuple[RowBlocks[Array], Array]:
    """Append the regressed classes, at `pull` times the points' scale; also return the weights.

    The class scores are rotated into at most as many coordinates as Z has. Three passes.
    """
    sums, counts = Z.reduce(_sum_by_class, classes, n_classes)
    priors = counts / max(counts.sum(), 1)
    U, s, Vt = np.linalg.svd(sums - np.outer(sums.sum(axis=1), priors), full_matrices=False)
    targets = np.r_[Vt.T - priors @ Vt.T, np.zeros((1, len(s)))].astype(np.float32)
    weights = (U * s).astype(np.float32)
    Q, energy = Z.map_reduce(_predict_leave_one_out, classes, weights, targets)
    total, squares = points.reduce(_compute_moments)
    factor = pull * np.sqrt(max(squares - total @ total / len(points), 0) / (energy or 1))
    return points.map(_append_scores, Q, float(factor)), weights * np.float32(factor)


def _update_classes(scores: Array, classes: Array) -> tuple[Array, int]:
    new = predict_class_indices(scores)
    new = np.where(new < 0, classes, new)
    return new, int((new != classes).sum())


def run_joint_refinement(
    points: RowBlocks[Array],
    Z: RowBlocks[Array],
    scores: RowBlocks[Array],
    config: ModelConfig,
    propagate: Callable[[RowBlocks[Array]], RowBlocks[Array]],
) -> tuple[RowBlocks[Array], RowBlocks[Array], Array]:
    """Run up to `config.joint` iterations from `scores`; `propagate` maps points to new scores.

    Returns the last scores, the augmented points that gave them, and the regression weights.
    """
    context, n_classes = IterationContext("joint"), scores.n_columns
    state = context.load_checkpoint() or {
        "classes": scores.map(predict_class_indices).persist(),
        "round": 0,
    }
    while True:
        classes, n_iter = state["classes"].rechunk(Z.bounds), state["round"] + 1
        augmented, weights = augment_embedding(points, Z, classes, n_classes, config.pull)
        scores = propagate(augmented)
        classes, n_changed = scores.map_reduce(_update_classes, classes)
        context.progress(n_iter / config.joint, f"round {n_iter}: {n_changed:,} rows changed class")
        if n_iter >= config.joint or n_changed < MIN_CHANGED_FRACTION * len(points):
            return scores, augmented, weights
        state = context.save_checkpoint({"classes": classes, "round": n_iter})


def blend_scores(joint: Array, initial: Array, ratio: float) -> Array:
    """Add to `joint` a fraction of the `initial` graph's scores, rescaled by `ratio`."""
    return joint + np.float32(INITIAL_SCORE_WEIGHT * ratio) * initial
