"""`LowRankRepresentation`: the self-expressive models as a transformer."""

from dataclasses import KW_ONLY
from typing import Any, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from dasklrr.config import RepresentationSettings
from dasklrr.errors import InputError
from dasklrr.estimators.anndata_input import resolve_obs_column
from dasklrr.estimators.base import Estimator
from dasklrr.estimators.parameters import CommonParameters, add_settings_to_docstring, generate_init
from dasklrr.estimators.targets import Targets
from dasklrr.model_selection.candidates import resolve_explicit_config
from dasklrr.representation.coefficients import LowRankFactors, SparseCoefficients
from dasklrr.representation.fitting import fit_representation
from dasklrr.representation.operator import CoefficientOperator, as_array_like
from dasklrr.types import Array

#: `split` compares this many sampled rows to verify that it received the fitted `X`.
N_CHECK_ROWS = 8


@generate_init
class _RepresentationParameters(CommonParameters, RepresentationSettings[None]):
    lam: float | None = None
    _: KW_ONLY
    affine: bool | None = False
    tol: float | None = 1e-3
    normalize: bool | None = True


@add_settings_to_docstring
class LowRankRepresentation(
    _RepresentationParameters, ClassNamePrefixFeaturesOutMixin, TransformerMixin, Estimator
):
    """Low-rank representation (LRR): the self-expressive model ``X = C X + E``.

    By default this minimises ``|C|_* + lam sum_i |E_i|`` to a certified duality gap, in time and
    memory linear in the number of rows. `representation` selects another model.

    Rows are L2-normalised by default, and C, `objective_` and `errors_` refer to the scaled rows.
    `split` returns results in the units of `X`.

    Parameters
    ----------
    lam : float, optional
        Weight of the error term.
    rank : int, optional
        Approximate rank of C, from which `lam` is derived; 64 if neither is set.
    representation : str, optional
        Self-expressive model, such as "klrr", "mklrr", "lsr" or "l1"; "lrr" by default.
    affine : bool, default=False
        Constrain each row of C to sum to 1. With labels in `fit`, this is SSLRR.
    label_constraint : bool, optional
        Force coefficients between rows with different labels to zero; True by default.
    tol : float, default=1e-3
        Relative duality gap at which the solver stops.
    normalize : bool, default=True
        True is short for ``scaling="unit"`` (L2-normalise the rows), False for ``scaling="none"``.
    random_state : int, RandomState or None, default=0
        Random seed.
    verbose : bool, default=False
        Print the start and duration of each stage of `fit` to stderr, and show a progress bar in a
        terminal or notebook. The logger "dasklrr" receives the same lines at level INFO regardless.

    Attributes
    ----------
    coefficients_ : scipy.sparse.linalg.LinearOperator of shape (n_samples, n_samples)
        C. Its ``toarray()`` method returns the dense matrix.
    embedding_ : ndarray of shape (n_samples, rank)
        ``P sqrt(s)``, where ``C = P diag(s) Q.T``.
    errors_ : ndarray of shape (n_samples,) or None
        Norm of each row of E.
    objective_ : float
        Objective value at the solution.
    gap_ : float
        Relative duality gap at the solution.
    n_iter_ : int
        Number of solver iterations.
    rank_ : int
        Rank of C.
    lam_ : float
        Weight of the error term that was used.
    n_features_in_ : int
        Number of fitted features.
    feature_names_in_ : ndarray of shape (n_features,)
        Names of the fitted features, if `X` was a frame with string column names.

    References
    ----------
    Zhuang et al. (2017). Label information guided graph construction for semi-supervised
    learning. IEEE Transactions on Image Processing.

    Peng et al. (2018). Manifold adaptive kernelized low-rank representation for semisupervised
    image classification. Complexity.
    """

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags

    def _get_user_params(self) -> dict[str, Any]:
        return {"representation": "lrr", "label_constraint": True} | super()._get_user_params()

    def fit(self, X: Any, y: Any = None) -> Self:
        """Solve for the coefficients C and the error E.

        Parameters
        ----------
        X : array-like, sparse matrix, data frame or AnnData of shape (n_samples, n_features)
            Feature vectors; Dask and zarr arrays are read in blocks.
        y : array-like of shape (n_samples,) or str, optional
            Partial labels, as for `GraphClassifier.fit`. Coefficients between rows with different
            labels are constrained to zero.

        Returns
        -------
        self : LowRankRepresentation

        Raises
        ------
        InputError
            If the data, the labels or a parameter is invalid.
        LimitError
            If the job exceeds a size or memory limit.
        """
        with self._open_stage_cache() as cache:
            inputs, labels = self._prepare_features(X, cache), None
            blocks = inputs.X
            if y is not None:
                labels = Targets.read(resolve_obs_column(X, y, "y"), len(blocks))[1] or None
            config = resolve_explicit_config(blocks, inputs.user_params)
            result = cache.get_or_compute("represent", fit_representation, blocks, config, labels)
        fit = result.fit
        if not isinstance(fit.coefficients, LowRankFactors | SparseCoefficients):
            raise InputError(f"representation={config.representation!r} has no coefficients")
        self.coefficients_ = CoefficientOperator(self._copy_if_small(fit.coefficients, len(blocks)))
        self._check_rows = blocks.sample(N_CHECK_ROWS, 0)
        self.embedding_ = fit.embedding.gather()
        self.errors_ = None if fit.errors is None else fit.errors.gather()
        self.objective_, self.rank_, self.lam_ = fit.objective, fit.rank, fit.lam
        self.gap_ = fit.convergence.gap if fit.convergence else 0.0
        self.n_iter_ = fit.convergence.n_iter if fit.convergence else 1
        self._embedder, self._n_features_out = result.embedder, self.embedding_.shape[1]
        return self

    def transform(self, X: Any) -> Array:
        """Embed rows approximately, by the least-squares map from features to `embedding_`.

        Parameters
        ----------
        X : array-like, sparse matrix, data frame or AnnData of shape (n_queries, n_features)
            Fitted or new rows.

        Returns
        -------
        ndarray of shape (n_queries, rank)
        """
        check_is_fitted(self)
        return self._prepare_queries(X).map_broadcast(self._embedder).gather()

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """Return the names of the columns of `transform`.

        Parameters
        ----------
        input_features : array-like of str, optional
            Input names to validate. They may include the columns that `fit` excluded.

        Returns
        -------
        ndarray of str, of shape (rank,)
        """
        if input_features is not None and self._excluded_columns:
            names = [name for name in input_features if name not in self._excluded_columns]
            input_features = names if hasattr(self, "feature_names_in_") else None
        return super().get_feature_names_out(input_features)

    def split(self, X: Any) -> tuple[Any, Any]:
        """Decompose the fitted rows into the reconstruction ``C X`` and the error E.

        C is applied to the scaled rows, and the scaling is then inverted, so the two parts are in
        the units of `X` and sum to it. Their columns are in the fitted order.

        Parameters
        ----------
        X : array-like, sparse matrix, data frame or AnnData of shape (n_samples, n_features)
            The rows that were passed to `fit`, in the same order.

        Returns
        -------
        clean, error : array of shape (n_samples, n_features)
            Dask arrays, computed in blocks on the workers, if `X` is a Dask or zarr array;
            otherwise NumPy arrays.

        Raises
        ------
        InputError
            If `X` is not the fitted data, the model has a kernel, or the rows were projected.
        """
        check_is_fitted(self)
        features, n_rows = self._embedder.features, self.coefficients_.shape[0]
        if features.nystrom is not None:
            raise InputError(
                "split() does not support kernel models, whose error lies in the kernel's feature "
                "space; use errors_, or a model without a kernel"
            )
        if self._projection:
            raise InputError(
                "split() does not support scaling='projected-unit', because the projection is not "
                "invertible; refit with another scaling, such as scaling='unit'"
            )
        blocks = self._prepare_queries(X)
        sample = blocks.sample(N_CHECK_ROWS, 0)
        if len(blocks) != n_rows or not np.allclose(sample, self._check_rows, 1e-3, 0):
            raise InputError(
                f"split takes the {n_rows:,} rows that were fitted, in the same order, and these "
                f"{len(blocks):,} differ; fit them first"
            )
        scaled = self.coefficients_.multiply_blocks(blocks.map_broadcast(features.scaling))
        clean = scaled.map(features.scaling.inverse_transform, blocks).persist()
        return as_array_like(X, clean), as_array_like(X, blocks.map(np.subtract, clean))
