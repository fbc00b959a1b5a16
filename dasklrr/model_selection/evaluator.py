"""Parallel evaluation of candidate models on a sample, in this process."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace

import numpy as np

from dasklrr.blocks import (
    IterationCallback,
    as_row_blocks,
    map_parallel,
    use_callback,
    use_local_executor,
)
from dasklrr.config import ModelConfig
from dasklrr.errors import InputError
from dasklrr.graph.affinities import as_points
from dasklrr.linalg.svd import compute_truncated_svd
from dasklrr.model_selection.result import CandidateScore, SelectionResult
from dasklrr.model_selection.sample import SelectionSample
from dasklrr.preprocessing.features import fit_features
from dasklrr.preprocessing.pca import MAX_COMPONENTS
from dasklrr.types import Array


@contextmanager
def use_sample_executor() -> Iterator[None]:
    """Run passes in this process, without progress or checkpoints: for work on a sample."""
    with use_local_executor(), use_callback(IterationCallback()):
        yield


class CandidateEvaluator[R]:
    """Scores candidate configurations on `sample`, whose `default_config` is the one to beat.

    `results` holds `scorer(points, config)` for each candidate, unless that is None.
    """

    def __init__(
        self,
        sample: SelectionSample,
        default_config: ModelConfig,
        scorer: Callable[[Array, ModelConfig], R | None],
    ) -> None:
        self.default_config, self.scorer = default_config, scorer
        self.embedder = SampleEmbedder(sample.X)
        self.results: dict[ModelConfig, R] = {}
        self._ranks: dict[ModelConfig, int] = {}

    def evaluate_candidates(self, configs: list[ModelConfig]) -> None:
        """Add the results of those `configs` that have not been evaluated yet."""
        calls: list[tuple[Array, ModelConfig]] = []
        with use_sample_executor():
            for config in configs:
                with suppress(InputError):  # the scaling maps all rows to one point
                    if config not in self._ranks and (points := self.embedder(config)).size:
                        self._ranks[config] = points.shape[1]
                        calls.append((points, config))
            for (_, config), result in zip(calls, map_parallel(self.scorer, calls), strict=True):
                if result is not None:
                    self.results[config] = result

    def select_best(
        self, scores: Mapping[ModelConfig, CandidateScore], reason: str
    ) -> SelectionResult:
        """Return the candidate with the lowest loss in `scores`, selected for this `reason`.

        A low-rank model falls back to the default if all rows give under a quarter of its rank.
        """
        best, *others = sorted(scores, key=lambda config: scores[config]["loss"])
        selection = SelectionResult.from_config(best, reason, [scores[c] for c in (best, *others)])
        if best.rank and not self.default_config.rank:
            return replace(selection, fallback=self.default_config, min_rank=self._ranks[best] // 4)
        return selection


class SampleEmbedder:
    """Embeds the raw rows `sample` under any configuration. One SVD serves all ranks.

    For the squared error, LRR of rank r has the embedding U_r sqrt(1 - s_(r+1)^2 / s^2). That
    approximates the solution under the l2,1 error well enough to compare candidates.
    """

    def __init__(self, sample: Array) -> None:
        with use_local_executor():
            self.rows = as_row_blocks(sample, len(sample))
        self._svd_cache: dict[tuple[str, str], tuple[Array, Array]] = {}

    def __call__(self, config: ModelConfig) -> Array:
        """Return the points, of shape (n_samples, rank), whose neighbours `config` links."""
        rank, key = config.rank or config.directions, (config.model, config.scaling)
        if config.scaling.startswith("robust"):  # other scalings are recentred for "neighbors"
            key = (config.model.replace("neighbors", "lrr"), config.scaling)
        if key not in self._svd_cache:
            F = fit_features(self.rows, replace(config, directions=None))(self.rows.gather())
            F = F - F.mean(axis=0) * config.affine
            max_rank = max(rank or F.shape[1], MAX_COMPONENTS) + 1
            s, V = compute_truncated_svd(as_row_blocks(F, len(F)), max_rank, seed=config.seed)
            self._svd_cache[key] = F @ V.astype(F.dtype), s
        components, s = self._svd_cache[key]
        if config.model == "neighbors":
            return as_points(components[:, :rank], config)
        assert rank is not None
        threshold, s = s[rank] if rank < len(s) else 0, s[:rank]
        return as_points(components[:, :rank] * (np.sqrt(1 - (threshold / s) ** 2) / s), config)
