"""The registry of models: each one's objective terms, default affinity and size limits."""

from dataclasses import dataclass, replace
from typing import Literal

from dasklrr.blocks.executors import get_executor
from dasklrr.config import RepresentationConfig
from dasklrr.errors import InputError, LimitError
from dasklrr.representation.terms import Terms

MAX_MATCHING_ROWS = 20_000
MAX_DENSE_ROWS = 10_000
MAX_TRACE_ATOMS = 1000


@dataclass(frozen=True)
class ModelSpec:
    """The static description of a model.

    Attributes
    ----------
    family : {"nuclear", "codes", "ridge", "none"}
        The penalty on C (nuclear norm, l1, quadratic, or no C), which determines the solver.
    affinity : str
        The default affinity.
    terms : Terms
        The default terms of the objective.
    errors : tuple of str
        The error norms that it supports besides `terms.error`.
    layout : {"streamed", "gathered", "one-block", "dense"}
        What one task holds: a block of rows, a copy of all rows, the whole solver state, or
        blocks of an n x n matrix.
    max_rows : float
        The row limit.
    """

    family: Literal["nuclear", "codes", "ridge", "none"]
    affinity: str
    terms: Terms = Terms()  # noqa: RUF009 (frozen)
    errors: tuple[str, ...] = ()
    layout: Literal["streamed", "gathered", "one-block", "dense"] = "streamed"
    max_rows: float = float("inf")

    @property
    def sparse(self) -> bool:
        """Whether C is stored as sparse rows, not as factors with an embedding."""
        return self.family == "codes" or self.terms.entrywise

    @property
    def affinities(self) -> tuple[str, ...]:
        """The affinities that the model supports."""
        geometric = () if self.sparse else ("cosine", "euclidean", "heat")
        return geometric + (() if self.family == "none" else ("absolute", "colinkage", "matching"))

    def estimate_task_bytes(self, n_rows: int, n_features: int) -> int:
        """Return the memory of one task, excluding the blocks that stream through it."""
        if self.layout == "dense":
            return n_rows * (32 * n_rows + 64 * min(n_rows, 2048) + 16 * n_features)
        return {"streamed": 0, "gathered": 8, "one-block": 96}[self.layout] * n_rows * n_features

    def can_fit(self, n_rows: int, n_features: int) -> bool:
        """Return whether data of this shape is within the row limit and a task's memory."""
        n_bytes = self.estimate_task_bytes(n_rows, n_features)
        return n_rows <= self.max_rows and n_bytes <= get_executor().get_memory_limits()[0]


ENTRIES = ("entries",)

# fmt: off
MODELS = {
    "neighbors": ModelSpec("none", "euclidean"),
    "heat":  ModelSpec("none", "heat"),
    "lrr":   ModelSpec("nuclear", "cosine", errors=ENTRIES),
    "klrr":  ModelSpec("nuclear", "cosine"),
    "mklrr": ModelSpec("nuclear", "cosine"),
    "lrcb":  ModelSpec("nuclear", "matching", errors=ENTRIES, max_rows=MAX_MATCHING_ROWS),
    "glrr":  ModelSpec("nuclear", "cosine", Terms("rows", "smooth", 0.1, neighbors=5), ENTRIES,
                   "one-block"),
    "mlrr":  ModelSpec("nuclear", "cosine", Terms("rows", "manifold", 0.5, neighbors=10), ENTRIES,
                   "one-block"),
    "lrrlc": ModelSpec("nuclear", "absolute", Terms("rows", "local", 0.2), ENTRIES,
                   "dense", MAX_DENSE_ROWS),
    "nnlrs": ModelSpec("nuclear", "absolute", Terms("rows", "sparse", 0.2, nonnegative=True),
                   ENTRIES, "dense", MAX_DENSE_ROWS),
    "l1":    ModelSpec("codes", "absolute", Terms("squared"), ENTRIES, "gathered"),
    "spg":   ModelSpec("codes", "absolute", Terms("squared", nonnegative=True), ENTRIES,
                   "gathered"),
    "lnp":   ModelSpec("codes", "absolute",
                   Terms("squared", nonnegative=True, affine=True, neighbors=40), (), "gathered"),
    "cass":  ModelSpec("codes", "absolute", Terms("squared", "trace"), (), "gathered"),
    "cil2":  ModelSpec("ridge", "cosine", Terms("correntropy")),
    "lsr":   ModelSpec("ridge", "cosine", Terms("squared")),
    "smr":   ModelSpec("ridge", "cosine", Terms("squared", "smooth", neighbors=5), (),
                   "one-block"),
}
# fmt: on


def resolve_terms(config: RepresentationConfig) -> Terms:
    """Return the model's terms, with the overrides in `config` applied.

    Raises
    ------
    InputError
        If the model does not support the value of `error`, `solver` or `rank`.
    """
    model = MODELS[config.model]
    terms = model.terms
    allowed = {
        "error": ("auto", terms.error, *model.errors),
        "solver": ("auto", *["ladmap", "alm"] * (model.family == "nuclear" and not terms.penalty)),
    }
    for name, choices in allowed.items():
        if (value := getattr(config, name)) not in choices:
            raise InputError(
                f"{config.representation} does not take {name}={value}; use {', '.join(choices)}"
            )
    if config.rank and model.sparse:
        raise InputError(f"{config.representation} does not take rank; set lam instead")
    return replace(
        terms,
        error=terms.error if config.error == "auto" else config.error,
        beta=config.beta or terms.beta,
        affine=config.affine or terms.affine,
        neighbors=config.candidates or terms.neighbors,
    )


def validate_model_size(config: RepresentationConfig, n_rows: int, n_features: int) -> None:
    """Check, before any pass, that the configured model can fit `n_rows` x `n_features`.

    Raises
    ------
    LimitError
        If it cannot. The message lists the models that can.
    """
    model, name = MODELS[config.model], config.representation
    shape = n_rows, min(n_features, config.directions or n_features)
    if model.terms.penalty == "trace" and min(config.candidates or 0, n_rows) > MAX_TRACE_ATOMS:
        raise LimitError(
            f"{name} takes at most {MAX_TRACE_ATOMS:,} candidates, not {config.candidates:,}: "
            "its time is cubic in them"
        )
    if model.can_fit(*shape):
        return
    cause = f"takes at most {model.max_rows:,} rows, not {n_rows:,}"
    if n_rows <= model.max_rows:
        required, limit = model.estimate_task_bytes(*shape), get_executor().get_memory_limits()[0]
        cause = f"on {n_rows:,} x {shape[1]:,} needs about {required / 1e9:.3g} GB"
        cause += f" and a task has {limit / 1e9:.3g} GB"
    alternatives = ", ".join(other for other, spec in MODELS.items() if spec.can_fit(*shape))
    raise LimitError(f"{name} {cause}; these would fit: {alternatives}")
