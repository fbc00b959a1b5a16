"""Input preparation, shared by all interfaces: projection, batch correction, a user's graph."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import scipy.sparse as sp

from dasklrr.blocks import RowBlocks
from dasklrr.blocks.sparse import is_wide, to_dense_blocks
from dasklrr.config import ModelConfig
from dasklrr.errors import DasklrrWarning, InputError
from dasklrr.model_selection.candidates import choose_n_components
from dasklrr.preprocessing.batch_correction import Batches, correct_batch_effects
from dasklrr.preprocessing.default_scaling import infer_default_scaling
from dasklrr.preprocessing.projection import PROJECTED_SCALING, SparseProjection
from dasklrr.preprocessing.sampling import sample_raw_rows
from dasklrr.types import Array
from dasklrr.workflow.graph import JobInputs
from dasklrr.workflow.stages import NO_CACHE, StageCache

SPARSITY_SAMPLE_SIZE = 256
MIN_ZERO_FRACTION = 0.8
_USER_GRAPH_SETTINGS = {"representation": "neighbors", "affinity": "precomputed"}


def prepare_inputs(
    X: RowBlocks[Array],
    sparse: bool,
    user_params: Mapping[str, Any],
    cache: StageCache = NO_CACHE,
    *,
    batches: Batches | None = None,
    graph: sp.csr_array | None = None,
) -> JobInputs:
    """Turn raw blocks into the inputs of a job.

    Parameters
    ----------
    X : RowBlocks of shape (n_samples, n_features)
    sparse : bool
        Whether the blocks are CSR matrices. Wide sparse rows are projected, others made dense.
    user_params : mapping
        The settings that the user fixed.
    cache : StageCache
    batches : Batches, optional
        Batch effects between these are removed.
    graph : csr_array of shape (n_samples, n_samples), optional
        The user's graph. The rows then serve only suggestions, novelty and prediction.

    Returns
    -------
    JobInputs
    """
    inputs, seed = _project_or_densify(X, sparse, user_params, cache), user_params.get("seed", 0)
    if batches:
        scaled = inputs.user_params.get("scaling") not in ("none", PROJECTED_SCALING)
        corrected = cache.compute_unstored(
            "prepare", correct_batch_effects, inputs.X, batches, scaled, seed
        )
        return replace(inputs, X=corrected)
    if graph is None:
        return inputs
    defaults = {
        "scaling": infer_default_scaling(sample_raw_rows(inputs.X, seed)),
        "directions": choose_n_components(len(X), inputs.X.n_columns, 1),
    }
    settings = {**defaults, **inputs.user_params, **_USER_GRAPH_SETTINGS}
    return replace(inputs, user_params=settings, graph=graph)


def validate_user_graph_settings(user_params: Mapping[str, Any], has_batches: bool) -> None:
    """Raise `InputError` if `has_batches`, or `user_params`, apply only to a learned graph."""
    if has_batches:
        raise InputError(
            "batch is for learning a graph, and one is given; drop one of the two, or build the "
            "graph from integrated batches"
        )
    defaults = ModelConfig()
    allowed = defaults.get_stage_settings("propagate").keys() - {"joint", "pull"}
    allowed |= {"seed", "scaling", "directions"}
    for name, value in user_params.items():
        neutral_values = getattr(defaults, name), _USER_GRAPH_SETTINGS.get(name)
        if name not in allowed and value not in neutral_values:
            raise InputError(f"{name}={value} is for learning a graph, and one is given; drop it")


def is_projected(shape: tuple[int, ...], sparse: bool, user_params: Mapping[str, Any]) -> bool:
    """Return whether data of this `shape` is projected: if wide and `sparse`, or on request."""
    return (
        user_params.get("scaling", PROJECTED_SCALING if sparse and is_wide(*shape) else None)
        == PROJECTED_SCALING
    )


def _is_mostly_zeros(X: RowBlocks[Array]) -> bool:
    """Return whether `X` counts as sparse, so that results do not depend on its storage format."""
    return bool((X.sample(SPARSITY_SAMPLE_SIZE, 0) == 0).mean() >= MIN_ZERO_FRACTION)


def _project_or_densify(
    X: RowBlocks[Array], sparse: bool, user_params: Mapping[str, Any], cache: StageCache
) -> JobInputs:
    """Project `X` if it is wide and mostly zeros; otherwise make its blocks dense."""
    shape = len(X), X.n_columns
    may_project = "scaling" not in user_params and is_wide(*shape)  # avoids a pass otherwise
    if not is_projected(shape, sparse or (may_project and _is_mostly_zeros(X)), user_params):
        if sparse and is_wide(*shape):
            message = (
                f"scaling={user_params['scaling']} makes the sparse rows dense, "
                f"{math.prod(shape):,} values in each pass; scaling={PROJECTED_SCALING} takes "
                "far less time and memory"
            )
            warnings.warn(message, DasklrrWarning, stacklevel=2)
        return JobInputs(
            cache.compute_unstored("prepare", to_dense_blocks, X) if sparse else X, user_params
        )
    seed = ModelConfig().with_overrides(user_params).seed
    projection = cache.get_or_compute("project", SparseProjection.fit, X, seed)
    projected = cache.compute_unstored("prepare", _apply_projection, X, projection)
    return JobInputs(
        projected, {**user_params, "scaling": PROJECTED_SCALING}, projection=projection
    )


def _apply_projection(X: RowBlocks[Array], projection: SparseProjection) -> RowBlocks[Array]:
    return X.map_broadcast(projection).persist()
