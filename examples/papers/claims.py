"""The figures in the papers' text beside dasklrr's, and the effect of the label constraint."""

import warnings

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from . import peng, zhuang
from .experiment import Experiment

# The set, its labels, and the error in percent that the paper reports for each model.
REPORTED = (
    ("yaleb15", 0.1, {"l1": 31.2, "ssl1": 13.2}),
    ("coil20", 0.6, {"lrr": 9.10, "sslrr": 2.68}),
    ("orl", 5, {"mklrr": 100 - 96.13}),
    ("yaleb20", 20, {"mklrr": 100 - 98.09}),
    ("pie20", 20, {"mklrr": 100 - 96.08}),
)
GRAPH_VARIANTS = {
    "colinkage, lgc 0.99": zhuang.BASE_SETTINGS,
    "colinkage, lgc 0.5": zhuang.BASE_SETTINGS | {"alpha": 0.5},
    "colinkage, harmonic": zhuang.BASE_SETTINGS | {"propagation": "harmonic"},
    "absolute, lgc 0.99": zhuang.BASE_SETTINGS | {"affinity": "absolute"},
    "own graph, smooth": {},
}


def compare_with_papers(experiment: Experiment) -> None:
    def iter_rows():
        for name, label_budget, reported in REPORTED:
            if not experiment.select_datasets([name]):
                continue
            data, first = experiment.load_dataset(name), next(iter(reported))
            if first == "mklrr":
                settings, grid = peng.BASE_SETTINGS | peng.KERNEL, peng.KERNEL_LAMS
            else:
                settings, grid = (
                    zhuang.BASE_SETTINGS | zhuang.PAIRS[first][1],
                    zhuang.PAIRS[first][2],
                )
            settings = data.tune_settings(settings | {"representation": first}, grid, label_budget)
            draws = data.sample_draws(label_budget)
            default = data.compute_default_error(draws)
            for model, error in reported.items():
                measured = data.evaluate_settings(settings | {"representation": model}, draws)
                row = {"set": name, "labels": str(label_budget), "model": model, "paper": error}
                yield row | {
                    "paper's settings": measured,
                    "lam": settings["lam"],
                    "default": default,
                }

    experiment.write_table("headline", "Error in percent", iter_rows())


def measure_constraint(experiment: Experiment) -> None:
    """Score each model unconstrained, constrained, and with conflicting edges cut afterwards."""
    models = {"lrr": {"affine": True, "rank": 64, "directions": 256}, "l1": {}}

    def iter_rows():
        for name in experiment.select_datasets(("coil20", "yaleb15", "usps4")):
            data = experiment.load_dataset(name, max_per_class=300)
            for fraction in (0.1, 0.6):
                draws = data.sample_draws(fraction)
                for model, model_settings in models.items():
                    for variant in experiment.limit_values(
                        list(GRAPH_VARIANTS)[0 if model == "lrr" else -2 :]
                    ):
                        plain = GRAPH_VARIANTS[variant] | model_settings | {"representation": model}
                        yield {"set": name, "labels": f"{fraction:.0%}", "model": model} | {
                            "graph": variant,
                            "plain": data.evaluate_settings(plain, draws),
                            "constrained": data.evaluate_settings(
                                plain | {"label_constraint": True}, draws
                            ),
                            "plain, cut": data.evaluate_settings(plain, draws, cut_edges=True),
                        }

    experiment.write_table("constraint", "Error in percent", iter_rows())


def compare_coil_variants(experiment: Experiment) -> None:
    """Other interpretations of Zhuang's method on COIL20 with 60% labels, on the first draw.

    Algorithm 2 has the entrywise error, and Algorithm 1 may stop far from the optimum. Equation 12
    has a diagonal, which the library drops, and negative weights, which it clips.
    """
    data = experiment.load_dataset("coil20")
    labels, early = data.sample_draws(0.6)[0], {"solver": "ladmap", "lam": 2.0}
    lams = (0.015, 0.03, 0.06, 0.2)
    variants = {f"entries, lam {lam}": {"error": "entries", "lam": lam} for lam in lams}
    variants |= {f"LADMAP, {count} iterations": early | {"max_iter": count} for count in (10, 40)}

    def evaluate_adjacency(W: np.ndarray) -> float:
        """LGC in closed form, with mu = 0.01."""
        roots = np.sqrt(np.abs(W.sum(axis=1))) + 1e-12
        Y = np.zeros((len(W), labels.n_classes))
        Y[labels.rows, labels.codes] = 1
        scores = np.linalg.solve(1.01 * np.eye(len(W)) - W / roots / roots[:, None], Y)
        return data.compute_error(scores.argmax(axis=1), labels)

    def iter_rows():
        for variant in experiment.limit_values(list(variants)):
            for model in ("lrr", "sslrr"):
                settings = {"representation": model, "tol": 0.02, "max_iter": 40} | variants[
                    variant
                ]
                with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                    fit = data.get_representation(settings, labels).fit
                C = fit.coefficients.toarray()
                W = (C + C.T) @ (C + C.T)
                yield {"solved": variant, "model": model, "gap": fit.convergence.gap} | {
                    "clipped": evaluate_adjacency(np.maximum(W - np.diag(W.diagonal()), 0)),
                    "with diagonal": evaluate_adjacency(np.maximum(W, 0)),
                    "with signs too": evaluate_adjacency(W),
                }

    experiment.write_table("coil", "Error in percent", iter_rows())
