"""AnnData objects as input. They are recognised by duck typing, so anndata is never imported."""

from typing import Any

from dasklrr.errors import InputError
from dasklrr.io.arrow import format_truncated_list


def is_anndata(X: Any) -> bool:
    return all(hasattr(type(X), name) for name in ("obs", "var_names", "obsp"))


def get_anndata_matrix(data: Any) -> Any:
    """Return the matrix of cells by genes."""
    if (X := data.X) is None:
        raise InputError('the AnnData has no X; pass one of its arrays, such as obsm["X_pca"]')
    return X[:] if data.isbacked else X


def get_anndata_graph(data: Any) -> Any:
    """Return scanpy's neighbour graph, `obsp["connectivities"]`."""
    if "connectivities" not in data.obsp:
        raise InputError(
            'the AnnData has no obsp["connectivities"]; run scanpy.pp.neighbors, or pass the '
            "graph itself"
        )
    return data.obsp["connectivities"]


def resolve_obs_column(X: Any, values: Any, name: str) -> Any:
    """Return `X.obs[values]` if the argument `name` is a string; otherwise `values`."""
    if not isinstance(values, str):
        return values
    if not is_anndata(X):
        raise InputError(
            f"{name}={values!r} names a column, which needs an AnnData as X; pass the column itself"
        )
    if values not in X.obs:
        columns = format_truncated_list(list(map(str, X.obs))) or "no columns"
        raise InputError(f"{name}={values!r} is not a column of obs, which has {columns}")
    return X.obs[values]
