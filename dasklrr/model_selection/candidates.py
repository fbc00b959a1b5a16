"""The candidate models of the automatic selection."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from dasklrr.blocks import RowBlocks
from dasklrr.config import ModelConfig
from dasklrr.model_selection.result import SelectionResult
from dasklrr.preprocessing.default_scaling import (
    MIN_WIDE_FEATURES,
    infer_default_scaling,
)
from dasklrr.preprocessing.pca import MAX_COMPONENTS
from dasklrr.representation.lrr.splitting.filtered import LOOSE_TOL
from dasklrr.representation.lrr.splitting.initialization import DEFAULT_RANK
from dasklrr.types import Array

type Settings = Mapping[str, Any]

# Up to this many features, a row's norm is informative, and L2 normalisation would discard it.
MAX_NARROW_FEATURES = 8
N_LANDMARKS = 384
# Above this many values, ranks and components follow the number of classes, the solver and the
# search use looser tolerances, and selection favours the previous round's graph.
LARGE_VALUES = 2**24
LARGE_RECALL = 0.9
# Settings that apply only to models with coefficients, and only to kernel models.
COEFFICIENT_SETTINGS = {"rank", "affine", "label_constraint"}
KERNEL_SETTINGS = {"kernel", "bandwidth", "degree", "landmarks", "kernel_error", "gamma"}


def needs_model_selection(user_params: Settings) -> bool:
    """Return whether `user_params` leave the model open, among those that a sample can compare."""
    config = ModelConfig().with_overrides(user_params)
    is_plain = (config.lam, config.error, config.solver) == (None, "auto", "auto")
    return (
        config.model == "auto" and is_plain and config.affinity in ("auto", "cosine", "euclidean")
    )


def resolve_explicit_config(X: RowBlocks[Array], user_params: Settings) -> ModelConfig:
    """Complete `user_params` for the rows `X` without model selection; "auto" means LRR."""
    config = ModelConfig().with_overrides(user_params)
    if config.model == "auto":
        return config.with_overrides({"representation": "lrr"})
    if "scaling" in user_params or config.model not in ("neighbors", "heat", "klrr", "mklrr"):
        return config
    if X.n_columns >= MIN_WIDE_FEATURES:
        return config
    return replace(
        config, scaling="standard" if _has_mixed_units(X.sample(1000, config.seed)) else "none"
    )


def select_explicit_model(X: RowBlocks[Array], user_params: Settings) -> SelectionResult:
    """Return the selection of the model that `user_params` name, for the rows `X`."""
    config = resolve_explicit_config(X, user_params)
    return SelectionResult.from_config(config, "The settings name the model.")


def _has_mixed_units(sample: Array) -> bool:
    """Return whether the standard deviations of the columns of `sample` differ widely."""
    deviations = sample.std(axis=0, dtype=np.float64)
    deviations = deviations[deviations > 0]
    return bool(len(deviations) and deviations.max() > 4 * np.median(deviations))


def _list_models(sample: Array) -> list[tuple[str, str, int | None]]:
    """Return (representation, scaling, rank) for data like `sample`, the default first."""
    n_features = sample.shape[1]
    models: list[tuple[str, str, int | None]] = [("neighbors", infer_default_scaling(sample), None)]
    if n_features >= MIN_WIDE_FEATURES:
        models += [("lrr", "robust-root", rank) for rank in (32, 64, 128, 256)]
        models += [("lrr", "robust-unit", rank) for rank in (16, 32, 64, 256)]
        return [*models, ("klrr", "none", 48)]
    models += [("neighbors", scaling, None) for scaling in ("none", "standard")]
    models += [("klrr", scaling, 48) for scaling in ("robust", "standard")]
    if n_features > MAX_NARROW_FEATURES:
        models += [("neighbors", "robust-root", None)]
        models += [("lrr", "robust-unit", min(rank, n_features)) for rank in (16, 48)]
    return models


def is_large(n_rows: int, n_features: int) -> bool:
    """Return whether data of this shape gets the faster defaults; see `LARGE_VALUES`."""
    return n_rows * min(n_features, 1024) > LARGE_VALUES


def choose_n_components(n_rows: int, n_features: int, n_classes: int) -> int:
    """Return the number of principal components to keep for this shape and `n_classes`."""
    if not is_large(n_rows, n_features):
        return MAX_COMPONENTS
    return int(np.clip(4 * n_classes, 64, MAX_COMPONENTS))


def make_candidates(
    sample: Array, n_rows: int, n_classes: int, user_params: Settings
) -> list[ModelConfig]:
    """Return the distinct candidate configurations that respect `user_params`, the default first.

    `sample` holds some of the `n_rows` raw rows, which have `n_classes` classes or clusters.
    """
    requested = {name for name, value in user_params.items() if value}
    max_components, configs = choose_n_components(n_rows, sample.shape[1], n_classes), []
    for model, scaling, rank in _list_models(sample):
        if requested & KERNEL_SETTINGS:
            model, rank = "mklrr" if "gamma" in requested else "klrr", rank or DEFAULT_RANK
        elif model == "neighbors" and requested & COEFFICIENT_SETTINGS:
            model, rank = "lrr", DEFAULT_RANK
        settings: dict[str, Any] = {
            "scaling": scaling,
            "rank": min(rank, max_components) if rank else None,
        }
        if model == "neighbors":
            settings["directions"] = max_components
            settings["affinity"] = "cosine" if scaling.endswith(("unit", "root")) else "auto"
        else:
            rank = user_params.get("rank") or settings["rank"]
            settings["directions"] = rank + max(rank // 4, 16)
        if is_large(n_rows, sample.shape[1]):
            settings["recall"] = LARGE_RECALL
            settings |= {} if model == "neighbors" else {"tol": LOOSE_TOL}
        if model in ("klrr", "mklrr"):
            settings["landmarks"] = N_LANDMARKS
        configs.append(
            ModelConfig().with_overrides({**settings, **user_params, "representation": model})
        )
    return list(dict.fromkeys(configs))
