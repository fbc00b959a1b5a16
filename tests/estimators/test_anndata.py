"""AnnData objects as input."""

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import dasklrr
from dasklrr import GraphClassifier, GraphClustering
from dasklrr.errors import InputError

TYPES = np.array(["B", "NK", "T"])[np.arange(150) % 3]


def make_estimator(estimator_type=GraphClassifier, **settings):
    return estimator_type(representation="neighbors", **settings)


@pytest.fixture
def cells():
    rng = np.random.default_rng(0)
    counts = rng.poisson(rng.gamma(1, 2, (3, 40))[np.arange(150) % 3]).astype(np.float32)
    cells = anndata.AnnData(sp.csr_matrix(counts))
    cells.var_names = [f"gene{i}" for i in range(40)]
    cells.obs["type"] = pd.Categorical(np.where(np.arange(150) < 15, TYPES, None))
    return cells


def test_anndata_gives_the_same_result_as_its_arrays(cells, tmp_path):
    expected = make_estimator().fit(cells.X, cells.obs["type"].to_numpy())
    assert (expected.transduction_ == TYPES).all()
    cells.write_h5ad(tmp_path / "cells.h5ad")
    for data in cells, cells[:], anndata.read_h5ad(tmp_path / "cells.h5ad", backed="r"):
        model = make_estimator().fit(data, "type")
        assert np.array_equal(model.label_distributions_, expected.label_distributions_)
        assert model.score(data, "type") == 1
    assert np.array_equal(dasklrr.suggest(cells, 5), dasklrr.suggest(cells.X, 5))
    guided = make_estimator(GraphClustering, n_clusters=3).fit_predict(cells, "type")
    assert np.array_equal(guided, np.arange(150) % 3)


def test_genes_are_matched_by_name(cells):
    model = make_estimator().fit(cells, "type")
    assert np.array_equal(model.predict_proba(cells[:, ::-1]), model.predict_proba(cells.X))
    with pytest.raises(InputError, match="lacks 'gene0'"):
        model.predict(cells[:, 1:])


@pytest.mark.filterwarnings("ignore:X .* feature names")
def test_genes_and_frame_columns_are_matched_by_name(cells):
    for fitted, new in (cells, cells[:, ::-1].to_df()), (cells.to_df(), cells[:, ::-1]):
        assert (make_estimator().fit(fitted, cells.obs["type"]).predict(new) == TYPES).all()


def test_precomputed_graph_is_read_from_obsp(cells):
    model = GraphClassifier(affinity="precomputed")
    with pytest.raises(InputError, match="connectivities"):
        model.fit(cells, "type")
    cells.obsp["connectivities"] = sp.csr_matrix(TYPES[:, None] == TYPES)
    assert (model.fit(cells, "type").transduction_ == TYPES).all()


def test_missing_column_or_matrix_raises_input_error(cells):
    with pytest.raises(InputError, match="'kind' is not a column of obs, which has 'type'"):
        make_estimator().fit(cells, "kind")
    with pytest.raises(InputError, match="needs an AnnData"):
        make_estimator().fit(cells.X, "type")
    with pytest.raises(InputError, match="has no X"):
        make_estimator().fit(anndata.AnnData(obs=cells.obs), "type")
