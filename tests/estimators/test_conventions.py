"""scikit-learn's estimator checks."""

import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

from dasklrr import GraphClassifier, GraphClustering, LowRankRepresentation

EXPECTED_FAILURES = {
    GraphClassifier: {
        "check_classifiers_classes": "it uses -1 as a class, which here means unlabelled",
    },
}


@pytest.mark.filterwarnings("ignore::dasklrr.errors.DasklrrWarning")
@parametrize_with_checks(
    [LowRankRepresentation(), GraphClassifier(), GraphClustering(n_clusters=3)],
    expected_failed_checks=lambda estimator: EXPECTED_FAILURES.get(type(estimator), {}),
)
def test_estimator_checks(estimator, check):
    check(estimator)
