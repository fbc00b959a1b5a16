"""The base class of the estimators that build a graph."""

from typing import Any

import scipy.sparse as sp
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from dasklrr.blocks import as_row_blocks
from dasklrr.errors import InputError
from dasklrr.estimators.anndata_input import resolve_obs_column
from dasklrr.estimators.base import Estimator
from dasklrr.estimators.precomputed import read_graph
from dasklrr.estimators.targets import read_batches
from dasklrr.graph.edges import Graph
from dasklrr.graph.user_graph import compute_diffusion_features
from dasklrr.preprocessing.batch_correction import Batches
from dasklrr.workflow.graph import GraphJob, JobInputs
from dasklrr.workflow.preparation import prepare_inputs, validate_user_graph_settings
from dasklrr.workflow.stages import StageCache


class GraphEstimator(Estimator):
    """Adds `graph_`, precomputed graphs and batch correction."""

    affinity: str | None
    _graph: Graph
    _adjacency: sp.csr_array | None
    _batches: Batches | None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.affinity == "precomputed"
        return tags

    @property
    def graph_(self) -> sp.csr_array:
        """The symmetric adjacency matrix, of shape (n_samples, n_samples), in the order of `X`.

        It is gathered from the workers on first access.
        """
        check_is_fitted(self)
        if self._adjacency is None:
            self._adjacency = self._graph.to_scipy()
        return self._adjacency

    def _prepare_job(self, X: Any, batch: Any, cache: StageCache) -> JobInputs:
        """Return the inputs of a job on `X`, whose rows are in the batches `batch`, if any."""
        params = self._get_user_params()
        self._adjacency = self._batches = W = None
        if self.affinity == "precomputed":
            validate_user_graph_settings(params, batch is not None)
            if params.get("refine") or params.get("regression"):
                raise InputError("refine and regression need features, and X is a graph; drop them")
            self._adjacency = W = read_graph(X)
            validate_data(self, W, skip_check_array=True)
            blocks, sparse = as_row_blocks(compute_diffusion_features(W, params["seed"])), False
        else:
            blocks, sparse = self._read_blocks(X, reset=True)
            if batch is not None:
                self._batches = read_batches(resolve_obs_column(X, batch, "batch"), len(blocks))
        inputs = prepare_inputs(blocks, sparse, params, cache, batches=self._batches, graph=W)
        self._projection = inputs.projection
        return inputs

    def _record_model(self, job: GraphJob) -> None:
        """Set `recipe_` and `choice_`, whose "settings" are named as constructor parameters."""
        summary = job.summarize_model()
        settings = {"random_state" if k == "seed" else k: v for k, v in summary["settings"].items()}
        self.recipe_, self.choice_ = job.config, summary | {"settings": settings}
