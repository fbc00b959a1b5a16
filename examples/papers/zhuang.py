"""Zhuang et al. (2017): six graphs, three of them with the label constraint."""

import numpy as np

from dasklrr import GraphClustering
from dasklrr.labels import Labels

from .experiment import Dataset, Experiment, make_lam_grid

LABEL_FRACTIONS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6)
# Co-linkage, then LGC with mu = 0.01.
BASE_SETTINGS = {"affinity": "colinkage", "propagation": "lgc", "alpha": 1 / 1.01}
# Each model, the name of its constrained form, and the values of lam tried.
PAIRS = {
    "l1": ("ssl1", {"error": "entries"}, make_lam_grid(0.125, 0.25)),
    "lrr": ("sslrr", {}, make_lam_grid(0.1, 0.3, 1.0, 3.0)),
    "nnlrs": ("ssnnlrs", {}, []),
}


def make_sinusoids(experiment: Experiment) -> Dataset:
    """Section V-A. The paper gives the noise but not the curves: these are sin(t) - 4, + 0, + 4."""
    rng, y = np.random.default_rng(0), np.repeat(np.arange(3), 300)
    t = np.tile(np.linspace(-2 * np.pi, 2 * np.pi, 300), 3)
    X = np.c_[t, np.sin(t) + 4 * (y - 1), np.zeros((900, 98))] + rng.normal(0, 0.1, (900, 100))
    corrupted = rng.choice(900, 90, replace=False)
    X[corrupted] += (
        rng.normal(size=(90, 100)) * np.sqrt(0.3 * np.linalg.norm(X[corrupted], axis=1))[:, None]
    )
    return Dataset(X, y, experiment)


def compute_purity(clusters: np.ndarray, y: np.ndarray) -> float:
    """Return the accuracy in percent with each cluster mapped to its majority class."""
    return 100 * float(sum(np.bincount(y[clusters == c]).max() for c in set(clusters)) / len(y))


def cluster_graph(data: Dataset, settings: dict, labels: Labels) -> np.ndarray:
    """Normalised cuts. Labels reach the representation only, and do not guide the cut."""
    W = data.build_graph(settings, labels).to_scipy()
    return GraphClustering(labels.n_classes, affinity="precomputed").fit(W).labels_


def run_manifolds(experiment: Experiment) -> None:
    """Figures 1, 4 and 5."""
    data, fractions = make_sinusoids(experiment), experiment.limit_values((0.1, 0.3, 0.6))
    base = {"scaling": "none", "affinity": "colinkage"}
    models = {"l1": {"lam": 0.5}, "lrr": {"rank": 2}, "nnlrs": {"tol": 0.02}}

    def compute_accuracy_row(name: str, cluster) -> dict:
        scores = {"graph": name}
        for fraction in fractions:
            accuracies = [
                compute_purity(cluster(labels), data.y) for labels in data.sample_draws(fraction)
            ]
            scores[f"{fraction:.0%}"] = float(np.mean(accuracies))
        return scores

    def cluster_seeded(labels: Labels) -> np.ndarray:
        y_partial = np.full(len(data.y), -1)
        y_partial[labels.rows] = labels.codes
        return GraphClustering(n_clusters=3).fit(data.X, y_partial).labels_

    def iter_rows():
        for model, model_settings in models.items():
            for name in (model, PAIRS[model][0]):
                settings = base | model_settings | {"representation": name}
                yield compute_accuracy_row(
                    name, lambda labels, s=settings: cluster_graph(data, s, labels)
                )
        unguided = GraphClustering(n_clusters=3).fit(data.X).labels_
        yield compute_accuracy_row("default, no labels", lambda labels: unguided)
        yield compute_accuracy_row("default, guided", cluster_seeded)

    title = "Sinusoids: clustering accuracy in percent, labelled rows included"
    experiment.plot_curves(
        "manifolds", title, experiment.write_table("manifolds", title, iter_rows())
    )
    draw_graphs(experiment, "manifolds-graphs", data, base | models["lrr"])


def draw_graphs(experiment: Experiment, name: str, data: Dataset, settings: dict) -> None:
    graphs = {"lrr": data.build_graph(settings | {"representation": "lrr"})}
    for fraction in experiment.limit_values((0.1, 0.3, 0.6)):
        labels = data.sample_draws(fraction)[0]
        graphs[f"sslrr, {fraction:.0%}"] = data.build_graph(
            settings | {"representation": "sslrr"}, labels
        )
    experiment.plot_adjacency(name, graphs)


def compute_error_row(data: Dataset, name: str, settings: dict) -> dict:
    fractions = data.experiment.limit_values(LABEL_FRACTIONS)
    return {"graph": name} | {
        f"{s:.0%}": data.evaluate_settings(settings, data.sample_draws(s)) for s in fractions
    }


def run_images(experiment: Experiment) -> None:
    """Figures 7, 8, 10, 11 and 13. lam is tuned without the constraint, then used with it."""

    def iter_rows(data: Dataset):
        for model, (constrained, model_settings, grid) in PAIRS.items():
            settings = data.tune_settings(
                BASE_SETTINGS | model_settings | {"representation": model}, grid, 0.3
            )
            for name in (model, constrained):
                yield compute_error_row(data, name, settings | {"representation": name})
        fractions = experiment.limit_values(LABEL_FRACTIONS)
        yield {"graph": "default"} | {
            f"{s:.0%}": data.compute_default_error(data.sample_draws(s)) for s in fractions
        }

    for name in experiment.select_datasets(("yaleb15", "pie20", "usps4", "coil20")):
        data, title = experiment.load_dataset(name), f"{name}: error in percent"
        experiment.plot_curves(
            f"zhuang-{name}",
            title,
            experiment.write_table(f"zhuang-{name}", title, iter_rows(data)),
        )
        if name == "usps4":
            draw_graphs(experiment, "zhuang-usps4-graphs", data, BASE_SETTINGS)


def compare_affinities(experiment: Experiment) -> None:
    """Figure 14: SSLRR under the classic affinity and under co-linkage."""
    for name in experiment.select_datasets(("usps4", "pie20")):
        data, title = experiment.load_dataset(name), f"{name}: error of SSLRR in percent"
        settings = BASE_SETTINGS | {"representation": "sslrr"}
        rows = [{"graph": affinity} for affinity in ("absolute", "colinkage")]
        for fraction in experiment.limit_values(LABEL_FRACTIONS):
            for row in rows:
                error = data.evaluate_settings(
                    settings | {"affinity": row["graph"]}, data.sample_draws(fraction)
                )
                row[f"{fraction:.0%}"] = error
        experiment.plot_curves(
            f"colinkage-{name}", title, experiment.write_table(f"colinkage-{name}", title, rows)
        )
