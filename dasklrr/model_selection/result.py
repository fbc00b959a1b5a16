"""The result of model selection, and its description for people."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NotRequired, Self, TypedDict

from dasklrr.config import ModelConfig
from dasklrr.types import Json

_MODEL_DESCRIPTIONS = {
    "neighbors": "nearest neighbours",
    "heat": "nearest neighbours with heat weights",
}
_SCALING_DESCRIPTIONS = {
    "none": "raw rows",
    "unit": "rows of length 1",
    "root": "square roots",
    "standard": "standardised columns",
    "robust": "centred rows",
    "robust-unit": "centred rows of length 1",
    "robust-root": "centred square roots",
    "projected-unit": "projected square roots",
}


class CandidateScore(TypedDict):
    """A candidate's result on the selection sample. Only a clustering has a normalised `cut`."""

    name: str
    loss: float
    accuracy: float | None
    cut: NotRequired[float]


@dataclass(frozen=True)
class SelectionResult:
    """The complete configuration of a job, and why it was selected.

    Attributes
    ----------
    config : ModelConfig
    description, reason : str
        The model and the reason for it, for people. Empty if there was no selection.
    candidates : list of CandidateScore
        The candidates that were evaluated, the best first.
    fallback : ModelConfig or None
        Replaces `config` if that, fitted on all rows, has a rank below `min_rank`.
    min_rank : int
    """

    config: ModelConfig
    description: str = ""
    reason: str = ""
    candidates: list[CandidateScore] = field(default_factory=list)
    fallback: ModelConfig | None = None
    min_rank: int = 0

    @classmethod
    def from_config(
        cls, config: ModelConfig, reason: str, candidates: Sequence[CandidateScore] = ()
    ) -> Self:
        """Return the selection of `config`, for this `reason`, among `candidates`."""
        return cls(config, describe_config(config), reason, list(candidates))

    def use_fallback(self) -> Self:
        """Return the selection of `fallback`."""
        assert self.fallback is not None
        reason = f"On all rows, {self.description} collapsed, so the usual model is used."
        return self.from_config(self.fallback, reason)

    def to_json(self) -> Json:
        """Return the selection under its public keys, as in `choice_` and a job's summary."""
        return {
            "chosen": self.description,
            "reason": self.reason,
            "settings": get_reproducing_settings(self.config),
            "candidates": self.candidates,
        }


def describe_config(config: ModelConfig) -> str:
    """Return a short description of the graph that `config` builds."""
    if config.affinity == "precomputed":
        return "the given graph"
    model = _MODEL_DESCRIPTIONS.get(config.representation, config.representation.upper())
    rank = f" of rank {config.rank}" if config.rank else ""
    extras = ", opposite rows alike" * config.antipodal + ", relearnt jointly" * (config.joint > 0)
    scaling = _SCALING_DESCRIPTIONS[config.scaling]
    return f"{model}{rank} on {scaling}, {config.n_neighbors} links a row{extras}"


def get_reproducing_settings(config: ModelConfig) -> dict[str, Any]:
    """Return the settings with which a user reproduces `config` without model selection."""
    changed = [f.name for f in fields(config) if getattr(config, f.name) != f.default]
    return {name: getattr(config, name) for name in ("representation", "scaling", *changed)}
