import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_digits, make_swiss_roll
from sklearn.metrics import roc_auc_score

from dasklrr.blocks import IterationCallback, as_row_blocks, use_callback
from dasklrr.errors import DasklrrWarning
from dasklrr.labels import Labels, NamedLabels
from dasklrr.semi_supervised.ensemble.class_priors import compute_prior_shrinkage
from dasklrr.workflow.graph import JobInputs
from dasklrr.workflow.labelling import run_labelling_job, select_labelling_model
from tests.support.synthetic import make_subspaces


def take_first_per_class(y, count):
    return np.sort(np.concatenate([np.flatnonzero(y == c)[:count] for c in np.unique(y)]))


def run_job(X, y, rows, size=None, **params):
    classes = [f"class {code}" for code in range(y.max() + 1)]
    labels = NamedLabels(rows, y[rows], len(classes), classes)
    return run_labelling_job(JobInputs(as_row_blocks(X, size), params), labels)


def get_predictions(job):
    return job.labelling.probabilities.gather().argmax(axis=1)


@pytest.fixture(scope="module")
def digits():
    X, y = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(y))
    return X[order], y[order]


@pytest.fixture(scope="module")
def low_signal_data():
    """Classes that differ in a few columns, under stronger variation in the others."""
    rng = np.random.default_rng(0)
    y = np.arange(1000) % 4
    return np.c_[
        np.eye(4)[y] + 0.2 * rng.normal(size=(1000, 4)), 0.6 * rng.normal(size=(1000, 30))
    ], y


@pytest.mark.parametrize(("n_flipped", "limit"), [(0, 0.05), (20, 0.1)])
def test_confidence_is_calibrated_and_label_errors_are_detected(digits, n_flipped, limit):
    X, y = digits
    rows, noisy = take_first_per_class(y, 10), y.copy()
    flipped = np.random.default_rng(0).permutation(rows)[:n_flipped]
    noisy[flipped] = (y[flipped] + 1 + np.arange(n_flipped) % 9) % 10
    result = run_job(X, noisy, rows).labelling
    P = result.probabilities.gather()
    correct, confidence = P.argmax(axis=1) == y, P.max(axis=1)
    bins = np.minimum((15 * confidence).astype(int), 14)
    assert np.abs(np.bincount(bins, confidence - correct)).sum() / len(y) < limit
    assert correct.mean() > 0.92
    if n_flipped:
        is_flipped = np.isin(rows, flipped)
        assert roc_auc_score(is_flipped, np.nan_to_num(result.suspicion)) > 0.95
        assert (result.suggested == y[rows])[is_flipped].mean() > 0.7
    else:
        assert abs(result.metrics.estimate - correct.mean()) < 0.05
        assert 0.8 < result.metrics.baseline < result.metrics.estimate


@pytest.mark.parametrize("propagation", ["lgc", "harmonic", "poisson"])
def test_cross_validation_detects_a_label_error_for_each_propagation(propagation):
    y = np.arange(200) % 2
    X = np.random.default_rng(0).normal(size=(200, 2)) + 4 * y[:, None]
    y[5] = 0
    result = run_job(X, y, np.arange(30), 64, representation="neighbors", propagation=propagation)
    assert result.labelling.suspicion.argmax() == 5
    assert result.labelling.suggested[5] == 1


def test_estimated_accuracy_is_one_third_for_three_random_classes():
    rng = np.random.default_rng(0)
    jobs = [
        run_job(rng.normal(size=(150, 12)), np.arange(150) % 3, np.arange(45)) for _ in range(6)
    ]
    estimates = [each.labelling.metrics.estimate for each in jobs]
    assert abs(np.mean(estimates) - 1 / 3) < 0.08  # about three standard errors


@pytest.mark.parametrize("extra_params", [{"joint": 3, "pull": 2.5}, {"refine": True}])
def test_joint_refinement_and_ensemble_improve_training_and_new_rows(low_signal_data, extra_params):
    X, y = low_signal_data
    rows = take_first_per_class(y, 10)
    params = {"scaling": "none", "representation": "neighbors"}
    joint, baseline = (run_job(X[:800], y, rows, **params, **extra) for extra in (extra_params, {}))
    accuracy = (get_predictions(joint) == y[:800]).mean()
    assert accuracy > (get_predictions(baseline) == y[:800]).mean() + 0.05
    assert (
        joint.labelling.predictor(X[800:])[0].argmax(axis=1) == y[800:]
    ).mean() > accuracy - 0.05


class InterruptingCallback(IterationCallback):
    saved = None

    def load_checkpoint(self, key):
        return self.saved if key == "joint" else None

    def save_checkpoint(self, key, state):
        if key == "joint":
            first, self.saved = self.saved is None, state
            self.rounds = [] if first else [*self.rounds, state["round"]]
            if first:
                raise KeyboardInterrupt
        return state


def test_joint_refinement_resumes_from_a_checkpoint_with_other_chunks(low_signal_data):
    X, y = low_signal_data
    params = {"representation": "neighbors", "joint": 3, "pull": 2.0}
    task = X[:400], y, take_first_per_class(y, 1)
    expected = run_job(*task, **params)
    with use_callback(callback := InterruptingCallback()):
        with pytest.raises(KeyboardInterrupt):
            run_job(*task, 90, **params)
        assert_array_equal(get_predictions(run_job(*task, 90, **params)), get_predictions(expected))
    assert callback.rounds == [2]


@pytest.mark.parametrize(
    "params",
    [
        {"rank": 5, "n_neighbors": 4},
        {"scaling": "root", "sigma": 0.5, "sharpness": 2.0},
        {"lam": 0.3},
        {"regression": 10, "class_shares": "free"},
        {"kernel": "polynomial", "joint": 1, "pull": 0.5},
        {"label_constraint": True, "affine": True},
        {"representation": "lsr", "affinity": "absolute", "propagation": "lgc"},
    ],
)
def test_user_params_reach_the_config(digits, params):
    X, y = (part[:200] for part in digits)
    result = run_job(X, y, take_first_per_class(y, 4), **params)
    assert {name: getattr(result.config, name) for name in params} == params
    assert (
        get_predictions(result) == y
    ).mean() > 0.3  # thrice chance: some of these models are poor


def test_explicit_model_config_is_independent_of_the_labels(digits):
    X, y = digits
    keys = []
    for rows in (take_first_per_class(y, 1), take_first_per_class(y, 9)):
        labels = Labels(rows, y[rows], 10)
        choice = select_labelling_model(
            JobInputs(as_row_blocks(X), {"representation": "klrr"}), labels
        )
        keys.append(choice.config)
    assert keys[0] == keys[1]


def test_equal_class_prior_applies_only_when_requested():
    y = (np.arange(600) % 6 == 0).astype(int)
    X = np.random.default_rng(0).normal(size=(600, 2)) + 2.5 * y[:, None]
    free, equal = (
        get_predictions(
            run_job(
                X, y, take_first_per_class(y, 10), representation="neighbors", class_shares=shares
            )
        )
        for shares in ("free", "equal")
    )
    assert_allclose([free.mean(), equal.mean()], [1 / 6, 1 / 2], atol=0.09)


def test_prior_shrinkage_is_strong_only_for_balanced_classes():
    rng = np.random.default_rng(0)
    for sizes, strength in (([520, 480], (0.5, 0.61)), ([950, 50], (0, 0.02))):
        scores = np.eye(2)[np.repeat([0, 1], sizes)] + 0.01 * rng.normal(size=(1000, 2))
        assert strength[0] < compute_prior_shrinkage(scores, error=0.1) < strength[1]


def test_ensemble_uses_regression_when_classes_have_no_density_gap():
    rng = np.random.default_rng(0)
    X, new = rng.normal(size=(2, 900, 20))
    y, truth = ((np.linalg.norm(rows, axis=1) > np.sqrt(19.3)).astype(int) for rows in (X, new))
    mixed, baseline = (
        run_job(X, y, take_first_per_class(y, 60), **extra_params)
        for extra_params in ({}, {"refine": False})
    )
    accuracy = (get_predictions(mixed) == y).mean()
    assert accuracy > (get_predictions(baseline) == y).mean() + 0.05
    assert (mixed.labelling.predictor(new)[0].argmax(axis=1) == truth).mean() > accuracy - 0.06


def test_estimated_accuracy_falls_when_forced_regression_lowers_accuracy():
    X, y = make_swiss_roll(900, noise=0.3, random_state=0)
    y = (y // 1.6 % 3).astype(int)
    selected, forced = (
        run_job(X, y, take_first_per_class(y, 12), **extra_params)
        for extra_params in ({}, {"regression": 99})
    )
    assert (get_predictions(forced) == y).mean() < (get_predictions(selected) == y).mean()
    assert forced.labelling.metrics.estimate < selected.labelling.metrics.estimate


def test_dense_graph_does_not_collapse_to_the_most_labelled_classes():
    X, y = make_subspaces(900, 40, n_classes=6, dimension=8, noise=0.6)
    X += 0.1 * np.random.default_rng(1).normal(size=(6, 40))[y]
    rows = np.sort(np.concatenate([np.flatnonzero(y == c)[: 4 + 3 * c] for c in range(6)]))
    assert (
        get_predictions(run_job(X, y, rows, representation="lrr", affinity="absolute")) == y
    ).mean() > 0.75


def test_one_class_has_no_estimate():
    X = np.random.default_rng(0).normal(size=(60, 3))
    with pytest.warns(DasklrrWarning, match="one class"):
        result = run_job(X, np.zeros(60, int), np.arange(5)).labelling
    assert (result.metrics.estimate, result.metrics.baseline) == (None, None)
    assert (result.probabilities.gather() == 1).all()


def test_a_class_without_labels_is_never_predicted(digits):
    X, y = (part[:300] for part in digits)
    rows = take_first_per_class(y, 3)
    result = run_job(X, y, rows[y[rows] != 4])
    assert 4 not in get_predictions(result)
    assert any("class 4" in note for note in result.labelling.metrics.notes)


@pytest.mark.parametrize("local_rows", [0, 8192])
def test_distributed_default_equals_in_process_default(digits, local_rows, request, monkeypatch):
    X, y = (part[:500] for part in digits)
    task = np.r_[X, X[:40] + 200], np.r_[y, y[:40]], take_first_per_class(y, 2), 150
    local = run_job(*task, joint=0).labelling
    expected = local.probabilities.gather(), local.novelty.gather()
    request.getfixturevalue("client")
    monkeypatch.setattr("dasklrr.workflow.propagation.ENSEMBLE_SAMPLE_SIZE", local_rows)
    distributed = run_job(*task, joint=0).labelling
    assert_allclose(distributed.probabilities.gather(), expected[0], atol=0.01)
    assert_allclose(distributed.novelty.gather(), expected[1], atol=0.05)
    assert distributed.metrics.estimate == pytest.approx(local.metrics.estimate, abs=0.005)
