"""The generated constructors: signatures, docstrings and static types."""

import inspect
import json
import pickle
import shutil
import subprocess
import sys
from dataclasses import FrozenInstanceError, fields, is_dataclass
from pathlib import Path

import numpy as np
import pytest
from dask.tokenize import tokenize
from sklearn.base import clone

import dasklrr
from dasklrr import GraphClassifier, GraphClustering, LowRankRepresentation
from dasklrr.config import ModelConfig
from dasklrr.errors import InputError

ESTIMATOR_TYPES = [GraphClassifier, GraphClustering, LowRankRepresentation]


@pytest.mark.parametrize("estimator_type", ESTIMATOR_TYPES)
def test_every_setting_is_an_annotated_and_documented_parameter(estimator_type):
    parameters = inspect.signature(estimator_type).parameters
    settings = {f.name for f in fields(ModelConfig)}
    if estimator_type is LowRankRepresentation:
        settings = set(ModelConfig().get_stage_settings("represent"))
    common = {"normalize", "random_state", "verbose"}
    assert parameters.keys() - {"n_clusters", "resolution"} == settings - {"seed"} | common
    first, *remaining = parameters.values()
    assert first.kind is first.POSITIONAL_OR_KEYWORD
    assert all(parameter.kind is parameter.KEYWORD_ONLY for parameter in remaining)
    assert all(estimator_type.__doc__.count(f"\n{name} : ") == 1 for name in parameters)
    assert (parameters["kernel"].annotation, parameters["kernel"].default) == (str | None, None)


@pytest.mark.parametrize("estimator_type", ESTIMATOR_TYPES)
def test_unknown_keyword_raises_input_error_with_closest_name(estimator_type):
    with pytest.raises(InputError, match="unknown setting 'kernal'; try 'kernel'"):
        estimator_type(kernal="linear")


def test_parameters_survive_clone_and_pickle():
    model = GraphClustering(3, n_neighbors=5, verbose=True)
    for copy in clone(model), pickle.loads(pickle.dumps(model)):
        assert repr(copy) == "GraphClustering(n_clusters=3, n_neighbors=5, verbose=True)"


def test_dask_distinguishes_fits_with_equal_parameters():
    X = np.random.default_rng(0).normal(size=(2, 20, 3))
    first, second = (LowRankRepresentation(0.5).fit(features) for features in X)
    assert not is_dataclass(first)
    assert tokenize(first) != tokenize(second)


def test_config_is_immutable_and_hashable():
    assert len({ModelConfig(), ModelConfig(), ModelConfig(rank=3)}) == 2
    with pytest.raises(FrozenInstanceError):
        ModelConfig().rank = 3


@pytest.mark.skipif(not shutil.which("pyright"), reason="pyright is not installed")
def test_pyright_rejects_misspelt_keywords_and_wrong_types(tmp_path):
    valid = [
        "from dasklrr import GraphClassifier, GraphClustering, LowRankRepresentation",
        "GraphClassifier(LowRankRepresentation(0.1, affine=True), n_neighbors=None, verbose=True)",
        "GraphClustering('auto', resolution=2, representation='lrr', random_state=None)",
    ]
    invalid = [
        "GraphClassifier(n_neighbours=3)",
        "GraphClassifier('lrr', 'cosine')",
        "GraphClustering(n_neighbors='many')",
        "LowRankRepresentation(n_neighbors=3)",
    ]
    (tmp_path / "usage.py").write_text("\n".join(valid + invalid))
    root = Path(dasklrr.__file__).parents[1]
    config = {"extraPaths": [str(root)], "useLibraryCodeForTypes": False}
    (tmp_path / "pyrightconfig.json").write_text(json.dumps(config))
    argv = ["pyright", "--outputjson", "--pythonpath", sys.executable]
    output = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True).stdout
    lines = {item["range"]["start"]["line"] for item in json.loads(output)["generalDiagnostics"]}
    assert lines == set(range(len(valid), len(valid + invalid)))
