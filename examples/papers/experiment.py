"""What the experiments share: data, draws of labels, scoring, tables and figures."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from dasklrr import GraphClassifier
from dasklrr.blocks import as_row_blocks
from dasklrr.config import ModelConfig
from dasklrr.graph.affinities import build_graph
from dasklrr.graph.constraint import apply_label_constraint
from dasklrr.graph.edges import Graph
from dasklrr.graph.sharded import ShardedGraph
from dasklrr.labels import Labels
from dasklrr.representation.fitting import fit_representation
from dasklrr.representation.result import Representation
from dasklrr.semi_supervised.propagation import propagate_scores

# Each set's file, and the classes that the paper keeps.
DATASETS = {
    "orl": ("orl", range(40)),
    "yaleb15": ("yaleb20", range(15)),
    "yaleb20": ("yaleb20", range(20)),
    "pie20": ("pie", range(20)),
    "coil20": ("coil20", range(20)),
    "usps4": ("usps", range(1, 5)),
}


class Dataset:
    """Rows and their true classes. The 16 most recently used representations are cached."""

    def __init__(self, X: np.ndarray, y: np.ndarray, experiment: Experiment) -> None:
        if experiment.quick:
            keep = np.concatenate([np.flatnonzero(y == c)[:24] for c in np.unique(y)[:3]])
            X, y = X[keep], y[keep]
        self.X, self.y = X.astype(np.float32), np.unique(y, return_inverse=True)[1]
        self.rows, self.experiment, self.cache = as_row_blocks(self.X), experiment, {}

    def sample_draws(self, label_budget: float) -> list[Labels]:
        """Return draws of `label_budget` labels per class; below 1, it is a fraction."""
        draws = []
        for seed in range(self.experiment.n_draws):
            rng, rows = np.random.default_rng(seed), []
            for members in (np.flatnonzero(self.y == c) for c in range(self.y.max() + 1)):
                count = round(label_budget * len(members)) if label_budget < 1 else label_budget
                rows += [*rng.choice(members, np.clip(count, 1, len(members) - 1), replace=False)]
            rows = np.sort(rows)
            draws.append(Labels(rows, self.y[rows].astype(np.int32), int(self.y.max()) + 1))
        return draws

    def make_config(self, settings: dict) -> ModelConfig:
        return ModelConfig(**settings | ({"tol": 0.05} if self.experiment.quick else {}))

    def get_representation(self, settings: dict, labels: Labels | None) -> Representation:
        config = self.make_config(settings)
        key = (
            *config.get_stage_settings("represent").values(),
            config.label_constraint and (labels.rows.tobytes(), labels.codes.tobytes()),
        )
        self.cache[key] = self.cache.pop(key, None) or fit_representation(self.rows, config, labels)
        if len(self.cache) > 16:
            del self.cache[next(iter(self.cache))]
        return self.cache[key]

    def build_graph(self, settings: dict, labels: Labels | None = None) -> Graph:
        return build_graph(
            self.get_representation(settings, labels).fit, self.make_config(settings)
        )

    def compute_error(self, predicted: np.ndarray, labels: Labels) -> float:
        return 100 * float(np.delete(predicted != self.y, labels.rows).mean())

    def evaluate_settings(
        self, settings: dict, draws: Iterable[Labels], cut_edges: bool = False
    ) -> float:
        """Return the mean percentage of unlabelled rows that are misclassified or unreached.

        With `cut_edges`, edges between differently labelled rows are removed from the graph.
        """
        config, errors, sharded_graph = self.make_config(settings), [], None
        for labels in draws:
            if sharded_graph is None or cut_edges or config.label_constraint:
                graph = self.build_graph(settings, labels)
                graph = apply_label_constraint(graph, labels) if cut_edges else graph
                sharded_graph = ShardedGraph.from_adjacency(
                    graph.build_adjacency(labels.n_classes), graph.nodes
                )
            result = propagate_scores(sharded_graph, labels, config)
            predicted = np.where(result.reached.gather(), result.scores.gather().argmax(axis=1), -1)
            errors.append(self.compute_error(predicted, labels))
        return float(np.mean(errors))

    def compute_default_error(self, draws: Iterable[Labels]) -> float:
        errors = []
        for labels in draws:
            y_partial = np.full(len(self.y), -1)
            y_partial[labels.rows] = labels.codes
            errors.append(
                self.compute_error(GraphClassifier().fit(self.X, y_partial).transduction_, labels)
            )
        return float(np.mean(errors))

    def tune_settings(self, settings: dict, grid: Sequence[dict], label_budget: float) -> dict:
        """Return the settings with the grid's best on the first draw.

        As in both papers this looks at the true classes, so the scores are optimistic.
        """
        options = [settings | option for option in (grid[-1:] if self.experiment.quick else grid)]
        if len(options) < 2:
            return options[0] if options else settings
        return min(
            options,
            key=lambda option: self.evaluate_settings(option, self.sample_draws(label_budget)[:1]),
        )


@dataclass
class Experiment:
    data_directory: Path | None
    output_directory: Path
    n_draws: int
    quick: bool
    sets: list[str] | None

    def limit_values(self, values: Sequence) -> Sequence:
        """Return the values or, in a quick run, the first and the last."""
        return [values[0], values[-1]] if self.quick else values

    def select_datasets(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if not self.sets or name in self.sets]

    def load_dataset(self, name: str, max_per_class: int | None = None) -> Dataset:
        stem, classes = DATASETS[name]
        with np.load(self.data_directory / f"{stem}.npz") as file:
            X, y = file["X"], file["y"]
        keep = np.concatenate([np.flatnonzero(y == c)[:max_per_class] for c in classes])
        return Dataset(X[keep], y[keep], self)

    def write_table(self, name: str, title: str, rows: Iterable[dict]) -> list[dict]:
        """Print and write each row as it comes."""
        written = []
        with open(self.output_directory / f"{name}.md", "w") as file:
            for row in rows:
                cells = [f"{v:.2f}" if isinstance(v, float) else str(v) for v in row.values()]
                lines = [cells] if written else [row, ["---"] * len(row), cells]
                text = "\n".join(f"| {' | '.join(line)} |" for line in lines)
                for stream in (file, None):
                    print(text if written else f"\n{title}\n\n{text}", file=stream, flush=True)
                written.append(row)
        return written

    def plot_curves(self, name: str, title: str, rows: list[dict]) -> None:
        """Draw a table: a line for each row, over its columns of numbers."""
        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.subplots()
        for row in rows:
            numbers = {key: value for key, value in row.items() if isinstance(value, float)}
            axes.plot(list(numbers), list(numbers.values()), marker="o", label=row["graph"])
        axes.set(title=title, xlabel="labelled")
        figure.legend(loc="outside right")
        figure.savefig(self.output_directory / f"{name}.png")

    def plot_adjacency(self, name: str, graphs: dict[str, Graph]) -> None:
        """Draw graphs whose nodes are the rows, which are sorted by class."""
        figure = Figure(figsize=(3.2 * len(graphs), 3.4), layout="constrained")
        for axes, (title, graph) in zip(
            figure.subplots(1, len(graphs)), graphs.items(), strict=True
        ):
            W = graph.build_adjacency().gather().toarray()
            axes.imshow(W, cmap="Greys", vmax=np.quantile(W[W > 0], 0.99))
            axes.set(title=title, xticks=[], yticks=[])
        figure.savefig(self.output_directory / f"{name}.png")


def make_lam_grid(*values: float) -> list[dict]:
    return [{"lam": value} for value in values]
