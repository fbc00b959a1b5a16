import numpy as np

from dasklrr.blocks import as_row_blocks
from dasklrr.diagnostics.outliers import PCAResidualModel, compute_outlier_scores
from dasklrr.preprocessing.scaling import Scaling
from tests.support.synthetic import make_subspaces

RAW = Scaling("none", "float32")


def test_either_measure_flags_a_row_at_any_scale():
    X = make_subspaces(500, 40, n_classes=2)[0]
    errors = np.random.default_rng(0).uniform(0.1, 0.2, 500)
    X[7], errors[11] = np.random.default_rng(1).normal(0, 0.2, 40), 2
    scores, scaled = (
        compute_outlier_scores(
            as_row_blocks(X * scale, 64),
            PCAResidualModel.fit(X * scale, RAW, 0),
            as_row_blocks(errors, 100),
            RAW,
            0,
        ).gather()
        for scale in (1, 1e6)
    )
    assert set(np.argsort(scores)[-2:]) == {7, 11}
    np.testing.assert_allclose(scores, scaled, atol=1e-2)
