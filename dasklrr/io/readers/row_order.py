"""Validation of row-number references to data whose partitioning has reordered the rows."""

from collections.abc import Iterable

import pyarrow.compute as pc

from dasklrr.errors import InputError
from dasklrr.io.readers.base import Source
from dasklrr.io.readers.graph_file import GraphFile
from dasklrr.io.readers.label_file import LabelFile


def validate_row_references(source: Source, files: Iterable[LabelFile | GraphFile | None]) -> None:
    """Raise `InputError` if one of `files` refers by row number to a partitioned `source`."""
    if source.preserves_row_order:
        return
    for file in filter(None, files):
        if file.ids is None or (
            source.has_part_ids and not pc.any(pc.match_substring(file.ids, "#")).as_py()
        ):
            raise InputError(
                f"{file.url} refers to the rows of {source.url} by number, but partitioning has "
                "reordered them, so they have no stable ids; write the data with a column 'id' "
                "(in pandas, df.reset_index(names='id')) and refer to the rows by that"
            )
