"""Exclusion of predicted labels when a dasklrr result is read as labels or as data."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from dasklrr.io.arrow import as_text, mask_as_null, to_string_array
from dasklrr.io.readers.base import normalize_column_name, warn_user

STATUS_ADVICE = "set a row's status to 'given' to use its label"
# The status column of each label column in the `obs` of an AnnData result.
_STATUS_NAMES = {"dasklrr_label": "dasklrr_status", "dasklrr_cluster": "dasklrr_cluster_status"}


def find_status_column(names: Sequence[str], label_name: str) -> int | None:
    """Return the index in `names` of the status column that describes `label_name`, if any."""
    label_key, keys = normalize_column_name(label_name), list(map(normalize_column_name, names))
    status_key = _STATUS_NAMES.get(label_key, "status")
    return keys.index(status_key) if status_key in keys and status_key != label_key else None


def drop_inferred_labels(labels: pa.Array, status: pa.Array) -> tuple[pa.Array, int]:
    """Return `labels` with "" where `status` is inferred or unreached, and the number removed."""
    is_inferred = pc.is_in(pc.utf8_lower(status), to_string_array(["inferred", "unreached"]))
    remaining = as_text(mask_as_null(is_inferred, labels))
    return remaining, pc.sum(pc.not_equal(remaining, labels)).as_py() or 0


def warn_of_inferred_labels(n_inferred: int, url: str) -> None:
    """Warn that `n_inferred` labels of `url` are excluded, unless that number is 0."""
    if n_inferred:
        message = f"{url} is a result table, so its {n_inferred:,} inferred labels are left out"
        warn_user(f"{message}; {STATUS_ADVICE}")
