import numpy as np
import pytest
from sklearn.datasets import make_blobs

import dasklrr
from dasklrr import GraphClassifier
from dasklrr.errors import DasklrrWarning, InputError

X, TRUTH = make_blobs(600, centers=4 * np.eye(3, 5), random_state=0)
Y = np.where(np.arange(600) < 30, TRUTH, -1)


def fit_classifier(y, **fit_params):
    return GraphClassifier("neighbors").fit(X, y, **fit_params)


def test_cold_start_fit_and_audit_certify_a_threshold():
    y, rows = np.full(600, -1), dasklrr.suggest(X, 9)
    y[rows] = TRUTH[rows]
    model = fit_classifier(y)
    assert model.classes_.tolist() == [0, 1, 2]
    audit = model.suggest(300, audit=True)
    result = model.evaluate(audit, TRUTH[audit], precision=0.9)
    assert result.interval[0] < result.accuracy == np.mean((model.transduction_ == TRUTH)[audit])
    assert result.coverage == np.mean(model.confidence_[y < 0] >= result.threshold) > 0.5
    with pytest.warns(DasklrrWarning, match=f"no label: '{audit[0]}'"):
        result = model.evaluate(audit[:3], [-1, "None of these", model.transduction_[audit[2]]])
    assert (result.accuracy, result.threshold) == (0.5, None)
    suggested = model.suggest(100)
    with pytest.raises(InputError, match="not a random sample"):
        model.evaluate(suggested, TRUTH[suggested])


def test_out_of_class_rows_by_text_and_by_index_are_equivalent():
    texts = np.array(["a", "b", "c", None])[Y]
    texts[[40, 41]] = "None of these"
    by_text, by_index = fit_classifier(texts), fit_classifier(Y, none_of_these=[41, 40])
    assert by_text.classes_.tolist() == ["a", "b", "c"]
    assert (by_text.transduction_[40], by_index.transduction_[40]) == ("None of these", -1)
    assert np.array_equal(by_text.novelty_, by_index.novelty_)
    assert by_index.unfamiliar_[[40, 41]].all()
    assert sorted(by_text.suggest(600, skip=range(42, 600))) == list(range(30, 40))
    assert not {40, 41} & set(by_text.suggest(600, audit=True))


@pytest.mark.parametrize(
    ("rows", "message"), [([3], "has a class"), ([600], "0 to 599"), ([1.5], "row indices")]
)
def test_invalid_out_of_class_indices_raise(rows, message):
    with pytest.raises(InputError, match=message):
        fit_classifier(Y, none_of_these=rows)
