"""Error, calibration and accuracy estimate of the default settings, beside the best peer.

    python -m benchmarks.accuracy DIRECTORY [--sets NAME ...] [--draws N] [--without COMPONENT]
    python -m benchmarks.accuracy --sets development|held-aside|NAME ...

DIRECTORY holds NAME.npz files with the arrays X and y. Without it, the data sets are those of
`benchmarks.datasets.SOURCES`. Draw i of the labelled rows has seed i. The peers run on the same
draws, and their errors are cached in --cache. The score is the geometric mean, over data sets and
label regimes, of (error + 0.5) / (best peer's error + 0.5), with errors in percent.
"""

import argparse
import tempfile
import warnings
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks import datasets
from benchmarks.accuracy_peers import evaluate_embedding_peers, evaluate_raw_peers, get_peer_errors
from dasklrr import GraphClassifier
from tests.support.synthetic import mask_labels

DATASET_GROUPS = {"development": datasets.DEVELOPMENT, "held-aside": datasets.HELD_OUT}
HIGH_CONFIDENCE = 0.95
N_CALIBRATION_BINS = 15
_CROSS_VALIDATION = "dasklrr.model_selection.cross_validation"
_SELECTION = "dasklrr.model_selection.supervised"
#: Overrides that disable one component: estimator parameters, or dotted names to patch.
ABLATIONS = {
    "nothing": {},
    "refining": {"refine": False},
    "weighing": {f"{_CROSS_VALIDATION}.fit_ensemble_weights": lambda scores, codes, prior: prior},
    "smoothing": {"dasklrr.graph.smoothing.N_SMOOTHING_STEPS": 0},
    "gaussians": {f"{_CROSS_VALIDATION}.get_final_prior_weights": lambda weights: weights},
    "choice": {f"{_SELECTION}.DEFAULT_PRIOR_ODDS": 1e300},
    "odds": {f"{_SELECTION}.DEFAULT_PRIOR_ODDS": 1.0},
    "sharp-links": {f"{_SELECTION}.N_SHARPENED_CANDIDATES": 0},
    "joint": {"joint": 0},
    "floor": {"dasklrr.diagnostics.calibration.ERROR_FLOOR_FRACTION": 0.0},
}
COLUMNS = (
    *("Set", "Labels", "Error", "Best peer", "Ratio"),
    *("Confidence ≥ 0.95", "Error among those", "ECE", "Estimate gap"),
)


def fit_classifier(X, y, **overrides):
    """Fit `GraphClassifier` with `overrides`: its parameters, or dotted names to patch."""
    with warnings.catch_warnings(action="ignore"), ExitStack() as patches:
        for name in [name for name in overrides if "." in name]:
            patches.enter_context(mock.patch(name, overrides.pop(name)))
        return GraphClassifier(**overrides).fit(X, y)


def compute_calibration_error(confidence, is_correct):
    """Return the expected calibration error (ECE) over bins of equal width."""
    bins = np.minimum((N_CALIBRATION_BINS * confidence).astype(int), N_CALIBRATION_BINS - 1)
    return float(np.abs(np.bincount(bins, confidence - is_correct)).sum() / len(is_correct))


def compute_error_ratio(error, peer_error):
    """Compare two errors in percent. The offset keeps the ratio finite when either is 0."""
    return (error + 0.5) / (peer_error + 0.5)


def compute_score(ratios):
    """Return the geometric mean of the error `ratios`."""
    return float(np.exp(np.log(ratios).mean()))


def evaluate_draw(X, y, labelled, overrides):
    """Return the metrics of one fit on its unlabelled rows; NaN where it has no estimate."""
    model = fit_classifier(X, mask_labels(y, labelled), **overrides)
    is_correct = np.delete(model.transduction_ == y, labelled)
    confidence = np.delete(model.confidence_, labelled)
    accuracy, is_confident = is_correct.mean(), confidence >= HIGH_CONFIDENCE
    estimate, (low, high) = model.choice_["estimate"], model.choice_["range"] or (np.nan, np.nan)
    return {
        "error": 100 * (1 - accuracy),
        "confident": is_confident.mean(),
        "confident_errors": np.mean(is_confident & ~is_correct),
        "ece": compute_calibration_error(confidence, is_correct),
        "estimate_gap": np.nan if estimate is None else 100 * abs(estimate - accuracy),
        "coverage": np.nan if estimate is None else low <= accuracy <= high,
    }


def get_protocol(name, directory):
    """Return the label regimes, the default number of draws and the peers of a data set."""
    if name in datasets.DIRECTORY_DATASETS:
        return (
            [f"even{count}" for count in datasets.DIRECTORY_DATASETS[name]],
            5,
            evaluate_raw_peers,
        )
    if directory is None:
        return ["even3", "even10"], 3, evaluate_raw_peers
    return ["even1", "even3", "random10"], 3, evaluate_embedding_peers


def evaluate_dataset(name, args):
    """Yield the metrics of each label regime, averaged over its draws."""
    X, y = datasets.load_dataset(name, args.directory)
    regimes, default_n_draws, evaluate_peers = get_protocol(name, args.directory)
    for regime in regimes:
        draws = datasets.sample_label_draws(y, regime, args.draws or default_n_draws)
        best = min(get_peer_errors(evaluate_peers, X, y, draws, args.cache).values())
        results = [evaluate_draw(X, y, labelled, ABLATIONS[args.without]) for labelled in draws]
        means = {key: np.mean([result[key] for result in results]) for key in results[0]}
        yield means | {
            "regime": regime,
            "best": best,
            "ratio": compute_error_ratio(means["error"], best),
            "confident_error_rate": means["confident_errors"] / (means["confident"] or 1),
            "labels_per_class": len(draws[0]) / (y.max() + 1),
        }


def format_case(name, case):
    """Return the table cells of one data set and label regime, in the order of `COLUMNS`."""
    return [
        name,
        case["regime"],
        *(f"{case[key]:.2f}" for key in ("error", "best", "ratio")),
        f"{case['confident']:.0%}",
        f"{case['confident_error_rate']:.1%}" if case["confident"] else "",
        f"{case['ece']:.3f}",
        "" if np.isnan(case["estimate_gap"]) else f"{case['estimate_gap']:.1f}",
    ]


def print_summary(cases):
    ratios = np.array([case["ratio"] for case in cases])
    n_reliable = sum(case["confident_error_rate"] <= 0.075 for case in cases)
    estimated = [case for case in cases if case["labels_per_class"] >= 3]
    ece, gap, coverage = (
        np.mean([case[key] for case in estimated]) for key in ("ece", "estimate_gap", "coverage")
    )
    print(
        f"\nscore {compute_score(ratios):.3f}, worst ratio {ratios.max():.2f}, "
        f"ratio above 1.05 in {(ratios > 1.05).sum()} of {len(cases)} cases\n"
        f"error at confidence >= {HIGH_CONFIDENCE} is at most 7.5% in {n_reliable} cases\n"
        f"with 3 or more labels per class: ECE {ece:.3f}, estimate gap {gap:.1f} points, "
        f"interval coverage {coverage:.0%}"
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    cache_path = Path(tempfile.gettempdir(), "dasklrr-peer-errors.json")
    parser.add_argument("directory", type=Path, nargs="?")
    parser.add_argument("--sets", nargs="+", default=[], help="default: all in the directory")
    parser.add_argument("--without", choices=ABLATIONS, default="nothing")
    parser.add_argument("--draws", type=int, help="default: 3, or 5 for orl, usps and the like")
    parser.add_argument("--cache", type=Path, default=cache_path, help="default: %(default)s")
    args = parser.parse_args()
    names = [name for group in args.sets for name in DATASET_GROUPS.get(group, [group])]
    if not names and args.directory:
        names = datasets.list_datasets(args.directory)
    if not names:
        parser.error("no data sets: pass a directory that holds NAME.npz files, or --sets")
    for cells in (COLUMNS, ["---"] * len(COLUMNS)):
        print("|", " | ".join(cells), "|")
    cases = []
    for name in names:
        for case in evaluate_dataset(name, args):
            print("|", " | ".join(format_case(name, case)), "|", flush=True)
            cases.append(case)
    print_summary(cases)


if __name__ == "__main__":
    main()
