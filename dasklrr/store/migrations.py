"""The types that a run store holds, each under a tag that is part of the store's format.

A class can be renamed or moved freely: its tag stays. To add, drop or rename a field, or to change
what one means, give the class a new tag and enter the old tag among the migrations.

A migration gets a node whose fields are already loaded and migrated, and returns its replacement.
Migrations chain, and none is ever removed. No other module knows of earlier releases' results.
"""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from dasklrr.config import ModelConfig
from dasklrr.diagnostics.metrics import LabellingMetrics
from dasklrr.diagnostics.outliers import PCAResidualModel
from dasklrr.graph.edges import Graph
from dasklrr.io.annotations import Annotations
from dasklrr.labels import Labels
from dasklrr.linalg.convergence import Convergence
from dasklrr.model_selection.result import SelectionResult
from dasklrr.preprocessing.features import FeatureMap, LinearMap
from dasklrr.preprocessing.kernels import Nystrom
from dasklrr.preprocessing.pca import PCATransform
from dasklrr.preprocessing.projection import SparseProjection
from dasklrr.preprocessing.scaling import Scaling
from dasklrr.representation.coefficients import LowRankFactors, SparseCoefficients, SpectralFilter
from dasklrr.representation.result import Embedder, Representation, RepresentationFit
from dasklrr.semi_supervised.ensemble.kernel_ridge import InductiveModel
from dasklrr.semi_supervised.joint import EmbeddingAugmenter
from dasklrr.store.dataset import StoredDataset
from dasklrr.store.schema import Node, Schema, get_field_names, migrate_node
from dasklrr.types import Array
from dasklrr.workflow.clustering import ClusteringResult
from dasklrr.workflow.prediction import (
    NoveltyModel,
    Predictor,
    find_probe_distances,
    score_distances,
)
from dasklrr.workflow.propagation import LabellingResult

_NO_ROWS = np.empty(0, np.int64)


def _migrate_regression(node: Node) -> Node:
    """Express the scaling and offset of release 0.1.0's kernel regression as linear maps."""
    n_features, offset = node["kernel"].landmarks.shape[1], -node["point"]
    identity = LinearMap(sp.eye_array(n_features, format="csr"), np.zeros(n_features))
    return migrate_node(
        node,
        "InductiveModel",
        {"scaling": None, "point": None},
        pca=PCATransform(node["scaling"], identity, unit=False),
        linear=LinearMap(np.zeros((n_features, len(offset))), offset),
    )


def _migrate_selection(node: Node) -> Node:
    """Replace a selection's `evidence` dictionary by fields."""
    evidence = node["evidence"]
    return migrate_node(
        node,
        "SelectionResult",
        {"recipe": "config", "least_rank": "min_rank", "evidence": None},
        description=evidence.get("chosen", ""),
        reason=evidence.get("reason", ""),
        candidates=evidence.get("candidates", []),
    )


def _migrate_first_labelling(node: Node) -> Node:
    """Complete a labelling of release 0.1.0. Metrics that it did not measure are None or NaN."""
    evidence = node["evidence"]
    recalls = ", ".join("-" if r is None else f"{r:.0%}" for r in evidence["per_class"])
    evidence = {"weights": {}, "sizes": [], "n_unfamiliar": 0, "missing_groups": []} | evidence
    evidence["per_class"] = [None] * len(evidence["per_class"])
    evidence["notes"] = [
        *evidence["notes"],
        f"Held-out recall of the classes, in order: {recalls}.",
    ]
    novelty = node["outliers"].map(np.full_like, np.nan)
    return migrate_node(node, "Labelling.2", evidence=evidence, novelty=novelty)


def _migrate_labelling(node: Node) -> Node:
    """Replace a labelling's `evidence` dictionary by `LabellingMetrics`."""
    values = {name: node["evidence"].get(name) for name in get_field_names(LabellingMetrics)}
    metrics = LabellingMetrics(**values)
    return migrate_node(
        node, "LabellingResult", {"evidence": None}, metrics=metrics, zero_rows=_NO_ROWS
    )


@dataclass(frozen=True)
class _AnchorDistanceNovelty:
    """Novelty by the distance to the nearest anchor, for predictors stored without a model.

    `reference_distances` are those of some anchors to their nearest distinct anchors.
    """

    reference_distances: Array | None
    novelty_precision: float = 0.0

    def __call__(self, block: Array, keys: Array, weights: Array, squares: Array) -> Array:
        if self.reference_distances is None:
            return np.zeros(len(block), np.float32)
        return score_distances(np.sqrt(squares[:, 0]), self.reference_distances)


def _migrate_predictor(node: Node) -> Node:
    """Rename a predictor's fields, and give one that has no novelty model a stand-in."""
    renames = {
        "recipe": "config",
        "metric": "augmenter",
        "familiar_distance": "max_squared_distance",
        "factor": "inverse_temperature",
        "strangeness": "novelty_model",
    }
    node = migrate_node(node, "Predictor.3", renames)
    if node["novelty_model"] is None:
        distances, config = None, node["config"]
        if node["probabilities"].dtype == bool:  # a clustering's memberships
            squares = find_probe_distances(node["anchors"], config.n_neighbors, config.antipodal)
            smallest = np.where(squares > 0, squares, np.inf).min(axis=1)
            distances = np.sqrt(np.where(np.isfinite(smallest), smallest, 0))
        node["novelty_model"] = _AnchorDistanceNovelty(distances)
    return node


SCHEMA = Schema(
    types={
        "Answers": Annotations,
        "Basis.2": PCATransform,
        "SelectionResult": SelectionResult,
        "Clustering.2": ClusteringResult,
        "Convergence": Convergence,
        "Data.2": StoredDataset,
        "Embedder": Embedder,
        "Factors": LowRankFactors,
        "FeatureMap": FeatureMap,
        "Filter": SpectralFilter,
        "Fit": RepresentationFit,
        "Graph.2": Graph,
        "LabellingResult": LabellingResult,
        "LabellingMetrics": LabellingMetrics,
        "Labels": Labels,
        "LinearMap": LinearMap,
        "EmbeddingAugmenter": EmbeddingAugmenter,
        "Nystrom": Nystrom,
        "PCAResidualModel": PCAResidualModel,
        "Predictor.3": Predictor,
        "Projection": SparseProjection,
        "Recipe.2": ModelConfig,
        "InductiveModel": InductiveModel,
        "Representation": Representation,
        "Scaling.3": Scaling,
        "Sparse": SparseCoefficients,
        "NoveltyModel": NoveltyModel,
    },
    migrations={
        "Basis": lambda node: migrate_node(node, "Basis.2", {"whiten": "axes"}, unit=False),
        "Choice": lambda node: migrate_node(
            node, "Choice.2", {"luck": None, "gain": None}, fallback=None, least_rank=0
        ),
        "Choice.2": _migrate_selection,
        "Clustering": lambda node: migrate_node(node, "Clustering.2", zero_rows=_NO_ROWS),
        "Data": lambda node: migrate_node(node, "Data.2", shown_names=[], shown=[]),
        "Graph": lambda node: migrate_node(node, "Graph.2", {"reach": "kth_neighbor_distance"}),
        "Labelling": _migrate_first_labelling,
        "Labelling.2": _migrate_labelling,
        "Metric": lambda node: migrate_node(node, "EmbeddingAugmenter", {"basis": "pca"}),
        "NamedLabels": lambda node: migrate_node(
            node, "Answers", outside=_NO_ROWS, skipped=_NO_ROWS
        ),
        "Plane": lambda node: migrate_node(
            node, "PCAResidualModel", {"spread": "scale", "usual": "reference_residuals"}
        ),
        "Predictor": lambda node: migrate_node(node, "Predictor.2", floor=None, strangeness=None),
        "Predictor.2": _migrate_predictor,
        "Recipe": lambda node: migrate_node(node, "Recipe.2", refine=False),
        "Regression": _migrate_regression,
        "Regression.2": lambda node: migrate_node(
            node, "InductiveModel", {"basis": "pca", "point": None}
        ),
        "Scaling": lambda node: migrate_node(
            node, "Scaling.2", radius=None, mean=None, limits=None
        ),
        "Scaling.2": lambda node: migrate_node(
            node, "Scaling.3", {"spread": "scale"}, zero_is_missing=False
        ),
        "Strangeness": lambda node: migrate_node(
            node, "NoveltyModel", {"truly": "novelty_precision", "plane": "residual_model"}
        ),
    },
)
