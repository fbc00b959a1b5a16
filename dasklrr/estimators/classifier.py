"""`GraphClassifier`: semi-supervised classification."""

import warnings
from dataclasses import KW_ONLY
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from dasklrr.active_learning.suggestions import select_suggestions, validate_suggestion_count
from dasklrr.blocks import as_row_blocks, use_local_executor
from dasklrr.config import (
    GraphSettings,
    PropagationSettings,
    RepresentationSettings,
    SearchSettings,
)
from dasklrr.diagnostics.novelty import CERTAIN_NOVELTY, FALSE_POSITIVE_RATE
from dasklrr.errors import DasklrrWarning, InputError
from dasklrr.estimators.anndata_input import resolve_obs_column
from dasklrr.estimators.graph_estimator import GraphEstimator
from dasklrr.estimators.parameters import CommonParameters, add_settings_to_docstring, generate_init
from dasklrr.estimators.precomputed import predict_from_edges
from dasklrr.estimators.representation import LowRankRepresentation
from dasklrr.estimators.targets import (
    Targets,
    as_row_indices,
    as_vector,
    is_unlabelled,
    read_test_labels,
)
from dasklrr.evaluation.audit import Evaluation, evaluate_audit
from dasklrr.evaluation.sampling import sample_audit_rows
from dasklrr.preprocessing.batch_correction import BATCH_PREDICTION_ERROR
from dasklrr.semi_supervised.scores import predict_class_indices
from dasklrr.types import Array
from dasklrr.workflow.labelling import run_labelling_job
from dasklrr.workflow.zero_rows import warn_of_zero_rows


@generate_init
class _ClassifierParameters(
    CommonParameters,
    PropagationSettings[None],
    GraphSettings[None],
    SearchSettings[None],
    RepresentationSettings[None],
):
    representation: str | LowRankRepresentation | None = "auto"
    _: KW_ONLY
    affinity: str | None = "auto"
    propagation: str | None = "auto"


@add_settings_to_docstring
class GraphClassifier(_ClassifierParameters, ClassifierMixin, GraphEstimator):
    """Semi-supervised classification by label propagation over a learned graph.

    A setting left at "auto" or None is selected by cross-validation, or takes its default.

    Parameters
    ----------
    representation : str or LowRankRepresentation, default="auto"
        Representation model, such as "neighbors", "lrr", "sslrr" or "mklrr". An estimator supplies
        its settings and, as in its `fit`, the label constraint unless ``label_constraint=False``.
    affinity : str, default="auto"
        Edge weight function: "cosine", "euclidean", "heat", "absolute", "colinkage" or "matching".
        With "precomputed", `X` is the adjacency matrix.
    propagation : {"auto", "smooth", "lgc", "harmonic", "poisson"}, default="auto"
        Label propagation method.
    normalize : bool, optional
        True is short for ``scaling="unit"`` (L2-normalise the rows), False for ``scaling="none"``.
    random_state : int, RandomState or None, default=0
        Random seed.
    verbose : bool, default=False
        Print the start and duration of each stage of `fit` to stderr, and show a progress bar in a
        terminal or notebook. The logger "dasklrr" receives the same lines at level INFO regardless.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The sorted classes.
    transduction_ : ndarray of shape (n_samples,)
        Class of each row; the unlabelled marker of `y` if no label reaches the row.
    label_distributions_ : ndarray of shape (n_samples, n_classes)
        Class probabilities; zeros for an unreached row.
    confidence_ : ndarray of shape (n_samples,)
        Probability of the class in `transduction_`.
    outlier_scores_ : ndarray of shape (n_samples,)
        Outlier score; higher is more anomalous.
    novelty_ : ndarray of shape (n_samples,)
        Novelty score; positive for a row that appears to be in no labelled class.
    unfamiliar_ : ndarray of shape (n_samples,)
        Novelty flag.
    suspect_scores_ : ndarray of shape (n_samples,)
        Probability that the label of a row is wrong; NaN if it was not held out.
    suggested_labels_ : ndarray of shape (n_samples,)
        `transduction_`, with each held-out label replaced by its out-of-fold prediction.
    graph_ : scipy.sparse.csr_array of shape (n_samples, n_samples)
        Symmetric adjacency matrix.
    recipe_ : ModelConfig
        The resolved value of every setting.
    choice_ : dict
        Results of model selection: the accuracy "estimate" and its "range", the supervised
        "baseline", the ensemble "weights", the "candidates", and the "settings" that reproduce
        this model.
    n_components_ : int
        Number of connected components of the graph.
    n_unreached_ : int
        Number of rows that no label reaches.
    n_iter_ : int
        Number of solver iterations in label propagation.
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

    def fit(self, X: Any, y: Any, none_of_these: Any = None, *, batch: Any = None) -> Self:
        """Learn a graph over the rows of `X`, and label all of them.

        Parameters
        ----------
        X : array-like, sparse matrix, data frame or AnnData of shape (n_samples, n_features)
            Feature vectors; Dask and zarr arrays are read in blocks. With
            ``affinity="precomputed"``, the adjacency matrix, of shape (n_samples, n_samples).
        y : array-like of shape (n_samples,) or str
            Classes, or the name of a column of an AnnData's `obs`. None, NaN and -1 (among
            integers) mean unlabelled. The text "none of these" marks an out-of-class row.
        none_of_these : array-like of int, optional
            Indices of out-of-class rows, which belong to no labelled class. Such rows keep their
            entry of `y` in `transduction_`.
        batch : array-like of shape (n_samples,) or str, optional
            Batch of each row, or the name of a column of an AnnData's `obs`. Batch effects are
            removed first, by mutual nearest neighbours (MNN).

        Returns
        -------
        self : GraphClassifier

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
            n_rows = len(inputs.X)
            targets, labels = Targets.read(y, n_rows, none_of_these)
            if self._batches:
                self._batches.warn_if_unlabelled(labels)
            job = run_labelling_job(inputs, labels, cache, targets.out_of_class_indices)
        result = job.labelling
        self._zero_rows = result.zero_rows
        warn_of_zero_rows(result.zero_rows)
        self.classes_, self._targets, self._predictor = targets.classes, targets, result.predictor
        self.label_distributions_ = result.probabilities.gather()
        codes = predict_class_indices(self.label_distributions_)
        codes[labels.rows] = labels.codes
        self.transduction_ = targets.decode_fitted(codes)
        self.confidence_ = self.label_distributions_[np.arange(n_rows), codes]
        self.confidence_[targets.out_of_class_indices] = 1
        self._annotated_indices = np.union1d(labels.rows, targets.out_of_class_indices)
        self._suggested_indices: set[int] = set()  # `evaluate` must not treat these as random
        self.outlier_scores_ = result.outliers.gather()
        self.novelty_, self.unfamiliar_ = result.novelty.zip(result.unfamiliar).gather()
        self.suspect_scores_ = np.full(n_rows, np.nan, np.float32)
        self.suspect_scores_[labels.rows] = result.suspicion
        codes[labels.rows] = np.where(result.suggested < 0, labels.codes, result.suggested)
        self.suggested_labels_ = targets.decode_fitted(codes)
        self._record_model(job)
        self.n_components_, self.n_unreached_ = result.n_components, result.n_unreached
        self.n_iter_ = max(result.convergence.n_iter, 1)
        state = job.graph, job.points, result.probabilities, labels
        self._suggestion_state = self._copy_if_small(state, n_rows)
        self._graph = self._suggestion_state[0]
        return self

    def suggest(self, count: int = 20, *, skip: Any = (), audit: bool = False) -> Array:
        """Select a diverse batch of fitted rows to label next (active learning).

        Parameters
        ----------
        count : int, default=20
            Maximum number of rows.
        skip : array-like, optional
            Indices, or a mask, of rows to exclude.
        audit : bool, default=False
            Return a uniform random sample of the unlabelled rows instead, for `evaluate`.

        Returns
        -------
        ndarray of shape (n_selected,)
            Row indices; unless `audit`, the most informative first.

        Raises
        ------
        InputError
            If `count` or `skip` is invalid, or `skip` is combined with `audit`.
        """
        check_is_fitted(self)
        validate_suggestion_count(count)
        n_rows, config = len(self.transduction_), self.recipe_
        skip = as_row_indices(skip, n_rows, "skip")
        if audit and len(skip):
            raise InputError("audit=True samples from all unlabelled rows; drop skip")
        if audit:
            return sample_audit_rows(n_rows, self._annotated_indices, count, config.seed)
        skip, out_of_class = np.union1d(skip, self._zero_rows), self._targets.out_of_class_indices
        indices = select_suggestions(
            *self._suggestion_state, count, config.seed, config.antipodal, skip, out_of_class
        )
        self._suggested_indices.update(indices.tolist())
        return indices

    def evaluate(self, rows: Any, labels: Any, precision: float = 0.95) -> Evaluation:
        """Estimate the accuracy from a random test sample, and certify a confidence threshold.

        Parameters
        ----------
        rows : array-like of shape (n_test,)
            Indices of a uniform random sample of the fitted rows, as from ``suggest(audit=True)``.
        labels : array-like of shape (n_test,)
            Their true classes. An unlabelled marker means that the row was skipped.
        precision : float, default=0.95
            Required fraction of correct predictions among the accepted rows.

        Returns
        -------
        Evaluation
            The `accuracy` and its `interval`. With 95% confidence, at least `precision` of the
            unlabelled rows whose `confidence_` reaches `threshold` are correct; they are the
            fraction `coverage`. `threshold` is None if nothing can be certified.

        Raises
        ------
        InputError
            If no row has a label, a row has two labels, or the rows are not a random sample.
        """
        check_is_fitted(self)
        classes = self.classes_.tolist()
        rows, truth, skipped = read_test_labels(rows, labels, len(self.transduction_), classes)
        suggested = list(self._suggested_indices)
        with use_local_executor():
            fit = as_row_blocks(self.label_distributions_), classes, self._annotated_indices
            return evaluate_audit(
                *fit, rows, truth, precision, chosen=suggested, skipped=skipped.tolist()
            )

    def predict(self, X: Any) -> Array:
        """Predict the classes of new rows.

        Parameters
        ----------
        X : array-like, sparse matrix, data frame or AnnData of shape (n_queries, n_features)
            New rows. With ``affinity="precomputed"``, their edge weights to the fitted rows.

        Returns
        -------
        ndarray of shape (n_queries,)
            Classes; the unlabelled marker for a row whose neighbours are all unreached.

        Raises
        ------
        InputError
            If the features differ from the fitted ones, or `fit` was called with `batch`.
        """
        codes = predict_class_indices(self._predict_and_warn(X))
        return self._targets.decode_codes(codes)

    def predict_proba(self, X: Any) -> Array:
        """Predict the class probabilities of new rows.

        Parameters
        ----------
        X : array-like, sparse matrix, data frame or AnnData of shape (n_queries, n_features)
            New rows. With ``affinity="precomputed"``, their edge weights to the fitted rows.

        Returns
        -------
        ndarray of shape (n_queries, n_classes)
            Probabilities in the order of `classes_`; uniform for a row that no label reaches.
        """
        probabilities = self._predict_and_warn(X).astype(np.float64)
        probabilities[~probabilities.any(axis=1)] = 1
        return probabilities / probabilities.sum(axis=1, keepdims=True)

    def unfamiliar(self, X: Any) -> Array:
        """Flag the new rows that appear to be in no labelled class (novelty detection).

        Parameters
        ----------
        X : array-like, sparse matrix, data frame or AnnData of shape (n_queries, n_features)
            New rows. With ``affinity="precomputed"``, their edge weights to the fitted rows.

        Returns
        -------
        ndarray of bool, of shape (n_queries,)
        """
        return self._predict_with_novelty(X)[1]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy on the labelled rows of `X`. An unreached row counts as an error.

        Parameters
        ----------
        X : array-like, sparse matrix, data frame or AnnData of shape (n_queries, n_features)
            New rows. With ``affinity="precomputed"``, their edge weights to the fitted rows.
        y : array-like of shape (n_queries,) or str
            True classes, as for `fit`. Unlabelled rows are ignored.
        sample_weight : array-like of shape (n_queries,), optional
            Weight of each row.

        Returns
        -------
        float

        Raises
        ------
        InputError
            If no row of `y` has a label.
        """
        codes = predict_class_indices(self._predict_and_warn(X))
        y = as_vector(resolve_obs_column(X, y, "y"), len(codes))
        labelled = np.flatnonzero(~is_unlabelled(y, self.classes_.tolist()))
        if not len(labelled):
            raise InputError("no row of y has a label, so there is nothing to score")
        is_correct = (self.classes_[codes[labelled]] == y[labelled]) & (codes[labelled] >= 0)
        weights = None if sample_weight is None else np.asarray(sample_weight)[labelled]
        return float(np.average(is_correct, weights=weights))

    def _predict_with_novelty(self, X: Any) -> tuple[Array, Array, Array]:
        """Return the probabilities, novelty flags and novelty scores of the new rows `X`."""
        check_is_fitted(self)
        if self._batches:
            raise InputError(BATCH_PREDICTION_ERROR)
        if self.recipe_.affinity == "precomputed":
            return predict_from_edges(X, self.label_distributions_, self.novelty_)
        return self._prepare_queries(X).map_broadcast(self._predictor).gather()

    def _predict_and_warn(self, X: Any) -> Array:
        """Return the probabilities of `X`. Warn of more novelty than false positives explain."""
        probabilities, is_novel, novelty = self._predict_with_novelty(X)
        max_false_positives = 5 + 3 * FALSE_POSITIVE_RATE * len(novelty)
        if (novelty >= CERTAIN_NOVELTY).any() or is_novel.sum() > max_false_positives:
            message = (
                f"{is_novel.sum():,} of the rows are unfamiliar: far from every label, and "
                "perhaps of another class; unfamiliar(X) flags them"
            )
            warnings.warn(message, DasklrrWarning, stacklevel=3)
        return probabilities
