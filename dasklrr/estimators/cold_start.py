"""`suggest`: the first rows to label."""

from typing import Any

import numpy as np

from dasklrr.active_learning.cold_start import select_initial_samples
from dasklrr.active_learning.suggestions import validate_suggestion_count
from dasklrr.estimators.base import Estimator
from dasklrr.types import Array
from dasklrr.workflow.stages import NO_CACHE


def suggest(
    X: Any, count: int = 20, *, random_state: int | np.random.RandomState | None = 0
) -> Array:
    """Select representative rows to label first, when there are no labels (cold start).

    A sample is smoothed over its neighbour graph and clustered by k-means. Each cluster gives the
    row nearest to its centroid. Once there are labels, use `GraphClassifier.suggest`.

    Parameters
    ----------
    X : array-like, sparse matrix, data frame or AnnData of shape (n_samples, n_features)
        Feature vectors, as for `GraphClassifier.fit`.
    count : int, default=20
        Number of rows to select.
    random_state : int, RandomState or None, default=0
        Random seed.

    Returns
    -------
    ndarray of shape (min(count, n_samples),)
        Row indices, the most representative first.

    Raises
    ------
    InputError
        If `X` or `count` is invalid.
    """
    validate_suggestion_count(count)
    inputs = Estimator(random_state=random_state)._prepare_features(X, NO_CACHE)
    return select_initial_samples(inputs.X, count, **inputs.user_params)
