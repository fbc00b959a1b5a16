"""Stratified cross-validation folds of the labels."""

import numpy as np

from dasklrr.labels import Labels


def assign_stratified_folds(labels: Labels, max_folds: int, seed: int) -> np.ndarray:
    """Return the cross-validation fold of each of `labels`, stratified by class.

    The number of folds is at most `max_folds` and the median class size, so that each fold takes
    labels from most classes. A class's only label gets -1 and is never held out.
    """
    counts = labels.counts[labels.counts > 1]
    n_folds = min(int(np.median(counts)), max_folds) if len(counts) else 1
    shuffled = np.random.default_rng(seed).permutation(len(labels))
    # Classes are ordered by their first label, so that the folds do not depend on class codes.
    _, first, inverse = np.unique(labels.codes, return_index=True, return_inverse=True)
    order = shuffled[np.argsort(first[inverse][shuffled], kind="stable")]
    order = order[labels.can_hold_out[order]]
    folds = np.full(len(labels), -1)
    folds[order] = np.arange(len(order)) % n_folds
    return folds


def assign_node_folds(labels: Labels, nodes: np.ndarray, max_folds: int, seed: int) -> np.ndarray:
    """Like `assign_stratified_folds`, with the labels that share one of `nodes` in one fold.

    A labelled duplicate of a held-out row would otherwise leak its class.
    """
    _, first, inverse = np.unique(nodes, return_index=True, return_inverse=True)
    order = np.argsort(first)
    folds = np.empty(len(first), int)
    folds[order] = assign_stratified_folds(labels.select_subset(first[order]), max_folds, seed)
    return folds[inverse]
