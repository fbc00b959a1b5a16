"""Further accuracy figures of the default settings.

python -m benchmarks.accuracy_checks DIRECTORY faces | fashion | predict | calibration | outliers
"""

import argparse
from itertools import product
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

from benchmarks.accuracy import compute_calibration_error, fit_classifier
from benchmarks.datasets import load_dataset, sample_label_draws
from tests.support.synthetic import compute_error_percent, mask_labels


def measure_error(X, y, labelled):
    model = fit_classifier(X, mask_labels(y, labelled))
    return compute_error_percent(model.transduction_, y, labelled)


def check_faces(directory):
    """Print the accuracy over ten draws, at the label counts of Peng et al."""
    for name, regime in (("orl", "even5"), ("yaleb20", "even20")):
        X, y = load_dataset(name, directory)
        errors = [measure_error(X, y, labelled) for labelled in sample_label_draws(y, regime, 10)]
        print(f"{name}, {regime}: accuracy {100 - np.mean(errors):.2f}%", flush=True)


def check_fashion(directory):
    """Print the error beside graphlearning's Laplace and Poisson learning on its 10-NN graph."""
    import graphlearning as gl

    X, y = load_dataset("fashion", directory)
    W = gl.weightmatrix.knn(X, 10)
    for regime in ("even1", "even5", "even30", "even70"):
        errors = []
        for labelled in sample_label_draws(y, regime, 2):
            errors.append([measure_error(X, y, labelled)])
            for method in (gl.ssl.laplace, gl.ssl.poisson):
                predicted = method(W).fit_predict(labelled, y[labelled])
                errors[-1].append(compute_error_percent(predicted, y, labelled))
        dasklrr, laplace, poisson = np.mean(errors, axis=0)
        print(f"{regime}: {dasklrr=:.1f} {laplace=:.1f} {poisson=:.1f}", flush=True)


def check_predict(directory):
    """Print the transductive and the inductive error on a fifth of the rows."""
    for name, regime in (("usps", "even20"), ("isolet", "even6")):
        X, y = load_dataset(name, directory)
        errors = []
        for seed, labelled in enumerate(sample_label_draws(y, regime, 3)):
            y_partial = mask_labels(y, labelled)
            is_test = (np.random.default_rng(seed).random(len(y)) < 0.2) & (y_partial < 0)
            predictions = (
                fit_classifier(X, y_partial).transduction_[is_test],
                fit_classifier(X[~is_test], y_partial[~is_test]).predict(X[is_test]),
            )
            errors.append([100 * np.mean(predicted != y[is_test]) for predicted in predictions])
        transductive, inductive = np.mean(errors, axis=0)
        print(f"{name}, {regime}: {transductive=:.2f} {inductive=:.2f}", flush=True)


def check_calibration(directory):
    """Print the ECE and the AUROC of label-error detection, with 0% and 20% label noise."""
    for name, noise in product(("digits", "usps"), (0, 0.2)):
        X, y = load_dataset(name, directory)
        n_classes, metrics = y.max() + 1, []
        for seed, labelled in enumerate(sample_label_draws(y, "even10", 5)):
            rng, y_partial = np.random.default_rng(seed), mask_labels(y, labelled)
            flipped = rng.permutation(labelled)[: round(noise * len(labelled))]
            y_partial[flipped] = (y[flipped] + rng.integers(1, n_classes, len(flipped))) % n_classes
            model = fit_classifier(X, y_partial)
            is_correct = (model.transduction_ == y)[y_partial < 0]
            scores = np.nan_to_num(model.suspect_scores_[labelled])
            auroc = roc_auc_score(np.isin(labelled, flipped), scores) if noise else np.nan
            ece = compute_calibration_error(model.confidence_[y_partial < 0], is_correct)
            metrics.append([100 - 100 * is_correct.mean(), ece, auroc])
        (error, ece, auroc), max_ece = np.mean(metrics, axis=0), np.max(metrics, axis=0)[1]
        print(f"{name}, {noise:.0%} noise: {error=:.2f} {ece=:.3f} {max_ece=:.3f} {auroc=:.3f}")


def check_outliers(directory):
    """Print the AUROC for 2% of outliers: rows with permuted columns, and uniform noise."""
    for name in ("digits", "usps"):
        X, y = load_dataset(name, directory)
        aurocs = []
        for seed, labelled in enumerate(sample_label_draws(y, "even10", 3)):
            rng = np.random.default_rng(seed)
            permuted = rng.permuted(rng.choice(X, len(X) // 100), axis=1)
            outliers = np.r_[permuted, rng.uniform(X.min(), X.max(), permuted.shape)]
            y_partial = np.r_[mask_labels(y, labelled), np.full(len(outliers), -1)]
            scores = fit_classifier(np.r_[X, outliers], y_partial).outlier_scores_
            aurocs.append(roc_auc_score(np.arange(len(scores)) >= len(X), scores))
        print(f"{name}: mean AUROC {np.mean(aurocs):.3f}, minimum {min(aurocs):.3f}")


CHECKS = {
    "faces": check_faces,
    "fashion": check_fashion,
    "predict": check_predict,
    "calibration": check_calibration,
    "outliers": check_outliers,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("check", choices=CHECKS)
    args = parser.parse_args()
    CHECKS[args.check](args.directory)
