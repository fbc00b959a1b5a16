"""Active learning: cold-start selection, rounds of queries, and novelty detection.

    python -m benchmarks.loop DIRECTORY first|rounds [--sets NAME ...] [--seeds 3]
    python -m benchmarks.loop DIRECTORY novelty --sets NAME --mixed-in NAME

The peer is logistic regression: on ten random labels per class for `first`, and with margin
sampling for `rounds`. Preprocessing, ratios and scores are those of `benchmarks.accuracy`.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
from sklearn.cluster import KMeans
from sklearn.metrics import pairwise_distances_argmin, roc_auc_score
from sklearn.preprocessing import normalize

from benchmarks.accuracy import compute_error_ratio, compute_score, fit_classifier
from benchmarks.accuracy_peers import fit_logistic, preprocess_features
from benchmarks.datasets import list_datasets, load_dataset, sample_label_draws
from dasklrr.active_learning.cold_start import select_initial_samples
from dasklrr.blocks import as_row_blocks
from tests.support.synthetic import compute_error_percent, mask_labels, sample_labelled_indices

INITIAL_LABELS_PER_CLASS = 3
QUERIES_PER_CLASS = (2, 2, 3)  # in each round


def sample_by_margin(X, y, seed):
    """Return the indices labelled by a k-means start and rounds of margin sampling."""
    n_classes = y.max() + 1
    kmeans = KMeans(INITIAL_LABELS_PER_CLASS * n_classes, n_init=1, random_state=seed).fit(X)
    labelled = np.unique(pairwise_distances_argmin(kmeans.cluster_centers_, X))
    for per_class in QUERIES_PER_CLASS:
        margins = np.random.default_rng(seed).random(len(X))
        if len(set(y[labelled])) > 1:
            probabilities = fit_logistic(X, y, labelled).predict_proba(X)
            margins = np.diff(np.sort(probabilities)[:, -2:])[:, 0]
        margins[labelled] = np.inf
        labelled = np.r_[labelled, margins.argsort()[: per_class * n_classes]]
    return labelled


def measure_peer_error(X, y, rounds, n_seeds):
    X = preprocess_features(X)
    if rounds:
        draws = [sample_by_margin(X, y, seed) for seed in range(n_seeds)]
    else:
        draws = sample_label_draws(y, "random10", n_seeds)
    errors = [compute_error_percent(fit_logistic(X, y, draw).predict(X), y, draw) for draw in draws]
    return np.mean(errors)


def run_active_learning(X, y, rounds, seed):
    """Return the true and the estimated error after the cold start and `rounds` of queries."""
    n_classes = y.max() + 1
    labelled = select_initial_samples(as_row_blocks(X), INITIAL_LABELS_PER_CLASS * n_classes, seed)
    model = fit_classifier(X, mask_labels(y, labelled))
    for per_class in rounds:
        labelled = np.r_[labelled, model.suggest(per_class * n_classes)]
        model = fit_classifier(X, mask_labels(y, labelled))
    estimate = model.choice_["estimate"] or np.nan
    return compute_error_percent(model.transduction_, y, labelled), 100 * (1 - estimate)


def compare_with_peer(args):
    rounds, ratios = QUERIES_PER_CLASS if args.benchmark == "rounds" else (), []
    print("| set | error | estimated | peer | ratio |")
    for name in args.sets or list_datasets(args.directory):
        X, y = load_dataset(name, args.directory)
        results = [run_active_learning(X, y, rounds, seed) for seed in range(args.seeds)]
        error, estimated = np.mean(results, axis=0)
        peer_error = measure_peer_error(X, y, rounds, args.seeds)
        ratios.append(ratio := compute_error_ratio(error, peer_error))
        cells = f"{error:.1f} | {estimated:.1f} | {peer_error:.1f} | {ratio:.2f}"
        print(f"| {name} | {cells} |", flush=True)
    print(f"score {compute_score(ratios):.3f}")


def measure_novelty(args):
    """Label five rows per class, except in a fifth of the classes and 1,000 rows of --mixed-in."""
    print("| seed | 1 - AUROC | 1-NN baseline | novel flagged | in-class | noise | confidence |")
    for seed in range(args.seeds):
        X, y = load_dataset(args.sets[0], args.directory)
        rng, n_classes = np.random.default_rng(seed), y.max() + 1
        labelled = sample_labelled_indices(y, 5, seed)
        y = np.where(np.isin(y, rng.permutation(n_classes)[: n_classes // 5]), -1, y)
        if args.mixed_in:
            X = np.r_[X, rng.permutation(load_dataset(args.mixed_in, args.directory)[0])[:1000]]
            y = np.r_[y, np.full(len(X) - len(y), -1)]
        labelled, unit = labelled[y[labelled] >= 0], normalize(X)
        model, is_novel = fit_classifier(X, mask_labels(y, labelled)), np.delete(y < 0, labelled)
        novelty = np.delete(model.novelty_, labelled)
        baseline = np.delete(-(unit @ unit[labelled].T).max(axis=1), labelled)
        losses = [1 - roc_auc_score(is_novel, scores) for scores in (novelty, baseline)]
        noise = normalize(rng.normal(size=(1000, X.shape[1]))) * np.linalg.norm(X, axis=1).mean()
        is_flagged, confidence = novelty > 0, np.delete(model.confidence_, labelled)
        print(
            f"| {seed} | {losses[0]:.3f} | {losses[1]:.3f} | {is_flagged[is_novel].mean():.1%} | "
            f"{is_flagged[~is_novel].mean():.1%} | {model.unfamiliar(noise).mean():.1%} | "
            f"{confidence[is_novel].mean():.2f} against {confidence[~is_novel].mean():.2f} |"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("benchmark", choices=("first", "rounds", "novelty"))
    parser.add_argument("--sets", nargs="+")
    parser.add_argument("--mixed-in")
    parser.add_argument("--seeds", type=int, default=3)
    warnings.simplefilter("ignore")
    args = parser.parse_args()
    (measure_novelty if args.benchmark == "novelty" else compare_with_peer)(args)
