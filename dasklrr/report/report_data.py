"""The data behind the report: metrics, totals from one pass, and samples of bounded size."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dasklrr.blocks import RowBlocks, sample_indices
from dasklrr.diagnostics.metrics import LabellingMetrics
from dasklrr.graph.edges import Graph
from dasklrr.io.classes import NONE_OF_THESE
from dasklrr.pipeline.stored_run import StoredRun
from dasklrr.pipeline.tables import get_class_names
from dasklrr.report.totals import OUT_OF_CLASS, Predictions, Totals, compute_totals
from dasklrr.report.tsne import compute_tsne
from dasklrr.types import Array
from dasklrr.workflow.labelling import LabellingJob

TSNE_SAMPLE_SIZE = 1000
TSNE_LABEL_SAMPLE_SIZE = 150
EDGE_SAMPLE_SIZE = 100_000
MAX_HEATMAP_BINS = 240


class EmbeddedSample(NamedTuple):
    """Sorted sampled rows with their class codes, flags and t-SNE `coordinates` of shape (n, 2)."""

    row_indices: Array
    codes: Array
    is_annotated: Array
    is_novel: Array
    coordinates: Array


class AdjacencyHeatmap(NamedTuple):
    """Edge `weights` between bins of rows, (n_bins, n_bins), and each bin's class code."""

    weights: Array
    codes: Array
    #: The fraction of the total weight on edges within a class.
    intra_class_fraction: float


@dataclass(frozen=True)
class ReportData:
    """The data behind the report. A clustering has no `metrics`."""

    class_names: list[str]
    metrics: LabellingMetrics | None
    totals: Totals
    median_outlier_score: float
    sample: EmbeddedSample | None
    heatmap: AdjacencyHeatmap | None

    def get_class_name(self, code: int) -> str:
        if code >= 0:
            return self.class_names[code]
        return NONE_OF_THESE if code == OUT_OF_CLASS else "(unreached)"


def collect_report_data(run: StoredRun) -> ReportData:
    """Read what the report shows of the finished `run`. Its size is independent of `run.n_rows`."""
    job = run.result
    if isinstance(job, LabellingJob):
        metrics, outliers = job.labelling.metrics, job.labelling.outliers
    else:
        metrics, outliers = None, job.clustering.outliers
    class_names = [str(name) for name in get_class_names(run.labels, run.n_clusters).to_pylist()]
    predictions, totals = compute_totals(run, outliers, len(class_names))
    median_outlier_score = float(np.median(outliers.sample(10_000, 0)))
    novel_indices = [group["rows"][0] for group in metrics.missing_groups] if metrics else []
    sample = _embed_sample(run, predictions, np.array(novel_indices, np.int64))
    heatmap = _compute_heatmap(job.graph, predictions)
    return ReportData(class_names, metrics, totals, median_outlier_score, sample, heatmap)


def _embed_sample(
    run: StoredRun, predictions: RowBlocks[Predictions], extra_indices: Array
) -> EmbeddedSample | None:
    """Embed a random sample, a sample of the labelled rows and `extra_indices` by t-SNE."""
    job, labelled = run.result, run.labels.rows if run.labels else np.empty(0, np.int64)
    labelled_sample = labelled[sample_indices(len(labelled), TSNE_LABEL_SAMPLE_SIZE, 0)]
    random_sample = sample_indices(run.n_rows, TSNE_SAMPLE_SIZE, 0)
    indices = np.union1d(random_sample, np.r_[labelled_sample, extra_indices])
    if len(indices) < 10:
        return None
    flags = job.labelling.unfamiliar if isinstance(job, LabellingJob) else None
    is_novel = np.zeros(len(indices), bool) if flags is None else flags.take(indices)
    coordinates = compute_tsne(job.points.take(indices), job.config.antipodal)
    codes = predictions.take(indices).codes
    is_annotated = np.isin(indices, labelled) | (codes == OUT_OF_CLASS)
    return EmbeddedSample(indices, codes, is_annotated, is_novel, coordinates)


def _compute_heatmap(graph: Graph, predictions: RowBlocks[Predictions]) -> AdjacencyHeatmap | None:
    """Bin the edges of a sample of rows, sorted by class and then by decreasing confidence."""
    sample_size = max(EDGE_SAMPLE_SIZE // graph.targets.n_columns, 1)
    sample = sample_indices(len(predictions), sample_size, 0)
    node_ids, n_sampled = graph.get_node_ids(sample), len(sample)
    targets, weights = graph.targets.take(node_ids), graph.weights.take(node_ids)
    is_edge = (targets >= 0) & (weights > 0)
    if not is_edge.any():
        return None
    sources, targets, weights = np.nonzero(is_edge)[0], targets[is_edge], weights[is_edge]
    if graph.nodes is not None:
        targets = _find_first_rows(graph.nodes, targets)
    codes, confidence = predictions.take(row_indices := np.r_[sample, targets])
    order = np.lexsort((row_indices, -confidence, codes))  # the row index breaks ties
    ranks = np.empty(len(order), np.int64)
    ranks[order] = np.cumsum(order < n_sampled) - 1
    n_bins = min(MAX_HEATMAP_BINS, n_sampled)
    bins = ranks.clip(0) * n_bins // n_sampled
    sums, bin_codes = np.zeros((n_bins, n_bins)), np.zeros(n_bins, np.int64)
    np.add.at(sums, (bins[sources], bins[n_sampled:]), weights)
    bin_codes[bins[:n_sampled]] = codes[:n_sampled]
    intra_class_fraction = np.average(codes[sources] == codes[n_sampled:], weights=weights)
    return AdjacencyHeatmap(sums + sums.T, bin_codes, float(intra_class_fraction))


def _find_first_rows(row_nodes: RowBlocks[Array], node_ids: Array) -> Array:
    """Return the index of the first row of each of `node_ids`; `row_nodes` maps rows to nodes."""
    matches = row_nodes.map(_find_block_rows, row_nodes.get_row_ranges(), np.unique(node_ids))
    matched_ids, row_indices = matches.gather()
    matched_ids, first = np.unique(matched_ids, return_index=True)
    return row_indices[first][np.searchsorted(matched_ids, node_ids)]


def _find_block_rows(row_nodes: Array, span: range, node_ids: Array) -> tuple[Array, Array]:
    block_ids, first = np.unique(row_nodes, return_index=True)
    is_match = np.isin(block_ids, node_ids, assume_unique=True)
    return block_ids[is_match], first[is_match] + span.start
