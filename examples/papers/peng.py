"""Peng et al. (2018): MKLRR against other graphs, all under harmonic propagation."""

import numpy as np
from scipy.stats import ortho_group

from .experiment import Dataset, Experiment, make_lam_grid

# The paper's threshold, lam grid and gamma are missing from the text that was available.
LOW_RANK = {"affinity": "absolute", "threshold": 0.3}
KERNEL = LOW_RANK | {"kernel_error": "matrix", "landmarks": 4096}
KERNEL_LAMS = make_lam_grid(10.0, 3.0, 1.0)
BASE_SETTINGS = {"propagation": "harmonic"}
LABELS = {
    "orl": (1, 2, 3, 4, 5),
    "yaleb20": (4, 8, 12, 16, 20),
    "pie20": (4, 8, 12, 16, 20),
    "usps4": (4, 8, 12, 16, 20),
}


def get_graph_settings(n_rows: int) -> dict[str, tuple[dict, list[dict]]]:
    """Return section 4.1's graphs and six more, each with the values of lam tried."""
    return {
        "kNN-1": ({"representation": "heat", "n_neighbors": 5}, []),
        "kNN-2": ({"representation": "heat", "n_neighbors": 8}, []),
        "LNP": ({"representation": "lnp"}, []),
        "l1": ({"representation": "l1"}, make_lam_grid(10.0, 50.0)),
        "SPG": ({"representation": "spg", "candidates": n_rows // 4, "lam": 1000.0}, []),
        "LRR": ({"representation": "lrr"} | LOW_RANK, make_lam_grid(0.3, 3.0, 1.0)),
        "NNLRS": ({"representation": "nnlrs"}, []),
        "GLRR": ({"representation": "glrr", "lam": 1.0} | LOW_RANK, []),
        "LRCB": ({"representation": "lrcb", "lam": 2.0, "n_neighbors": 5}, []),
        "KLRR": ({"representation": "klrr"} | KERNEL, KERNEL_LAMS),
        "MKLRR": ({"representation": "mklrr"} | KERNEL, KERNEL_LAMS),
        "LRRLC": ({"representation": "lrrlc"}, []),
        "MLRR": ({"representation": "mlrr", "lam": 1.0} | LOW_RANK, []),
        "CASS": ({"representation": "cass"}, []),
        "CIL2": ({"representation": "cil2"} | LOW_RANK, []),
        "LSR": ({"representation": "lsr"} | LOW_RANK, []),
        "SMR": ({"representation": "smr"} | LOW_RANK, []),
    }


def compare_graphs(
    experiment: Experiment, name: str, data: Dataset, counts: tuple[int, ...]
) -> dict[str, dict]:
    """Write one table, and return the settings of its graphs."""
    tuned_settings, draws = (
        {},
        {str(count): data.sample_draws(count) for count in experiment.limit_values(counts)},
    )

    def iter_rows():
        for graph, (settings, grid) in get_graph_settings(len(data.y)).items():
            tuned_settings[graph] = tuned = data.tune_settings(
                BASE_SETTINGS | settings, grid, counts[-1]
            )
            yield {"graph": graph} | {
                n: 100 - data.evaluate_settings(tuned, d) for n, d in draws.items()
            }
        yield {"graph": "default"} | {
            n: 100 - data.compute_default_error(d) for n, d in draws.items()
        }

    experiment.write_table(name, f"{name}: accuracy in percent, by labels per class", iter_rows())
    return tuned_settings


def run_subspaces(experiment: Experiment) -> None:
    """Table 1 and figure 2. As printed each subspace is all of R^100, so these have 10 dimensions.

    Three rows in ten get noise of their own norm.
    """
    rng = np.random.default_rng(0)
    rotation, basis = ortho_group.rvs(100, 2, rng)
    bases = (basis[:10] @ np.linalg.matrix_power(rotation, i) for i in range(5))
    X = np.vstack([rng.normal(size=(200, 10)) @ basis for basis in bases])
    corrupted = rng.choice(1000, 300, replace=False)
    X[corrupted] += (
        0.1 * np.linalg.norm(X[corrupted], axis=1, keepdims=True) * rng.normal(size=(300, 100))
    )
    data = Dataset(X, np.repeat(np.arange(5), 200), experiment)
    tuned_settings = compare_graphs(experiment, "subspaces", data, (1, 2, 3, 4, 5))
    graphs = {
        name: data.build_graph(tuned_settings[name]) for name in ("LRR", "GLRR", "KLRR", "MKLRR")
    }
    experiment.plot_adjacency("subspaces-graphs", graphs)


def run_images(experiment: Experiment) -> None:
    """Tables 2 and 3, and the like for PIE and USPS, whose subsets the text does not give."""
    for name in experiment.select_datasets(LABELS):
        compare_graphs(
            experiment,
            f"peng-{name}",
            experiment.load_dataset(name, max_per_class=300),
            LABELS[name],
        )
