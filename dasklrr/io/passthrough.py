"""Passthrough columns (`--show`): input columns that are copied to output tables as text."""

from collections.abc import Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from dasklrr.io.arrow import as_text

# The column names that dasklrr writes, or that its readers interpret.
_RESERVED_COLUMNS = {
    *("id", "ids", "label", "labels", "confidence", "status", "runner_up", "outlier", "suspect"),
    *("suggested", "novelty", "unfamiliar", "accepted", "guess", "picked_as"),
}
# The control characters that are invalid in a spreadsheet.
CONTROL_PATTERN = r"[\x00-\x08\x0b\x0c\x0e-\x1f]"


def pack_passthrough(columns: Sequence[pa.Array]) -> pa.StructArray | None:
    """Return `columns` as one struct array of strings, or None if there are no columns."""
    text = [pc.replace_substring_regex(as_text(column), CONTROL_PATTERN, " ") for column in columns]
    return pa.StructArray.from_arrays(text, list(map(str, range(len(text))))) if text else None


def unpack_passthrough(passthrough: pa.StructArray | None) -> list[pa.Array]:
    """Return the columns of a `pack_passthrough` result."""
    return [] if passthrough is None else passthrough.flatten()


def append_passthrough(
    columns: Mapping[str, pa.Array], names: Sequence[str], passthrough: Sequence[pa.Array]
) -> dict[str, pa.Array]:
    """Return `columns` followed by the `passthrough` columns, under their `names`.

    A name that is reserved or in use, ignoring case, gets the prefix "shown_".
    """
    table, used_names = (
        dict(columns),
        _RESERVED_COLUMNS | {name.strip().casefold() for name in columns},
    )
    for name, text in zip(names, passthrough, strict=True):
        while name.strip().casefold() in used_names:
            name = f"shown_{name}"
        used_names.add(name.strip().casefold())
        table[name] = text
    return table
