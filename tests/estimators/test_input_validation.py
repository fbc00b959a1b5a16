"""`y` and column names are validated as the command line validates files."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_array_equal
from sklearn.datasets import make_blobs

from dasklrr import GraphClassifier, GraphClustering
from dasklrr.errors import DasklrrWarning, InputError
from dasklrr.estimators.targets import Targets

X, TRUTH = make_blobs(90, 4, centers=3, random_state=0)
FRAME = pd.DataFrame(X, columns=[*"abcd"])
LABELLED = np.arange(len(X)) < 15


@pytest.mark.parametrize("marker", ["Unknown", "unlabeled", "nan", -100, -999.0])
def test_unsupported_marker_on_majority_of_rows_raises(marker):
    y = np.where(LABELLED, TRUTH.astype(type(marker)), marker)
    for model in (GraphClassifier(), GraphClustering(3)):
        with pytest.raises(InputError, match=f"75 of the 90 samples have the label '{marker}'"):
            model.fit(X, y)


def test_small_class_named_like_a_marker_is_kept_with_warning():
    with pytest.warns(DasklrrWarning, match="'none' in y; put None or NaN"):
        assert "none" in Targets.read(["a", "b", "none"], 3)[0].classes


def test_classes_that_differ_only_in_case_raise():
    with pytest.raises(InputError, match="'Cat', 'cat' in y differ only in case"):
        Targets.read(["cat", "Cat", None], 3)


@pytest.mark.parametrize(
    "y",
    [
        np.eye(3),
        sp.csr_array(np.eye(3)),
        [["a"], ["a", "b"], None],
        pd.Series([{"a"}, {"a", "b"}, None]),
        ["a", "b", "a|b"],
    ],
)
def test_multilabel_y_raises(y):
    with pytest.raises(InputError, match="y has several labels on a row"):
        Targets.read(y, 3)


@pytest.mark.parametrize("frame", [pd.DataFrame, lambda f: dd.from_pandas(f, npartitions=2)])
def test_columns_are_matched_by_name(frame):
    model = GraphClassifier("neighbors").fit(frame(FRAME), np.where(LABELLED, TRUTH, -1))
    assert model.feature_names_in_.tolist() == [*"abcd"]
    for query in (FRAME[[*"dcba"]], FRAME[[*"bcda"]].rename(columns=str.upper)):
        assert_array_equal(model.predict_proba(frame(query)), model.predict_proba(FRAME))
    with pytest.raises(InputError, match="X lacks 'a'"):
        model.predict(frame(FRAME.rename(columns={"a": "e"})))


def test_id_like_column_name_warns():
    with pytest.warns(DasklrrWarning, match="'patient_id' of X may hold ids"):
        GraphClassifier("neighbors").fit(FRAME.assign(patient_id=1), np.where(LABELLED, TRUTH, -1))
