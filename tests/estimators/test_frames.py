"""Frames, markers and dtypes follow the rules of the file readers."""

import warnings

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse as sp
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import make_blobs
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from dasklrr import GraphClassifier, GraphClustering, LowRankRepresentation, pipeline
from dasklrr.errors import DasklrrWarning, InputError
from dasklrr.estimators.targets import Targets

X, TRUTH = make_blobs(90, 4, centers=3, cluster_std=4, random_state=0)
FRAME = pd.DataFrame(X, columns=[*"abcd"])
LABELLED = np.arange(len(X)) < 15
Y = np.where(LABELLED, TRUTH, -1)


def convert_to_dask(frame):
    with dask.config.set({"dataframe.convert-string": False}):
        return dd.from_pandas(frame, npartitions=3)


LIBRARIES = [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas, convert_to_dask]


def fit_classifier(features, y=Y):
    return GraphClassifier("neighbors").fit(features, y)


@pytest.fixture(scope="module")
def expected():
    return fit_classifier(X)


@pytest.mark.parametrize("convert", LIBRARIES)
def test_id_and_label_columns_are_not_features(convert, expected):
    frame = FRAME.assign(id=[f"r{i}" for i in range(90)], label=TRUTH, target=TRUTH, userID=TRUTH)
    with pytest.warns(DasklrrWarning, match="'target', 'userID' of X may hold ids or labels"):
        model = fit_classifier(convert(frame))
    assert model.feature_names_in_.tolist() == [*"abcd"]
    assert_allclose(model.label_distributions_, expected.label_distributions_, atol=1e-5)
    for query in (frame.assign(target=0), FRAME, frame[frame.columns[::-1]]):
        assert_allclose(model.predict_proba(convert(query)), expected.predict_proba(X), atol=1e-5)


def test_a_frame_has_the_features_of_the_same_table_in_parquet(tmp_path):
    frame = FRAME.assign(id=range(90), label=np.where(LABELLED, TRUTH, None), category_id=TRUTH)
    frame.to_parquet(tmp_path / "x.parquet")
    with pytest.warns(DasklrrWarning, match="'category_id'"):
        pipeline.label(tmp_path / "x.parquet", None, tmp_path / "r.csv", representation="neighbors")
    with pytest.warns(DasklrrWarning, match="'category_id'"):
        model = fit_classifier(frame)
    assert_allclose(model.confidence_, pd.read_csv(tmp_path / "r.csv").confidence, atol=1e-4)


def test_a_pandas_index_in_an_arrow_table_is_not_a_feature():
    table = pa.Table.from_pandas(FRAME.set_index(TRUTH))
    assert fit_classifier(table).feature_names_in_.tolist() == [*"abcd"]


def test_a_target_beside_numbered_columns_is_not_a_feature():
    with pytest.warns(DasklrrWarning, match="'target'"):
        assert fit_classifier(pd.DataFrame(X).assign(target=TRUTH)).n_features_in_ == 4


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("convert", [pd.DataFrame, convert_to_dask])
@pytest.mark.parametrize("extra_columns", [{}, {"id": [f"r{i}" for i in range(90)]}])
def test_integer_column_names_are_matched_by_name(convert, extra_columns, expected):
    frame = pd.DataFrame(X).assign(**extra_columns)
    model, reversed_frame = fit_classifier(convert(frame)), frame.iloc[:, ::-1]
    for query in (convert(reversed_frame), convert(reversed_frame.rename(columns=str)), X):
        assert_allclose(model.predict_proba(query), expected.predict_proba(X), atol=1e-5)
    with pytest.raises(InputError, match="X lacks '0'"):
        model.predict(convert(frame.rename(columns={0: 9})))


def test_unrelated_integer_and_string_column_names_are_matched_by_position(expected):
    for fitted, query in (FRAME, pd.DataFrame(X)), (pd.DataFrame(X), FRAME):
        with pytest.warns(UserWarning, match="feature names"):
            probabilities = fit_classifier(fitted).predict_proba(query)
        assert_allclose(probabilities, expected.predict_proba(X), atol=1e-5)


def test_a_pipeline_of_frames_excludes_the_target():
    steps = StandardScaler(), LowRankRepresentation(rank=2)
    model = make_pipeline(*steps).set_output(transform="pandas")
    with pytest.warns(DasklrrWarning, match="'target'"):
        embedding = model.fit_transform(FRAME.assign(target=TRUTH))
    assert model[-1].n_features_in_ == 4
    assert model.get_feature_names_out().tolist() == embedding.columns.tolist()


VECTOR_FRAME = pd.DataFrame({"text": "t", "embedding": list(X), "target": TRUTH})
VECTOR_INPUTS = {
    "pandas frame": lambda: VECTOR_FRAME,
    "pandas series": lambda: VECTOR_FRAME.embedding,
    "pandas lists": lambda: pd.Series(X.tolist(), name="label"),
    "pandas text": lambda: pd.Series([str(row) for row in X.tolist()]),
    "object array": lambda: VECTOR_FRAME.embedding.to_numpy(),
    "polars Array": lambda: pl.Series(X),
    "polars List": lambda: pl.Series(X.tolist()),
    "polars frame": lambda: pl.DataFrame({"id": range(90), "embedding": X}),
    "pyarrow table": lambda: pa.Table.from_pandas(VECTOR_FRAME),
    "pyarrow chunks": lambda: pa.chunked_array([X[:40].tolist(), X[40:].tolist()]),
    "dask frame": lambda: convert_to_dask(VECTOR_FRAME),
    "dask series": lambda: convert_to_dask(VECTOR_FRAME).embedding,
}


@pytest.mark.parametrize("name", VECTOR_INPUTS)
def test_a_vector_column_is_the_feature_matrix(name, expected):
    vectors = VECTOR_INPUTS[name]()
    model = fit_classifier(vectors)
    assert_allclose(model.label_distributions_, expected.label_distributions_, atol=1e-5)
    assert_allclose(model.predict_proba(vectors), expected.predict_proba(X), atol=1e-5)


@pytest.mark.parametrize(
    ("features", "message"),
    [
        (pd.Series([*X[:-1], X[-1, :3]]), "row 89 of X has 3 values"),
        (pd.Series([*X[:-1], None]), "row 89 of X has 0 values"),
        (VECTOR_FRAME.assign(other=list(X)), "'embedding', 'other'; pass only the column"),
        (FRAME.assign(city="Oslo"), "column 'city' of X holds .*string values, not numbers; drop"),
        (FRAME.assign(a=range(90)), "column 'a' of X counts the rows"),
        (pd.DataFrame({"label": TRUTH}), "no columns other than ids and labels"),
    ],
)
def test_invalid_columns_raise_an_error_that_names_them(features, message):
    with pytest.raises(InputError, match=message):
        fit_classifier(features)


@pytest.mark.parametrize("convert", LIBRARIES)
def test_columns_of_mixed_dtypes_are_numbers(convert):
    frame = FRAME.assign(a=FRAME.a > 0, b=FRAME.b.round().astype("Int64"))
    reference = fit_classifier(frame.to_numpy(float))
    assert_allclose(fit_classifier(convert(frame)).confidence_, reference.confidence_, atol=1e-4)


@pytest.mark.parametrize("options", [{}, {"na_object": None}, {"na_object": np.nan}])
def test_empty_and_missing_variable_width_strings_are_unlabelled(options):
    y = np.array(
        ["a", "", "b", " ", options.get("na_object", "")], np.dtypes.StringDType(**options)
    )
    targets, labels = Targets.read(y, 5)
    assert (targets.classes.tolist(), labels.rows.tolist()) == (["a", "b"], [0, 2])


@pytest.mark.parametrize("marker", ["Unassigned", "unannotated", "not_labeled", "No label"])
def test_synonym_of_unknown_on_majority_of_rows_raises_in_estimator_and_pipeline(marker, tmp_path):
    y = np.where(LABELLED, TRUTH.astype(str), marker)
    FRAME.assign(label=y).to_parquet(tmp_path / "x.parquet")
    message = f"75 of the 90 samples have the label '{marker}'"
    with pytest.raises(InputError, match=message):
        fit_classifier(X, y)
    with pytest.raises(InputError, match=message):
        pipeline.label(tmp_path / "x.parquet", None, tmp_path / "r.csv")


def make_binary_matrix(n_columns):
    rng = np.random.default_rng(0)
    return rng.random((90, n_columns)) < rng.beta(1, 4, (3, n_columns))[TRUTH]


@pytest.mark.parametrize("convert", [np.asarray, sp.csr_array, da.from_array, zarr.array])
@pytest.mark.parametrize("n_columns", [12, 120])
def test_a_bool_matrix_gives_the_uint8_result(convert, n_columns):
    matrix = make_binary_matrix(n_columns)
    with warnings.catch_warnings(action="ignore", category=DasklrrWarning):
        actual, reference = (
            GraphClassifier().fit(convert(values), Y) for values in (matrix, matrix.view(np.uint8))
        )
        assert_array_equal(actual.label_distributions_, reference.label_distributions_)
        assert_array_equal(actual.predict(convert(matrix)), reference.predict(1 * matrix))


def test_a_projected_bool_matrix_gives_the_uint8_clusters():
    matrix = sp.csr_array(make_binary_matrix(3000))
    model = GraphClustering(3, scaling="projected-unit", representation="neighbors")
    assert_array_equal(model.fit_predict(matrix), model.fit_predict(matrix.astype(np.uint8)))
