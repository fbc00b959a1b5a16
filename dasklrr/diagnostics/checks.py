"""Post-fit checks that warn of a degenerate graph or labelling."""

import warnings

import numpy as np

from dasklrr.blocks import RowBlocks
from dasklrr.config import ModelConfig
from dasklrr.diagnostics.metrics import LabellingMetrics
from dasklrr.errors import DasklrrWarning
from dasklrr.graph.edges import Graph
from dasklrr.labels import Labels
from dasklrr.representation.result import RepresentationFit
from dasklrr.types import Array

RECALL_TOLERANCE = 0.15
DISTINCT_SAMPLE_SIZE = 1000


def emit_warnings(messages: list[str]) -> None:
    for message in messages:
        warnings.warn(message, DasklrrWarning, stacklevel=4)


def check_graph(
    X: RowBlocks[Array], config: ModelConfig, fit: RepresentationFit, graph: Graph
) -> list[str]:
    """Return warnings of a collapsed rank, collapsed points or low search recall in `graph`."""
    messages, name = [], config.representation
    rank = config.rank
    if rank and fit.rank is not None and fit.rank <= min(2, rank / 4, X.n_columns / 4):
        messages.append(
            f"{name} found rank {fit.rank} where {config.rank} was asked for: the rows have no "
            "more directions that stand out; try representation=neighbors"
        )
    if 2 * len(graph.targets) < len(X):
        n_distinct = len(np.unique(X.sample(DISTINCT_SAMPLE_SIZE, config.seed), axis=0))
        if 2 * len(graph.targets) < n_distinct:
            messages.append(
                f"{name} with scaling={config.scaling} puts the {len(X):,} rows at only "
                f"{len(graph.targets):,} distinct points; try a higher rank or another scaling"
            )
    if graph.recall < config.recall - RECALL_TOLERANCE:
        messages.append(
            f"the neighbour search has a recall of {graph.recall:.2f}, against a target of "
            f"{config.recall:g}; fewer directions would make the search easier"
        )
    return messages


def check_labelling(labels: Labels, metrics: LabellingMetrics) -> list[str]:
    """Return warnings of accuracy below the baseline, and of classes that are never predicted."""
    messages, sizes = [], np.array(metrics.sizes)
    if metrics.range and metrics.baseline_range and metrics.range[1] < metrics.baseline_range[0]:
        messages.append(
            f"this model does not suit the data: about {metrics.estimate:.0%} of its labels "
            f"are right, against {metrics.baseline:.0%} from the labels alone; "
            "leave its settings to be chosen, or add refine"
        )
    empty = np.flatnonzero((sizes == 0) & (labels.counts > 0))
    if len(empty) and sizes.sum() > 10 * len(labels):
        messages.append(
            f"no unlabelled row was given these classes: {labels.format_class_names(empty)}; "
            "if they have more rows, label a few more of those"
        )
    return messages
