"""Cache keys: a stage's arguments as JSON, with digests in place of bulk data."""

import hashlib
import inspect
import weakref
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from dasklrr.blocks.sparse import is_sparse
from dasklrr.types import Json
from dasklrr.workflow.stages import REVISIONS


class KeyBuilder:
    """Builds cache keys. Row blocks and stage results are encoded as registered identifiers."""

    def __init__(self) -> None:
        self._identifiers: dict[int, str] = {}

    def register[T](self, value: T, identifier: str) -> T:
        """Represent `value` by `identifier` in keys for as long as it exists, and return it."""
        self._identifiers[id(value)] = identifier
        weakref.finalize(value, self._identifiers.pop, id(value), None)
        return value

    def build_key(
        self, stage: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Json:
        """Return the revision of `stage` and the arguments of `function`, by parameter name."""
        arguments = inspect.signature(function).bind(*args, **kwargs).arguments
        return {"revision": REVISIONS[stage], **self.encode_value(arguments)}

    def encode_value(self, value: Any) -> Any:
        """Return JSON that determines `value`. Raise `TypeError` if there is none."""
        if id(value) in self._identifiers:
            return self._identifiers[id(value)]
        if isinstance(value, np.generic):
            return value.item()
        if value is None or isinstance(value, int | float | str):
            return value
        if isinstance(value, np.ndarray):
            checksum = hashlib.sha256(np.ascontiguousarray(value).data).hexdigest()
            return f"{value.dtype} {value.shape} {checksum}"
        if is_sparse(value):
            return self.encode_value([value.shape, value.indptr, value.indices, value.data])
        if is_dataclass(value):
            value = {field.name: getattr(value, field.name) for field in fields(value)}
        if isinstance(value, Mapping):
            return {name: self.encode_value(item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.encode_value(item) for item in value]
        raise TypeError(f"an unregistered {type(value).__name__} cannot be part of a cache key")
