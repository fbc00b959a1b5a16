"""Fitting a representation: the feature map, then the solver of the configured model."""

import warnings
from dataclasses import replace

import numpy as np

from dasklrr.blocks import RowBlocks
from dasklrr.config import RepresentationConfig
from dasklrr.errors import DasklrrWarning
from dasklrr.labels import Labels
from dasklrr.preprocessing.features import fit_features
from dasklrr.representation.lrr.splitting.filtered import LOOSE_TOL, solve_filtered
from dasklrr.representation.lrr.splitting.solver import solve_lrr
from dasklrr.representation.registry import MODELS, resolve_terms, validate_model_size
from dasklrr.representation.result import Representation, RepresentationFit
from dasklrr.representation.terms import Terms
from dasklrr.types import Array


def fit_representation(
    X: RowBlocks[Array], config: RepresentationConfig, labels: Labels | None = None
) -> Representation:
    """Fit the configured self-representation model, X = C X + E, to raw rows.

    If the features approximate the rows (`landmarks`, `directions`), the objective and the duality
    gap are those of the features, while each row's error includes its approximation error.

    Parameters
    ----------
    X : RowBlocks of shape (n_rows, n_features)
        Raw rows.
    config : RepresentationConfig
        The model and its settings.
    labels : Labels, optional
        Used only if `config.label_constraint` is set.

    Returns
    -------
    Representation
        The feature map and the solution.

    Raises
    ------
    InputError
        If the model does not support a setting, or the scaled rows are all zero or identical.
    LimitError
        If the model exceeds its row limit or the available memory.

    References
    ----------
    Zhuang et al. (2017), Label information guided graph construction for semi-supervised learning.
    Peng et al. (2018), Manifold adaptive kernelized low-rank representation for semisupervised
    image classification.
    """
    return fit_storable_representation(X, config, labels).attach_rows(X)


def fit_storable_representation(
    X: RowBlocks[Array], config: RepresentationConfig, labels: Labels | None
) -> Representation:
    """Like `fit_representation`, without the parts that `attach_rows` recomputes from `X`."""
    terms = resolve_terms(config)
    validate_model_size(config, len(X), X.n_columns)
    feature_map = fit_features(X, config)
    mapped = X.map_broadcast(feature_map.transform_with_residual)
    is_approximate = feature_map.nystrom is not None or feature_map.axes is not None
    if is_approximate:  # too expensive to recompute in each pass
        mapped = mapped.persist()
    constraint = labels if config.label_constraint else None
    fit = _run_solver(mapped.get_field(0), constraint, config, terms)
    if is_approximate and fit.errors is not None:
        errors = fit.errors.map(_add_residuals_in_quadrature, mapped.get_field(1))
        fit = replace(fit, errors=errors.persist())
    if fit.convergence:
        fit.convergence.warn_if_unconverged(config.representation)
    # The identity has rank n and nuclear norm n.
    is_identity = fit.rank == len(X) and abs((fit.objective or 0) / len(X) - 1) < 0.01
    if config.lam and is_identity:
        message = f"at lam={config.lam:g} nearly every row represents itself; lower it for a graph"
        warnings.warn(message, DasklrrWarning, stacklevel=2)
    return Representation(feature_map, fit)


def _run_solver(
    features: RowBlocks[Array], labels: Labels | None, config: RepresentationConfig, terms: Terms
) -> RepresentationFit:
    """Run the model's solver. Most are imported lazily, since scipy.optimize is slow to load."""
    family = MODELS[config.model].family
    if family == "none":
        constraint = Labels(labels.rows, labels.codes, labels.n_classes) if labels else None
        return RepresentationFit(embedding=features, constraint=constraint)
    if family == "codes":
        from dasklrr.representation.baselines.sparse_coding.solver import solve_codes as solve
    elif family == "ridge":
        from dasklrr.representation.baselines.ridge.solver import solve_ridge as solve
    elif config.solver == "ladmap":
        from dasklrr.representation.lrr.composite.ladmap import solve_ladmap as solve
    elif config.solver == "alm":
        from dasklrr.representation.lrr.composite.alm import solve_alm as solve
    elif terms.penalty or terms.error != "rows":
        from dasklrr.representation.lrr.composite.admm import solve_composite as solve
    else:
        try_filter = config.tol >= LOOSE_TOL and not (labels or config.affine)
        fit = solve_filtered(features, config) if try_filter else None
        return fit or solve_lrr(features, labels, config)
    return solve(features, labels, config, terms)


def _add_residuals_in_quadrature(errors: Array, squared_residuals: Array) -> Array:
    return np.sqrt(errors**2 + squared_residuals)
