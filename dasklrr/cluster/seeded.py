"""Seeded clustering: labels are propagated together with seeds from the unmatched clusters."""

from dataclasses import replace

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import min_weight_full_bipartite_matching

from dasklrr.blocks import sample_indices
from dasklrr.cluster.spectral import Partition
from dasklrr.config import ModelConfig
from dasklrr.graph.sharded import ShardedGraph
from dasklrr.labels import Labels
from dasklrr.semi_supervised.propagation import propagate_scores
from dasklrr.types import Array

MIN_SEEDS = 3

#: (scores, is reached)
type _Scores = tuple[Array, Array]
#: (row indices, class codes)
type _Seeds = tuple[Array, Array]


def match_classes(clusters: Array, codes: Array, n_clusters: int) -> Array:
    """Return the permutation of cluster ids that maximises `clusters`' agreement with `codes`."""
    counts = np.ones((n_clusters, n_clusters))
    np.add.at(counts, (clusters, codes), 1)
    return min_weight_full_bipartite_matching(sp.csr_array(counts), maximize=True)[1]


def apply_seed_labels(
    graph: ShardedGraph, cut: Partition, labels: Labels, n_clusters: int, config: ModelConfig
) -> Partition:
    """Return a partition in which class c is cluster c and labelled rows keep their class.

    Each cluster that matches no class is seeded with some of its high-confidence rows. Labels and
    seeds are then propagated; unreached rows keep their cluster.

    Parameters
    ----------
    graph : ShardedGraph
    cut : Partition
        The unsupervised partition into `n_clusters`.
    labels : Labels
    n_clusters : int
    config : ModelConfig
        Supplies the propagation settings and the seed.

    Returns
    -------
    Partition
    """
    mapping = match_classes(cut.labels.take(labels.rows), labels.codes, n_clusters).astype(np.int32)
    counts = np.bincount(labels.codes, minlength=n_clusters)
    n_seeds = max(int(np.median(counts[counts > 0])), MIN_SEEDS)
    pool = sample_indices(len(cut.labels), max(10_000, 20 * n_clusters), config.seed)
    pool = np.random.default_rng(config.seed).permutation(np.setdiff1d(pool, labels.rows))
    clusters, confidence = cut.labels.zip(cut.confidence).take(pool)
    rows, codes = labels.rows, labels.codes
    for cluster in np.intersect1d(np.flatnonzero(counts[mapping] == 0), clusters):
        members = clusters == cluster
        seeds = pool[members & (confidence >= np.median(confidence[members]))][:n_seeds]
        rows, codes = np.r_[rows, seeds], np.r_[codes, np.full(len(seeds), mapping[cluster])]
    order = np.argsort(rows)
    seeded = Labels(rows[order], codes[order], n_clusters)
    propagated = propagate_scores(graph, seeded, config)
    scores = propagated.scores.zip(propagated.reached).rechunk(cut.labels.bounds)
    labelled = scores.partition_indices(seeded.rows, seeded.codes)
    result = scores.map(_assign_block, cut.labels, cut.confidence, mapping, labelled).persist()
    return replace(cut, labels=result.get_field(0), confidence=result.get_field(1))


def _assign_block(
    propagated: _Scores, clusters: Array, confidence: Array, mapping: Array, seeds: _Seeds
) -> tuple[Array, Array]:
    scores, reached = propagated
    second, first = np.partition(scores, -2, axis=1)[:, -2:].T - scores.min(axis=1).clip(max=0)
    labels = np.where(reached, scores.argmax(axis=1), mapping[clusters]).astype(np.int32)
    confidence = np.where(reached, (first + 1e-30) / (first + second + 2e-30), confidence)
    labels[seeds[0]], confidence[seeds[0]] = seeds[1], 1
    return labels, confidence.astype(np.float32)
