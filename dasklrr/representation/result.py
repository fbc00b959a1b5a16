"""The results of fitting a representation, as the later stages use them."""

from dataclasses import dataclass, replace

import numpy as np

from dasklrr.blocks import RowBlocks
from dasklrr.labels import Labels
from dasklrr.linalg.convergence import Convergence
from dasklrr.preprocessing.features import FeatureMap, LinearMap
from dasklrr.representation.coefficients import LowRankFactors, SparseCoefficients, SpectralFilter
from dasklrr.types import Array


@dataclass(frozen=True)
class RepresentationFit:
    """The solution of a self-representation model, X = C X + E, on given features.

    Attributes
    ----------
    embedding : RowBlocks of shape (n_rows, n_components)
        P sqrt(s), for the SVD C = P diag(s) Q'. If C is sparse or absent, the features themselves.
    embed : LinearMap, optional
        The least-squares map from features to the embedding, for new rows.
    coefficients : LowRankFactors, SpectralFilter or SparseCoefficients, optional
        The matrix C.
    errors : RowBlocks of shape (n_rows,), optional
        The norm of each row of E.
    lam, rank, objective : optional
        The weight of the error term, the rank of C and the objective value.
    convergence : Convergence, optional
        The termination status of an iterative solver.
    method : str
        The name of the solver, for reports.
    constraint : Labels, optional
        For a model without C, the labels of the label constraint, which the graph then enforces.
    """

    embedding: RowBlocks[Array]
    embed: LinearMap | None = None
    coefficients: LowRankFactors | SpectralFilter | SparseCoefficients | None = None
    errors: RowBlocks[Array] | None = None
    lam: float | None = None
    rank: int | None = None
    objective: float | None = None
    convergence: Convergence | None = None
    method: str = ""
    constraint: Labels | None = None


@dataclass(frozen=True)
class Embedder:
    """The map from new raw rows to the embedding."""

    features: FeatureMap
    linear: LinearMap | None

    def __call__(self, block: Array) -> Array:
        features = self.features(block)
        return (self.linear(features) if self.linear else features).astype(np.float32)


@dataclass(frozen=True)
class Representation:
    """The map from raw rows to features, and the model fitted on those."""

    features: FeatureMap
    fit: RepresentationFit

    @property
    def embedder(self) -> Embedder:
        return Embedder(self.features, self.fit.embed)

    def attach_rows(self, X: RowBlocks[Array]) -> Representation:
        """Expand a `SpectralFilter` into lazy factors, from the fitted raw rows `X`."""
        if not isinstance(self.fit.coefficients, SpectralFilter):
            return self
        embedding = self.fit.embedding.map(np.asarray, np.float32)
        factors = self.fit.coefficients.to_factors(embedding, self.features.transform_blocks(X))
        return replace(self, fit=replace(self.fit, embedding=embedding, coefficients=factors))
