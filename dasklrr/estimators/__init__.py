"""The scikit-learn interface: estimators and functions on arrays, frames and AnnData."""

from dasklrr.estimators.classifier import GraphClassifier
from dasklrr.estimators.clustering import GraphClustering
from dasklrr.estimators.cold_start import suggest
from dasklrr.estimators.propagation import propagate
from dasklrr.estimators.representation import LowRankRepresentation

__all__ = ["GraphClassifier", "GraphClustering", "LowRankRepresentation", "propagate", "suggest"]
