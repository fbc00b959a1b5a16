"""Batch correction by mutual nearest neighbours (MNN), so that edges and labels cross batches.

An MNN pair is two rows of different batches that are among each other's nearest neighbours; they
are assumed to be of one population. Each batch is corrected by a global shift, the mean difference
of its MNN pairs, and then by a local shift, the smoothed residual difference of the nearby pairs.
A population that occurs in only one batch forms few pairs, so the batches may differ in
composition. No label is used.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from dasklrr.blocks import RowBlocks, broadcast_value, sample_indices
from dasklrr.blocks.selection import delete_rows, insert_rows
from dasklrr.config import ModelConfig
from dasklrr.errors import DasklrrWarning, InputError, LimitError
from dasklrr.io.arrow import format_truncated_list
from dasklrr.labels import Labels
from dasklrr.neighbors import find_exact_neighbors
from dasklrr.neighbors.quantizer import group_indices_by_label
from dasklrr.preprocessing.default_scaling import infer_default_scaling
from dasklrr.preprocessing.pca import MAX_COMPONENTS, PCATransform
from dasklrr.preprocessing.sampling import sample_raw_rows
from dasklrr.types import Array

MAX_BATCHES = 1000
# Smaller batches are not corrected.
MIN_BATCH_ROWS = 20
# Shifts are estimated on at most this many rows of each batch, and of all batches together.
BATCH_SAMPLE_SIZE, TOTAL_SAMPLE_SIZE = 2000, 50_000
MNN_NEIGHBORS = 5
SHIFT_ITERATIONS = 8
SMOOTHING_NEIGHBORS = 15
# A local shift is halved where the count of nearby MNN pairs is this fraction of the mean count.
LOCAL_SHRINKAGE = 0.5
BATCH_PREDICTION_ERROR = (
    "a model fitted with batch correction cannot predict, because the batch effect of new rows is "
    "unknown; add them to the data, unlabelled and with their batch, and fit again"
)


@dataclass(frozen=True)
class Batches:
    """The batch of each row.

    Parameters
    ----------
    codes : ndarray of shape (n_rows,)
        Each row's index into `names`.
    names : sequence of str
        The distinct batch names.

    Raises
    ------
    InputError
        If a name is empty, which denotes a missing batch.
    LimitError
        If there are more than `MAX_BATCHES` names.
    """

    codes: Array
    names: Sequence[str]

    def __post_init__(self) -> None:
        if "" in self.names:
            rows = np.flatnonzero(self.codes == self.names.index(""))
            raise InputError(
                f"{len(rows):,} rows have no batch, the first being row {rows[0]}; "
                "assign a batch to every row"
            )
        if len(self.names) > MAX_BATCHES:
            raise LimitError(
                f"there are {len(self.names):,} batches and the limit is {MAX_BATCHES:,}; "
                "check that the batch column holds batch names, not row ids"
            )

    def warn_if_unlabelled(self, labels: Labels | None) -> None:
        """Warn about batches without `labels`, whose accuracy cross-validation cannot measure."""
        if not labels:
            return
        unlabelled = np.setdiff1d(range(len(self.names)), self.codes[labels.rows])
        if len(unlabelled):
            names = format_truncated_list([self.names[code] for code in unlabelled])
            message = (
                f"no label is in the batch {names}, so the estimate and the confidence may be "
                "too high there; an audit measures them"
            )
            warnings.warn(message, DasklrrWarning, stacklevel=3)


class BatchCorrection(NamedTuple):
    """Sampled rows of one batch, and the shift to subtract from each."""

    sample: Array
    shifts: Array


def correct_batch_effects(
    X: RowBlocks[Array], batches: Batches, scaled: bool = True, seed: int = 0
) -> RowBlocks[Array]:
    """Project the rows on their principal components and remove batch effects by MNN.

    Parameters
    ----------
    X : RowBlocks of shape (n_rows, n_features)
        Raw rows.
    batches : Batches
        The batch of each row. Batches of fewer than `MIN_BATCH_ROWS` rows are not corrected.
    scaled : bool
        Whether to apply the default scaling before PCA.
    seed : int
        Seed of the row samples.

    Returns
    -------
    RowBlocks of shape (n_rows, n_components)
        Corrected float32 coordinates. Zero vectors that denote missing data stay zero.
    """
    sample = sample_raw_rows(X, seed)
    # L2 normalisation would turn a constant shift into a different one for each row.
    scaling = infer_default_scaling(sample) if scaled else "none"
    config = ModelConfig(scaling=scaling.removesuffix("-unit"), seed=seed)
    pca = replace(PCATransform.fit(sample, config, MAX_COMPONENTS), unit=False)
    points, missing = X.map_broadcast(pca), X.map(pca.scaling.is_missing)
    points, zero_rows = points.map_reduce(_collect_zero_rows, missing, X.get_row_ranges())
    if not len(zero_rows := np.concatenate(zero_rows)):
        return _remove_shifts(points, batches, seed)
    batches = replace(batches, codes=np.delete(batches.codes, zero_rows))
    corrected = _remove_shifts(delete_rows(points, zero_rows), batches, seed)
    return insert_rows(corrected, zero_rows, 0, X.bounds)


def _collect_zero_rows(points: Array, missing: Array, span: range) -> tuple[Array, list[Array]]:
    return points, [span.start + np.flatnonzero(missing)]


def _remove_shifts(points: RowBlocks[Array], batches: Batches, seed: int) -> RowBlocks[Array]:
    codes = points.with_blocks([batches.codes[span.start : span.stop] for span in points.spans])
    corrections = broadcast_value(_fit_corrections(points, batches, seed))
    return points.map(_apply_corrections, codes, corrections).persist()


def _apply_corrections(
    points: Array, codes: Array, corrections: dict[int, BatchCorrection]
) -> Array:
    """Subtract from each of `points` the shift of the nearest sampled row of its batch."""
    points = points.copy()
    for code, rows in group_indices_by_label(codes):
        if code in corrections:
            sample, shifts = corrections[code]
            points[rows] -= shifts[find_exact_neighbors(points[rows], sample, 1)[0][:, 0]]
    return points


def _fit_corrections(
    points: RowBlocks[Array], batches: Batches, seed: int
) -> dict[int, BatchCorrection]:
    """Return the corrections by batch code.

    The largest batch is the first reference. The others, in decreasing size, are aligned with the
    reference and merged into it.
    """
    groups = sorted(group_indices_by_label(batches.codes), key=lambda group: -len(group[1]))
    sample_size = min(BATCH_SAMPLE_SIZE, TOTAL_SAMPLE_SIZE // len(groups))
    indices = [rows[sample_indices(len(rows), sample_size, seed)] for _, rows in groups]
    ends = np.cumsum([len(rows) for rows in indices])
    merged, *samples = np.split(points.take(np.concatenate(indices)), ends)
    corrections, skipped = {}, []
    for (code, _), sample in zip(groups[1:], samples, strict=False):
        if len(sample) < MIN_BATCH_ROWS:
            skipped.append(batches.names[code])
            continue
        reference = merged[sample_indices(len(merged), BATCH_SAMPLE_SIZE, seed)]
        shift = estimate_shift(sample, reference)
        shifts = shift + _estimate_local_shifts(sample - shift, reference)
        corrections[code], merged = BatchCorrection(sample, shifts), np.r_[merged, sample - shifts]
    if skipped:
        names = format_truncated_list(skipped)
        message = f"batches of fewer than {MIN_BATCH_ROWS} rows are not corrected: {names}"
        warnings.warn(message, DasklrrWarning, stacklevel=2)
    return corrections


def estimate_shift(points: Array, reference: Array) -> Array:
    """Return the mean difference between `points` and their MNNs in `reference`.

    The optimisation is local, so it is run from two initial shifts: zero, which fails for a large
    shift, and the difference of the means, which fails if the compositions differ. The result with
    more MNN pairs is returned.
    """
    difference = points.mean(axis=0) - reference.mean(axis=0)
    results = [_refine_shift(points, reference, start) for start in (0 * difference, difference)]
    return max(results, key=lambda result: result[1])[0]


def _refine_shift(points: Array, reference: Array, shift: Array) -> tuple[Array, int]:
    """Alternate MNN matching and updating `shift`; return it and the number of pairs."""
    for _ in range(SHIFT_ITERATIONS):
        rows, matches = _find_mnn_pairs(points - shift, reference)
        shift = (points[rows] - reference[matches]).mean(axis=0)
    return shift, len(rows)


def _estimate_local_shifts(points: Array, reference: Array) -> Array:
    """Return each point's mean difference over the MNN pairs within two hops in the k-NN graph.

    The mean is shrunk towards zero where the pairs are few.
    """
    n, (rows, matches) = len(points), _find_mnn_pairs(points, reference)
    neighbors = find_exact_neighbors(points, points, SMOOTHING_NEIGHBORS)[0].ravel()
    indptr = SMOOTHING_NEIGHBORS * np.arange(n + 1)
    adjacency = sp.csr_array((np.ones(len(neighbors)), neighbors, indptr), (n, n))
    weights = (adjacency @ adjacency)[:, rows]
    counts = weights.sum(axis=1)[:, None]
    differences = weights @ (points[rows] - reference[matches])
    return (differences / (counts + LOCAL_SHRINKAGE * counts.mean())).astype(np.float32)


def _find_mnn_pairs(points: Array, reference: Array) -> tuple[Array, Array]:
    """Return the indices into `points` and into `reference` of the mutual nearest neighbours."""
    forward = find_exact_neighbors(points, reference, MNN_NEIGHBORS)[0]
    reverse = find_exact_neighbors(reference, points, MNN_NEIGHBORS)[0]
    is_mutual = (reverse[forward] == np.arange(len(points))[:, None, None]).any(axis=2)
    return np.nonzero(is_mutual)[0], forward[is_mutual]
