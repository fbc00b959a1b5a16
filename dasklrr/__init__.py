"""Label or cluster feature vectors on graphs learned by low-rank representation."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dasklrr.estimators import (
        GraphClassifier,
        GraphClustering,
        LowRankRepresentation,
        propagate,
        suggest,
    )

__version__ = "0.3.0.dev0"
__all__ = ["GraphClassifier", "GraphClustering", "LowRankRepresentation", "propagate", "suggest"]


def __getattr__(name: str) -> Any:
    """Import the estimators on first use: the command line does not need scikit-learn."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("dasklrr.estimators"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
