"""Options for reading input files. This module imports no library, so that `--help` is fast."""

from dataclasses import dataclass, field
from typing import Any, Literal


def _make_option(help: str, kind: type | tuple[str, ...] = str, default: Any = None) -> Any:
    """Return the field of an option. `kind` is str, bool, list (of str) or a tuple of choices."""
    return field(default=default, metadata={"help": help, "kind": kind, "low": 0, "high": 0})


@dataclass(frozen=True, slots=True)
class ReadOptions:
    """Options that resolve ambiguities in input files; each field's metadata has its help text.

    None means that the reader infers the value, or raises `InputError` if it is ambiguous.
    """

    id_column: str | None = _make_option("column of ids, in the data and in the labels")
    label_column: str | None = _make_option("column of labels, in the label file or in the data")
    ignore_columns: tuple[str, ...] = _make_option("columns that are not features", list, ())
    key: str | None = _make_option("array in .npz, zarr, HDF5, .mat or .h5ad; column of vectors")
    samples: Literal["rows", "columns"] | None = _make_option(
        "whether an array holds its samples in rows or in columns", ("rows", "columns")
    )
    decimal: Literal[".", ","] | None = _make_option("decimal mark of a text file", (".", ","))
    header: bool | None = _make_option("whether a text file of features starts with names", bool)
    unlabelled: str | None = _make_option(
        "a label that means no label, as an empty cell always does"
    )
    show: tuple[str, ...] = _make_option(
        "columns of text or paths to carry into the tables", list, ()
    )
    feature_partitions: tuple[str, ...] = _make_option(
        "Hive partitions of a Parquet directory that are features", list, ()
    )
