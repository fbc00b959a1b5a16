"""Every hyperparameter of a model, declared once with its type, default, bounds and help text.

The declarations form setting groups, which both the configurations and the estimators inherit.
A group's type parameter is the type of an unset value: `Never` in a configuration, which is
complete, and `None` in an estimator, which leaves unset values to model selection.
"""

import difflib
import math
from collections.abc import Mapping
from dataclasses import Field, dataclass, field, fields, is_dataclass, replace
from numbers import Integral, Real
from typing import Any, Never, Self, cast, dataclass_transform

from dasklrr.errors import InputError


def declare_setting(
    default: Any,
    stage: str,
    help: str,
    kind: type | tuple[str, ...],
    low: float = 0,
    high: float = math.inf,
    *,
    auto: bool = False,
) -> Any:
    """Return the dataclass field of a setting that `stage` reads.

    `kind` is bool, int, float or a tuple of choices. Integers lie in [low, high], floats in
    (low, high). A `default` of None allows None. Model selection chooses an `auto` setting, so
    its default applies only to a model that the user names.
    """
    metadata = {"stage": stage, "help": help, "kind": kind, "low": low, "high": high, "auto": auto}
    return field(default=default, metadata=metadata)


def format_default(setting: Field[Any]) -> str:
    """Return the suffix of the help text of `setting` that states its default."""
    value = "off" if setting.default is False else setting.default
    if setting.metadata.get("auto"):
        value = "auto" if value is None else f"auto; {value} in a named model"
    return "" if value in (None, ()) else f" (default: {value})"


def validate_setting(setting: Field[Any], value: Any) -> Any:
    """Return `value` as a built-in type. Raise `InputError` if `setting` does not allow it."""
    kind, low, high = (setting.metadata[key] for key in ("kind", "low", "high"))
    if value is None and setting.default is None:
        return None
    is_bool = type(value).__name__ == "bool"  # NumPy's too
    if isinstance(kind, tuple):
        is_valid = isinstance(value, str) and value in kind
        expected = f"one of {', '.join(kind)}"
    elif kind is int:
        is_valid = isinstance(value, Integral) and not is_bool and low <= int(value) <= high
        expected = f"an integer of at least {low}" + f", at most {high}" * (high < math.inf)
    elif kind is float:
        is_valid = isinstance(value, Real) and not is_bool and low < float(value) < high
        expected = f"a number above {low}" + f" and below {high}" * (high < math.inf)
    else:
        is_valid = isinstance(value, kind) or (kind is bool and is_bool)
        expected = f"a {kind.__name__}"
    if not is_valid:
        raise InputError(f"{setting.name} must be {expected}, not {value!r}")
    return value if isinstance(kind, tuple) else kind(cast(Any, value))


def validate_setting_names(settings: Mapping[str, Any], valid_names: list[str]) -> None:
    """Raise `InputError`, with the closest match, for a key of `settings` not in `valid_names`."""
    for name in settings.keys() - set(valid_names):
        matches = difflib.get_close_matches(name, valid_names, n=1)
        raise InputError(f"unknown setting {name!r}" + "".join(f"; try {m!r}" for m in matches))


@dataclass_transform(eq_default=False, kw_only_default=True)
def mark_setting_group[T](cls: type[T]) -> type[T]:
    """Tell type checkers that the annotations of `cls` are constructor parameters of subclasses.

    A group is not a dataclass at run time, because estimators would inherit that. Dask hashes and
    copies a dataclass by its fields alone, which omit the fitted attributes.
    """
    return cls


@dataclass_transform(eq_default=False, kw_only_default=True)
def _make_config[T](cls: type[T]) -> type[T]:
    """Make `cls` a frozen dataclass whose fields are the settings of its base classes."""
    groups = [base for base in reversed(cls.__bases__) if not is_dataclass(base)]
    cls.__annotations__ = {k: v for group in groups for k, v in group.__annotations__.items()}
    return dataclass(frozen=True)(cls)


REPRESENTATIONS = (
    *("auto", "neighbors", "heat", "lrr", "sslrr", "klrr", "mklrr", "lrcb", "glrr", "mlrr"),
    *("lrrlc", "nnlrs", "ssnnlrs", "l1", "ssl1", "spg", "lnp", "cass", "lsr", "smr", "cil2"),
)
AFFINITIES = (
    *("auto", "cosine", "euclidean", "heat", "absolute", "colinkage", "matching"),
    "precomputed",
)
PROPAGATIONS = ("smooth", "lgc", "harmonic", "poisson")

# Each semi-supervised model is a base model with `label_constraint=True`.
_BASE_MODELS = {"sslrr": "lrr", "ssl1": "l1", "ssnnlrs": "nnlrs"}


# fmt: off
@mark_setting_group
class RepresentationSettings[Unset]:
    """Settings of the self-expressive model and its solver."""

    representation: str | Unset = declare_setting(
        "auto", "represent", "representation model; auto selects one from the data",
        REPRESENTATIONS)
    scaling: str | Unset = declare_setting(
        "unit", "represent",
        "unit: L2-normalise the rows; root: signed square root, then unit; "
        "standard: scale columns to unit variance; none: no scaling; robust: centre, and shrink "
        "large-scale columns; robust-unit and robust-root: robust, then unit or root; "
        "projected-unit: root, then 256 principal components, then unit (for wide sparse rows)",
        ("unit", "root", "standard", "none", "robust", "robust-unit", "robust-root",
         "projected-unit"), auto=True)
    rank: int | None = declare_setting(
        None, "represent", "approximate rank of the coefficients; 64 in a named model without lam",
        int, 1, auto=True)
    lam: float | None = declare_setting(
        None, "represent", "weight of the error term, instead of rank", float)
    affine: bool | Unset = declare_setting(
        False, "represent", "constrain each row's coefficients to sum to 1", bool)
    label_constraint: bool | Unset = declare_setting(
        False, "represent", "force coefficients between rows with different labels to zero", bool)
    error: str | Unset = declare_setting(
        "auto", "represent",
        "norm of the error: L2,1 (rows), L1 (entries) or half the squared Frobenius norm "
        "(squared); auto uses the representation's default",
        ("auto", "rows", "entries", "squared"))
    beta: float | None = declare_setting(
        None, "represent", "weight of the second penalty of nnlrs, lrrlc, glrr and mlrr", float)
    candidates: int | None = declare_setting(
        None, "represent",
        "nearest neighbours in the dictionary of l1, spg, lnp and cass, or in the smoothness "
        "penalty of glrr, mlrr and smr", int, 1)
    solver: str | Unset = declare_setting(
        "auto", "represent",
        "solve LRR by a paper's slower algorithm: ladmap (Zhuang et al.) or alm (Peng et al.)",
        ("auto", "ladmap", "alm"))
    directions: int | None = declare_setting(
        None, "represent", "number of principal components that approximate the rows", int, 1,
        auto=True)
    tol: float | Unset = declare_setting(
        1e-3, "represent", "relative duality gap at which the solver stops", float, 0, 1)
    max_iter: int | Unset = declare_setting(
        2000, "represent", "maximum number of solver iterations", int, 1)
    svd: str | Unset = declare_setting(
        "auto", "represent", "SVD inside the solver; auto is randomized when that is cheaper",
        ("auto", "exact", "randomized"))
    kernel: str | Unset = declare_setting(
        "gaussian", "represent", "kernel of klrr and mklrr", ("gaussian", "polynomial", "linear"))
    bandwidth: float | Unset = declare_setting(
        1.0, "represent",
        "width of the Gaussian kernel, in mean pairwise distances; also scales the width of cil2",
        float)
    degree: int | Unset = declare_setting(
        2, "represent", "degree of the polynomial kernel", int, 1, 10)
    landmarks: int | Unset = declare_setting(
        1024, "represent", "Nystrom landmarks; the kernel is exact up to this many rows", int, 2,
        auto=True)
    kernel_error: str | Unset = declare_setting(
        "feature", "represent", "measure the error in feature space, or on the kernel matrix",
        ("feature", "matrix"))
    gamma: float | Unset = declare_setting(
        0.01, "represent", "strength of mklrr's manifold-adaptive kernel deformation", float)


@mark_setting_group
class _SeedSetting:
    """A group that the estimators do not inherit: they take `random_state`."""

    seed: int = declare_setting(0, "represent", "random seed", int, 0, 2**32 - 1)


@mark_setting_group
class SearchSettings[Unset]:
    """Settings of the neighbour search, which the graph stage and some representations run."""

    antipodal: bool | Unset = declare_setting(
        False, "graph", "treat x and -x as equal (neighbours by absolute cosine)", bool, auto=True)
    recall: float | Unset = declare_setting(
        0.95, "graph", "target recall of the approximate neighbour search", float, 0, 1)


@mark_setting_group
class GraphSettings[Unset]:
    """Settings of the edges and their weights."""

    affinity: str | Unset = declare_setting(
        "auto", "graph", "edge weight function; auto uses the representation's default", AFFINITIES)
    n_neighbors: int | Unset = declare_setting(
        10, "graph", "nearest neighbours of each row", int, 1, auto=True)
    links: int | None = declare_setting(
        None, "graph",
        "heaviest edges kept per row of absolute or colinkage (all, unless those are dense "
        "and there are more than 4,096 rows: then n_neighbors)", int, 1)
    threshold: float | None = declare_setting(
        None, "graph",
        "drop edges of absolute or colinkage below this fraction of the row's maximum weight",
        float, 0, 1)
    sharpness: float | Unset = declare_setting(
        4.0, "graph", "edge weights are exp(-sharpness d^2 / d_k^2)", float, 0, 50, auto=True)


@mark_setting_group
class PropagationSettings[Unset]:
    """Settings of label propagation and of the ensemble."""

    propagation: str | Unset = declare_setting(
        "smooth", "propagate", "label propagation method", PROPAGATIONS)
    sigma: float | Unset = declare_setting(
        3.0, "propagate", "label noise of smooth: 0.1 is near harmonic, 10 near poisson", float)
    alpha: float | Unset = declare_setting(
        0.99, "propagate", "fraction of a row's score that lgc takes from neighbours", float, 0, 1)
    refine: bool | Unset = declare_setting(
        False, "propagate",
        "use the ensemble with kernel ridge regression and Gaussian classifiers, weighted by "
        "cross-validation", bool, auto=True)
    joint: int | Unset = declare_setting(
        0, "propagate", "maximum iterations of relearning the graph from the predicted classes",
        int, auto=True)
    pull: float | Unset = declare_setting(
        1.0, "propagate", "weight of the class scores in the relearnt graph's embedding", float,
        auto=True)
    regression: int | Unset = declare_setting(
        0, "propagate", "minimum weight of kernel ridge regression in the scores, in percent",
        int, 0, 99)
    class_shares: str | Unset = declare_setting(
        "free", "propagate",
        "class prior. free: none; estimated: remove the imbalance that prediction errors explain; "
        "equal: uniform; labels: the class frequencies of the labels",
        ("free", "estimated", "equal", "labels"))
# fmt: on


@_make_config
class RepresentationConfig(SearchSettings[Never], _SeedSetting, RepresentationSettings[Never]):
    """The settings that the representation stage can read, and so those in its cache key."""

    @property
    def model(self) -> str:
        """The name of the representation without its label constraint."""
        return _BASE_MODELS.get(self.representation, self.representation)


@_make_config
class GraphConfig(GraphSettings[Never], RepresentationConfig):
    """The settings that the graph stage can read, and so those in its cache key."""


@_make_config
class ModelConfig(PropagationSettings[Never], GraphConfig):
    """The validated, immutable settings of the representation, the graph and label propagation.

    The user fixes some settings, and model selection supplies the rest. A fitted estimator's
    `recipe_` is an instance.

    Raises
    ------
    InputError
        If a value has the wrong type or is out of bounds, or if both `rank` and `lam` are set.
    """

    def __post_init__(self) -> None:
        values = {f.name: validate_setting(f, getattr(self, f.name)) for f in fields(self)}
        if self.rank is not None and self.lam is not None:
            raise InputError("rank and lam both set the weight of the error; give only one")
        values["label_constraint"] |= self.representation in _BASE_MODELS
        values["affine"] |= self.representation == "sslrr"
        vars(self).update(values)

    def with_overrides(self, overrides: Mapping[str, Any]) -> Self:
        """Return a copy with the settings in `overrides`.

        Parameters
        ----------
        overrides : mapping
            Values by setting name. Setting one of `rank` and `lam` clears the other.

        Returns
        -------
        ModelConfig

        Raises
        ------
        InputError
            If a name is unknown or a value is invalid.
        """
        validate_setting_names(overrides, [setting.name for setting in fields(self)])
        cleared = dict.fromkeys(("rank", "lam") if overrides.keys() & {"rank", "lam"} else ())
        return replace(self, **{**cleared, **overrides})

    def get_stage_settings(self, stage: str) -> dict[str, Any]:
        """Return the values of the settings that are declared for one stage.

        Parameters
        ----------
        stage : {"represent", "graph", "propagate"}

        Returns
        -------
        dict
            Values by setting name.
        """
        return {f.name: getattr(self, f.name) for f in fields(self) if f.metadata["stage"] == stage}
