"""How often a certified threshold attains its target precision, and how many rows it accepts.

    python -m benchmarks.certify DIRECTORY [--sets banking77] [--labels random10] [--audits 200]

DIRECTORY holds NAME.npz files with the arrays X and y. The default model is fitted to each seeded
draw of labels, then evaluated on many random test samples. A threshold is valid if the accepted
unlabelled rows attain --precision, or if none is accepted. The oracle coverage is the largest
fraction of rows that any threshold accepts at that precision, computed from the true classes.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np

from benchmarks.datasets import list_datasets, load_dataset, sample_label_draws
from dasklrr import GraphClassifier
from tests.support.synthetic import mask_labels

format_result = "{:28} accuracy {:6.1%}  oracle {:6.1%}  accepted {:6.1%}  valid {:6.1%}".format


def compute_oracle_coverage(confidence, is_correct, precision):
    order = np.argsort(-confidence)
    counts = np.arange(1, len(order) + 1)
    is_last_of_tie = np.diff(confidence[order], append=-1) != 0
    attains_precision = np.cumsum(is_correct[order]) >= precision * counts
    return counts[is_last_of_tie & attains_precision].max(initial=0) / len(order)


def run_audits(X, y, labelled, args, rng):
    """Return the accuracy, the oracle and mean coverage, and the fraction of valid thresholds."""
    model = GraphClassifier().fit(X, mask_labels(y, labelled))
    unlabelled = np.delete(np.arange(len(y)), labelled)
    confidence, is_correct = model.confidence_[unlabelled], (model.transduction_ == y)[unlabelled]
    coverages, is_valid = [], []
    for _ in range(args.audits):
        test_indices = rng.choice(unlabelled, min(args.rows, len(unlabelled)), replace=False)
        result = model.evaluate(test_indices, y[test_indices], args.precision)
        coverages.append(result.coverage)
        is_valid.append(
            result.threshold is None
            or is_correct[confidence >= result.threshold].mean() >= args.precision
        )
    oracle_coverage = compute_oracle_coverage(confidence, is_correct, args.precision)
    return is_correct.mean(), oracle_coverage, np.mean(coverages), np.mean(is_valid)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--sets", nargs="+", help="default: all in the directory")
    parser.add_argument("--labels", default="random10", help="label regime: evenN or randomN")
    parser.add_argument("--draws", type=int, default=3)
    parser.add_argument("--audits", type=int, default=200)
    parser.add_argument("--rows", type=int, default=500)
    parser.add_argument("--precision", type=float, default=0.95)
    args = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    for name in args.sets or list_datasets(args.directory):
        X, y = load_dataset(name, args.directory)
        results = []
        for seed, labelled in enumerate(sample_label_draws(y, args.labels, args.draws)):
            results.append(run_audits(X, y, labelled, args, np.random.default_rng(seed)))
            print(format_result(f"{name}, draw {seed}", *results[-1]), flush=True)
        means = np.mean(results, axis=0)
        relative_coverage = means[2] / max(means[1], 1e-9)
        print(format_result(f"{name}, mean", *means), f" {relative_coverage:.2f} of the oracle")


if __name__ == "__main__":
    main()
