"""Variables of MATLAB files: version 7.3, which is HDF5, and the older versions."""

import warnings
from collections.abc import Callable
from typing import IO, Any

import numpy as np

from dasklrr.io.arrow import as_text, format_truncated_list
from dasklrr.io.readers.arrays import (
    Container,
    DecodedArray,
    LazyArray,
    SparseArray,
    transpose_lazily,
)
from dasklrr.io.readers.base import warn_user
from dasklrr.types import Array


def load_variables(file: IO[bytes], url: str) -> Container:
    """Load all variables of `file`, a .mat file before version 7.3. `url` is for messages."""
    from scipy.io import loadmat, matlab

    with warnings.catch_warnings(action="ignore"):
        variables = loadmat(file)

    def list_keys() -> list[str]:
        objects = {k: v for k, v in variables.items() if isinstance(v, matlab.MatlabOpaque)}
        # Older SciPy stores an object under "None", with its name in the first field.
        warn_of_objects([v[0][0].decode() if k == "None" else k for k, v in objects.items()], url)
        return [key for key in variables if key not in objects and key[:2] != "__"]

    def get_array(key: str) -> LazyArray:
        array = variables[key]
        if not isinstance(array, np.ndarray):
            return SparseArray.from_scipy(array)
        if array.dtype != object:
            return array
        # A cell array holds one id or label per cell.
        return _decode_lazily(array.ravel(), lambda cell: str(cell.item()) if cell.size else "")

    return Container(list_keys, get_array, is_sequential=True)


def open_hdf5_variable(node: Any, root: Any) -> LazyArray:
    """Return the dataset `node` of the version 7.3 file `root`, transposed to MATLAB's layout."""

    def decode_utf16(codes: Array) -> str:
        return codes.astype("<u2").tobytes().decode("utf-16-le")

    def decode_cell(reference: Any) -> str:
        value = root[reference]
        if value.attrs.get("MATLAB_empty"):
            return ""
        is_text = value.attrs["MATLAB_class"] == b"char"
        return decode_utf16(value[:]) if is_text else as_text(value[:])[0].as_py()

    if node.attrs["MATLAB_class"] == b"char":
        return _decode_lazily(transpose_lazily(node), decode_utf16)
    if node.attrs["MATLAB_class"] == b"cell":
        return _decode_lazily(node[:].ravel(), decode_cell)
    return transpose_lazily(node)


def warn_of_objects(names: list[str], url: str) -> None:
    """Warn that the opaque MATLAB objects `names` of `url`, if there are any, are skipped."""
    if names:
        warn_user(
            f"{format_truncated_list(names)} in {url} is left out, as only MATLAB reads its "
            "strings, tables and other objects; save ids or labels with cellstr(), and features "
            "with table2array()"
        )


def _decode_lazily(array: LazyArray, decode_row: Callable[[Any], str]) -> DecodedArray:
    """Return the text vector that `decode_row` gives for the rows of `array`."""
    return DecodedArray(array.shape[:1], lambda rows: np.array([*map(decode_row, array[rows])]))
