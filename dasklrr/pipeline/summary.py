"""The entries of a job's summary that describe its model."""

from dataclasses import asdict

from dasklrr.linalg.convergence import Convergence
from dasklrr.store.dataset import StoredDataset
from dasklrr.types import Json
from dasklrr.workflow.clustering import ClusteringJob
from dasklrr.workflow.graph import GraphJob, RepresentationJob
from dasklrr.workflow.labelling import LabellingJob


def describe_model(job: RepresentationJob, data: StoredDataset) -> Json:
    """Return the summary entries of each stage of `job`. `data` supplies ids and text."""
    fit = job.representation.fit
    summary: Json = {"choice": job.summarize_model()} if job.selection.reason else {}
    summary |= {"recipe": asdict(job.config), "rank": fit.rank, "lam": fit.lam}
    summary |= {"objective": fit.objective, "gap": fit.convergence and fit.convergence.gap}
    summary["solver"] = _describe_convergence(fit.convergence)
    if isinstance(job, GraphJob):
        summary["recall"] = job.graph.recall
    if isinstance(job, LabellingJob):
        labelling = job.labelling
        summary |= {"propagation": _describe_convergence(labelling.convergence)}
        summary |= {"n_components": labelling.n_components, "n_unreached": labelling.n_unreached}
        summary["n_zero_rows"] = len(labelling.zero_rows)
        summary["missing_groups"] = [
            {"size": group["size"], "ids": data.get_ids(rows), "shown": data.get_passthrough(rows)}
            for group in labelling.metrics.missing_groups
            for rows in [group["rows"]]
        ]
    if isinstance(job, ClusteringJob):
        clustering = job.clustering
        summary["n_components"] = clustering.n_components
        summary["cut"] = _describe_convergence(clustering.convergence)
        summary |= {"n_clusters": clustering.n_clusters, "n_zero_rows": len(clustering.zero_rows)}
    return summary


def _describe_convergence(convergence: Convergence | None) -> Json | None:
    if convergence is None:
        return None
    return {name: value for name, value in asdict(convergence).items() if name != "history"}
