"""`GraphClustering`: spectral clustering."""

from dataclasses import KW_ONLY
from typing import Any, Literal, Self

from sklearn.base import ClusterMixin

from dasklrr.config import (
    GraphSettings,
    PropagationSettings,
    RepresentationSettings,
    SearchSettings,
)
from dasklrr.estimators.anndata_input import resolve_obs_column
from dasklrr.estimators.graph_estimator import GraphEstimator
from dasklrr.estimators.parameters import CommonParameters, add_settings_to_docstring, generate_init
from dasklrr.estimators.representation import LowRankRepresentation
from dasklrr.estimators.targets import Targets, as_vector, is_partly_labelled
from dasklrr.types import Array
from dasklrr.workflow.clustering import run_clustering_job
from dasklrr.workflow.zero_rows import warn_of_zero_rows


@generate_init
class _ClusteringParameters(
    CommonParameters,
    PropagationSettings[None],
    GraphSettings[None],
    SearchSettings[None],
    RepresentationSettings[None],
):
    n_clusters: int | Literal["auto"] = 8
    _: KW_ONLY
    resolution: float = 1.0
    representation: str | LowRankRepresentation | None = "auto"
    affinity: str | None = "auto"


@add_settings_to_docstring
class GraphClustering(_ClusteringParameters, ClusterMixin, GraphEstimator):
    """Spectral clustering (normalised cut) of a learned graph.

    A setting left at "auto" or None is selected from the data, or takes its default.

    Parameters
    ----------
    n_clusters : int or "auto", default=8
        Number of clusters; "auto" estimates it.
    resolution : float, default=1.0
        With ``n_clusters="auto"``, the factor that multiplies the estimated number.
    representation : str or LowRankRepresentation, default="auto"
        Representation model, such as "neighbors" or "lrr". An estimator supplies its settings.
    affinity : str, default="auto"
        Edge weight function: "cosine", "euclidean", "heat", "absolute", "colinkage" or "matching".
        With "precomputed", `X` is the adjacency matrix.
    normalize : bool, optional
        True is short for ``scaling="unit"`` (L2-normalise the rows), False for ``scaling="none"``.
    random_state : int, RandomState or None, default=0
        Random seed.
    verbose : bool, default=False
        Print the start and duration of each stage of `fit` to stderr, and show a progress bar in a
        terminal or notebook. The logger "dasklrr" receives the same lines at level INFO regardless.

    Attributes
    ----------
    labels_ : ndarray of shape (n_samples,)
        Cluster index of each row; -1 for an unlabelled zero vector that is missing data.
    unfamiliar_ : ndarray of shape (n_samples,)
        Whether each row is a zero vector that is missing data.
    n_clusters_ : int
        Number of clusters, as requested or estimated.
    confidence_ : ndarray of shape (n_samples,)
        Confidence in the cluster of each row.
    outlier_scores_ : ndarray of shape (n_samples,)
        Outlier score; higher is more anomalous.
    graph_ : scipy.sparse.csr_array of shape (n_samples, n_samples)
        Symmetric adjacency matrix.
    recipe_ : ModelConfig
        The resolved value of every setting.
    choice_ : dict
        Results of model selection: the "chosen" model, the "reason" and the "candidates".
    n_components_ : int
        Number of connected components of the graph.
    n_iter_ : int
        Number of eigensolver iterations.
    n_features_in_ : int
        Number of fitted features.
    feature_names_in_ : ndarray of shape (n_features,)
        Names of the fitted features, if `X` was a frame with string column names.
    """

    def fit(self, X: Any, y: Any = None, *, batch: Any = None) -> Self:
        """Learn a graph over the rows of `X`, and partition it.

        Parameters
        ----------
        X : array-like, sparse matrix, data frame or AnnData of shape (n_samples, n_features)
            Feature vectors; Dask and zarr arrays are read in blocks. With
            ``affinity="precomputed"``, the adjacency matrix, of shape (n_samples, n_samples).
        y : array-like of shape (n_samples,) or str, optional
            Partial labels that seed the clusters, or the name of a column of an AnnData's `obs`.
            A `y` that labels every row is ignored, as scikit-learn's model selection expects.
            -1 means unlabelled only if most rows have it and 1 is not the only other value.
        batch : array-like of shape (n_samples,) or str, optional
            Batch of each row, or the name of a column of an AnnData's `obs`. Batch effects are
            removed first, by mutual nearest neighbours (MNN).

        Returns
        -------
        self : GraphClustering

        Raises
        ------
        InputError
            If the data, the labels or a parameter is invalid.
        LimitError
            If the job exceeds a size or memory limit.
        """
        y = resolve_obs_column(X, y, "y")
        with self._open_stage_cache() as cache:
            inputs = self._prepare_job(X, batch, cache)
            n_rows, labels = len(inputs.X), None
            if y is not None and is_partly_labelled(as_vector(y, n_rows)):
                labels = Targets.read(y, n_rows)[1] or None
            job = run_clustering_job(inputs, labels, self.n_clusters, cache, self.resolution)
        result, self._graph = job.clustering, self._copy_if_small(job.graph, n_rows)
        self.labels_, self.confidence_ = result.labels.zip(result.confidence).gather()
        self.unfamiliar_ = self.labels_ < 0
        if labels:
            self.labels_[labels.rows] = labels.codes
        warn_of_zero_rows(result.zero_rows)
        self.outlier_scores_, self.n_clusters_ = result.outliers.gather(), result.n_clusters
        self._record_model(job)
        self.n_components_, self.n_iter_ = result.n_components, max(result.convergence.n_iter, 1)
        return self

    def fit_predict(self, X: Any, y: Any = None, *, batch: Any = None) -> Array:
        """Fit the model and return `labels_`.

        Parameters
        ----------
        X : array-like, sparse matrix, data frame or AnnData of shape (n_samples, n_features)
            Feature vectors; Dask and zarr arrays are read in blocks. With
            ``affinity="precomputed"``, the adjacency matrix, of shape (n_samples, n_samples).
        y : array-like of shape (n_samples,) or str, optional
            Partial labels that seed the clusters, or the name of a column of an AnnData's `obs`.
            A `y` that labels every row is ignored, as scikit-learn's model selection expects.
            -1 means unlabelled only if most rows have it and 1 is not the only other value.
        batch : array-like of shape (n_samples,) or str, optional
            Batch of each row, or the name of a column of an AnnData's `obs`. Batch effects are
            removed first, by mutual nearest neighbours (MNN).

        Returns
        -------
        ndarray of shape (n_samples,)
            Cluster index of each row.
        """
        return self.fit(X, y, batch=batch).labels_
