"""Type aliases that are shared by the whole package."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np

#: A dense array. Docstrings give its shape and dtype.
type Array = np.ndarray[Any, np.dtype[Any]]
#: A JSON object, as in a manifest or a command's summary.
type Json = dict[str, Any]
