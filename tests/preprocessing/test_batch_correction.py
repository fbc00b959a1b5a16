"""Batch correction by mutual nearest neighbours (MNN)."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import adjusted_rand_score

from dasklrr import GraphClassifier, GraphClustering, pipeline
from dasklrr.blocks import as_row_blocks
from dasklrr.errors import DasklrrWarning, InputError
from dasklrr.preprocessing.batch_correction import Batches, correct_batch_effects, estimate_shift

RNG = np.random.default_rng(0)
# The batches differ in composition, and the second lacks a class.
TRUTH = np.repeat([0, 1, 2, 3, 0, 1, 2, 1, 2, 3], [50, 50, 50, 50, 90, 20, 20, 20, 20, 60])
BATCH = np.repeat([0, 1, 2], [200, 130, 100])
CENTERS = 2 * RNG.normal(size=(4, 20))
CLEAN = CENTERS[TRUTH] + RNG.normal(size=(430, 20))
SHIFTS = RNG.normal(size=(3, 20)) + CENTERS[:3]  # which moves one class onto another
X, Y = CLEAN + SHIFTS[BATCH], np.where(BATCH == 0, TRUTH, -1)
FAST_SETTINGS = {"representation": "neighbors", "refine": True}


def test_mnn_shift_is_more_accurate_than_mean_difference():
    query, reference = (X[np.equal(BATCH, b)].astype(np.float32) for b in (1, 0))
    estimate, expected = estimate_shift(query, reference), SHIFTS[1] - SHIFTS[0]
    mean_difference = query.mean(axis=0) - reference.mean(axis=0)
    assert np.linalg.norm(estimate - expected) < np.linalg.norm(mean_difference - expected) / 3


def test_labels_propagate_across_batches_from_arrays_and_files(tmp_path):
    with pytest.warns(DasklrrWarning, match="no label is in the batch '1', '2'"):
        model = GraphClassifier(**FAST_SETTINGS).fit(X, Y, batch=BATCH)
    assert np.mean(model.transduction_ == TRUTH) > 0.99
    with pytest.raises(InputError, match="fit again"):
        model.predict(X)

    data, out = tmp_path / "cells.csv", tmp_path / "out.csv"
    table = pd.DataFrame(X).add_prefix("pc").assign(label=np.where(Y < 0, "", Y.astype(str)))
    for batch, is_accurate in (0, False), (BATCH, True):  # the second run must not reuse the first
        table.assign(donor=batch).to_csv(data, index=False)
        pipeline.label(data, None, out, batch="donor", **FAST_SETTINGS)
        assert (np.mean(pd.read_csv(out).label == TRUTH) > 0.99) == is_accurate
    with pytest.raises(InputError, match="fit again"):
        pipeline.predict(data, tmp_path / "out.zarr", tmp_path / "new.csv")


def test_clusters_span_batches():
    clusters = GraphClustering(4, representation="neighbors").fit_predict(X, batch=BATCH)
    assert adjusted_rand_score(TRUTH, clusters) > 0.98


def test_small_batch_is_not_corrected_and_warns():
    with pytest.warns(DasklrrWarning, match="are not corrected: 'b'"):
        corrected = correct_batch_effects(
            as_row_blocks(X), Batches(1 * (np.arange(430) < 3), ["a", "b"])
        )
    uncorrected = correct_batch_effects(as_row_blocks(X), Batches(0 * BATCH, ["a"]))
    assert np.array_equal(corrected.gather(), uncorrected.gather())


def test_correction_without_scaling_preserves_knn_graph():
    rows, model = X * np.geomspace(1, 100, 20), GraphClustering(2, normalize=False)
    model.set_params(representation="neighbors", affinity="euclidean")
    expected = model.fit(rows).graph_
    assert abs(model.fit(rows, batch=0 * BATCH).graph_ - expected).sum() < 0.01 * expected.sum()


@pytest.mark.parametrize(
    ("batch", "message"),
    [(BATCH[1:], "each of 430 rows"), (np.where(BATCH == 2, np.nan, 1), "100 rows have no batch")],
)
def test_invalid_batch_argument_raises_input_error(batch, message):
    with pytest.raises(InputError, match=message):
        GraphClassifier().fit(X, Y, batch=batch)
