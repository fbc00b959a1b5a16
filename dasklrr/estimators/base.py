"""The base class of the estimators: parameter validation, and conversion of X to row blocks."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import fields
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import validate_data

from dasklrr.blocks import RowBlocks, as_row_blocks
from dasklrr.blocks.sparse import (
    as_sparse_row_blocks,
    cast_bool_to_uint8,
    is_sparse,
    to_dense_blocks,
)
from dasklrr.config import ModelConfig
from dasklrr.errors import InputError
from dasklrr.estimators import frames
from dasklrr.estimators.anndata_input import get_anndata_matrix, is_anndata
from dasklrr.estimators.parameters import CommonParameters
from dasklrr.io.readers.base import match_names
from dasklrr.linalg.finite import find_non_finite, raise_if_non_finite
from dasklrr.preprocessing.projection import SparseProjection
from dasklrr.progress_display import open_verbose_display
from dasklrr.types import Array
from dasklrr.workflow.graph import JobInputs
from dasklrr.workflow.preparation import prepare_inputs
from dasklrr.workflow.stages import StageCache

#: The results of a fit on at most this many values are copied from the cluster to this process.
MAX_COPIED_VALUES = 2**22


class Estimator(CommonParameters, BaseEstimator):
    """Validates the parameters and `X`, and aligns the features of new rows to the fitted ones."""

    _projection: SparseProjection | None = None
    #: The fitted gene names or column keys; empty after a fit on an array.
    _feature_keys: list[Any]
    #: The columns of the fitted frame that were not features.
    _excluded_columns: tuple[str, ...] = ()

    def __dir__(self) -> list[str]:
        """Omit `graph_`: notebooks evaluate what is listed, and it gathers from the cluster."""
        # BaseEstimator.__dir__ applies the same hasattr filter, which would evaluate graph_.
        return [name for name in object.__dir__(self) if name != "graph_" and hasattr(self, name)]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    @contextmanager
    def _open_stage_cache(self) -> Iterator[StageCache]:
        """Yield the cache that runs the stages of a fit, and displays them if `verbose`."""
        with open_verbose_display() if self.verbose else nullcontext() as listener:
            yield StageCache(listener)

    def _get_user_params(self) -> dict[str, Any]:
        """Return the validated `ModelConfig` settings that are neither None nor "auto"."""
        values = {f.name: getattr(self, f.name, None) for f in fields(ModelConfig)}
        params: dict[str, Any] = {k: v for k, v in values.items() if v is not None}
        if self.normalize not in (None, True, False):
            raise InputError(f"normalize must be True or False, not {self.normalize!r}")
        if self.normalize is not None:
            params.setdefault("scaling", "unit" if self.normalize else "none")
        params["seed"] = self.random_state
        if not isinstance(self.random_state, Integral):
            params["seed"] = check_random_state(self.random_state).randint(2**31)
        if isinstance(nested := params.get("representation"), Estimator):
            del params["representation"]
            params = nested._get_user_params() | params
        params = {k: v for k, v in params.items() if not (isinstance(v, str) and v == "auto")}
        ModelConfig().with_overrides(params)
        return params

    def _prepare_features(self, X: Any, cache: StageCache) -> JobInputs:
        """Return the inputs of a fit on `X`, which is projected if it is wide and sparse."""
        user_params = self._get_user_params()
        inputs = prepare_inputs(*self._read_blocks(X, reset=True), user_params, cache)
        self._projection = inputs.projection
        return inputs

    def _prepare_queries(self, X: Any) -> RowBlocks[Array]:
        """Return the new rows `X` as dense blocks, projected if the fitted rows were."""
        blocks, sparse = self._read_blocks(X, reset=False)
        if self._projection:
            return blocks.map_broadcast(self._projection)
        return to_dense_blocks(blocks) if sparse else blocks

    def _read_blocks(self, X: Any, reset: bool) -> tuple[RowBlocks[Any], bool]:
        """Validate `X` in one pass; return its blocks and whether they are sparse.

        With `reset`, the features of `X` become the fitted ones. A lazy `X` stays lazy.
        """
        X = header = self._select_columns(self._unwrap_anndata(X, reset), reset)
        if hasattr(X, "to_dask_array"):
            header, X = X._meta, X.to_dask_array(lengths=True)  # an empty frame keeps the names
            X = X.astype(np.float64) if X.dtype == object else X  # mixed or nullable columns
        if hasattr(X, "compute_chunk_sizes") and np.isnan(X.shape).any():
            X = X.copy().compute_chunk_sizes()
        if hasattr(X, "chunks") and (hasattr(X, "dask") or hasattr(X, "store")):
            if X.ndim != 2 or 0 in X.shape or np.dtype(X.dtype).kind not in "biuf":
                raise InputError(
                    f"X must be a 2-D array of real numbers with a row for each sample, "
                    f"not {X.dtype} of shape {X.shape}"
                )
            validate_data(self, header, reset=reset, skip_check_array=True)
        else:
            X = validate_data(self, X, reset=reset, accept_sparse="csr", ensure_all_finite=False)
        sparse = is_sparse(X)
        blocks = as_sparse_row_blocks(X) if sparse else as_row_blocks(X).map(cast_bool_to_uint8)
        names = tuple(getattr(self, "feature_names_in_", ()))
        raise_if_non_finite(blocks.reduce(find_non_finite, blocks.get_row_ranges()), "X", names)
        return blocks, sparse

    def _unwrap_anndata(self, X: Any, reset: bool) -> Any:
        """Return the matrix of an AnnData `X`, with its genes in the fitted order; else `X`."""
        genes = list(X.var_names) if is_anndata(X) else []
        if reset:
            self._feature_keys = genes
        if not is_anndata(X):
            return X
        fitted_names = self._feature_keys if frames.has_only_strings(self._feature_keys) else []
        order = match_names(genes, fitted_names or genes, "X", "keep only the fitted genes")
        return get_anndata_matrix(X) if order is None else get_anndata_matrix(X)[:, order]

    def _select_columns(self, X: Any, reset: bool) -> Any:
        """Return the features of a frame `X`, in the fitted order unless `reset`; else `X`."""
        if reset:
            self._excluded_columns = ()
        if not frames.is_frame(X := frames.wrap_vectors(X)):
            return X
        if reset:
            X, self._excluded_columns = frames.select_features(X)
            self._feature_keys = frames.get_column_keys(X) if frames.is_frame(X) else []
            return X
        keys = self._feature_keys
        X, _ = frames.select_features(X, self._excluded_columns, list(map(str, keys)))
        return frames.align_columns(X, keys) if keys and frames.is_frame(X) else X

    def _copy_if_small[T](self, result: T, n_rows: int) -> T:
        """Copy the row blocks in a small `result` to this process, to outlive the cluster."""
        is_small = n_rows * self.n_features_in_ <= MAX_COPIED_VALUES
        return copy.deepcopy(result) if is_small else result
