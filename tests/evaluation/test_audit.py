import numpy as np
import pytest
from scipy.stats import binomtest, chisquare
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support

from dasklrr.blocks import as_row_blocks
from dasklrr.errors import DasklrrWarning, InputError
from dasklrr.evaluation.audit import evaluate_audit
from dasklrr.evaluation.certification import (
    certify_threshold,
    compute_exact_interval,
    explain_certification_failure,
)
from dasklrr.evaluation.sampling import sample_audit_rows

N, CLASSES, ANSWERED = 4000, ["a", "b", "c"], np.arange(0, 4000, 100)
RNG = np.random.default_rng(0)
P = RNG.dirichlet([0.1] * 3, N).astype(np.float32)
TRUTH = np.take(CLASSES, (RNG.random((N, 1)) > P.cumsum(axis=1)[:, :2]).sum(axis=1))
PREDICTED, AUDIT = np.take(CLASSES, P.argmax(axis=1)), sample_audit_rows(N, ANSWERED, 600, 0)


def run_audit(rows=AUDIT, truth=TRUTH, size=700, precision=0.95):
    return evaluate_audit(
        as_row_blocks(P, size), CLASSES, ANSWERED, rows, truth[rows].tolist(), precision
    )


@pytest.mark.parametrize("n_correct", [0, 1, 37, 50])
def test_interval_equals_clopper_pearson(n_correct):
    assert compute_exact_interval(n_correct, 50) == pytest.approx(
        tuple(binomtest(n_correct, 50).proportion_ci())
    )


def test_metrics_equal_those_of_scikit_learn(each_executor):
    result, truth, predicted = run_audit(), TRUTH[AUDIT], PREDICTED[AUDIT]
    assert result.accuracy == np.mean(truth == predicted)
    precision, recall, *_ = precision_recall_fscore_support(truth, predicted)
    by_name = sorted(result.per_class, key=lambda entry: entry["class"])
    assert [entry["precision"] for entry in by_name] == pytest.approx(precision)
    assert [entry["recall"] for entry in by_name] == pytest.approx(recall)
    errors = confusion_matrix(truth, predicted) * (1 - np.eye(3))
    assert [pair["count"] for pair in result.confused] == sorted(errors[errors > 0])[::-1]
    first = result.confused[0]
    assert errors[CLASSES.index(first["true"]), CLASSES.index(first["labelled"])] == first["count"]
    assert 0.5 < result.coverage == np.mean(np.delete(P.max(axis=1), ANSWERED) >= result.threshold)
    assert run_audit(size=N).threshold == result.threshold


QUANTILE = np.arange(20_000) / 20_000
CASES = {  # each row's confidence, and its error probability
    "uniform error just above the limit": (1 - QUANTILE, np.full(20_000, 0.052)),
    "errors among the most confident": (1 - QUANTILE, np.where(QUANTILE < 0.1, 0.3, 0.025)),
    "saturated confidence": (np.minimum(1 - QUANTILE, 0.3), np.where(QUANTILE < 0.5, 0, 0.19)),
    "calibrated": (1 - QUANTILE, 0.3 * QUANTILE**2),
}


@pytest.mark.parametrize("name", CASES)
def test_certified_precision_is_violated_in_at_most_5_percent_of_audits(name):
    confidence, error_rate = CASES[name]
    confidence, rng = confidence.astype(np.float32), np.random.default_rng(1)
    n_violations = coverage = 0
    for rows in rng.integers(len(error_rate), size=(600, 500)):
        threshold = certify_threshold(
            confidence[rows], rng.random(500) > error_rate[rows], confidence[::10], 0.95
        )
        if threshold is not None:
            n_violations += error_rate[confidence >= threshold].mean() > 0.05
            coverage += np.mean(confidence >= threshold) / 600
    assert n_violations <= 42  # 30 on average at the very limit, with a deviation of 5.3
    assert name != "calibrated" or coverage > 0.707 / 2  # half the oracle's coverage


def test_certifying_95_percent_needs_59_correct_rows():
    reference = np.linspace(0.5, 1, 1000, dtype=np.float32)
    thresholds = [
        certify_threshold(reference[:: 1000 // n][:n], np.ones(n, bool), reference, 0.95)
        for n in (58, 59)
    ]
    assert thresholds == [None, 0.5]
    result = run_audit(AUDIT[:58])
    assert (result.threshold, result.coverage) == (None, 0)
    assert "at least 59 rows" in result.reason
    assert "most confident" in run_audit(AUDIT[:300], np.roll(TRUTH, 1)).reason


def test_audit_samples_unlabelled_rows_uniformly():
    answered = np.array([0, 1, 4, 9])
    counts = np.bincount(
        [sample_audit_rows(10, answered, 3, seed)[0] for seed in range(1200)], None, 10
    )
    assert not counts[answered].any()
    assert chisquare(np.delete(counts, answered)).pvalue > 0.001
    assert sorted(sample_audit_rows(10, answered, 99, 0)) == [2, 3, 5, 6, 7, 8]


def test_training_rows_are_excluded_and_listed():
    with pytest.warns(DasklrrWarning, match="used in the fit: '100', '200'"):
        assert run_audit(np.r_[100, 200, AUDIT]).interval == run_audit().interval
    with pytest.raises(InputError, match="all 40 rows"):
        run_audit(ANSWERED)


def test_rows_of_unknown_classes_count_as_errors():
    truth = TRUTH.astype(object)
    truth[AUDIT[:20]], truth[AUDIT[20:30]] = "d", "none of these"
    with pytest.warns(DasklrrWarning, match="no class 'd', so 20 rows"):
        assert run_audit(truth=truth).accuracy == np.sum((PREDICTED == TRUTH)[AUDIT[30:]]) / 600
    with pytest.raises(InputError, match="write them alike"):
        run_audit(truth=np.char.upper(TRUTH))
    with pytest.raises(InputError, match="none of the true classes"):
        run_audit(truth=np.char.add(TRUTH, "x"))


def test_biased_sample_raises_input_error():
    with pytest.raises(InputError, match=r"not a random sample.*confidence under"):
        run_audit(AUDIT[P[AUDIT].max(axis=1) < 0.9])
    with pytest.raises(InputError, match=r"not a random sample.*were labelled 'a'"):
        run_audit(AUDIT[TRUTH[AUDIT] == "a"])
    with pytest.raises(InputError, match="precision must be"):
        run_audit(precision=95)


@pytest.mark.parametrize("n_rows", [N, 10**10])
def test_a_larger_count_extends_an_audit(n_rows):
    larger = sample_audit_rows(n_rows, ANSWERED, N, 0)
    assert len(set(larger)) == len(larger)
    assert sample_audit_rows(n_rows, ANSWERED, 70, 0).tolist() == larger[:70].tolist()


@pytest.mark.parametrize(
    ("count", "words"),
    [(146, "too few rows to be sure of 95%"), (141, "probably not good"), (99, "is not good")],
)
def test_failure_reason_distinguishes_a_small_audit_from_a_weak_model(count, words):
    reason = explain_certification_failure(np.ones(150), np.arange(150) < count, 0.95)
    assert all(part in reason for part in (f"{count} of the 150", words, "further look"))
