"""Arrow IPC files and streams, and the directories that Hugging Face's `save_to_disk` writes."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from dasklrr.errors import InputError
from dasklrr.io import location
from dasklrr.io.arrow import format_truncated_list
from dasklrr.io.location import FileInfo

_FILE_MAGIC = b"ARROW1"


class ArrowFormat:
    """Arrow IPC access. A row group is a file's record batch, or an entire unindexed stream."""

    def find_parts(self, url: str, files: Sequence[FileInfo]) -> dict[str, dict[str, str | None]]:
        """Return the shards, in order, of the saved dataset `url`, whose listing is `files`."""
        urls = {file.url for file in files}
        if f"{url}/dataset_dict.json" in urls:
            splits = _read_json(f"{url}/dataset_dict.json")["splits"]
            raise InputError(
                f"{url} is a DatasetDict with the splits {format_truncated_list(splits)}; "
                f"pass the directory of one, such as {url}/{splits[0]}"
            )
        shards = [entry["filename"] for entry in _read_json(f"{url}/state.json")["_data_files"]]
        if missing := [name for name in shards if f"{url}/{name}" not in urls]:
            raise InputError(
                f"{url} lacks the shard {format_truncated_list(missing)}; save the dataset again"
            )
        if not shards:
            raise InputError(f"{url} has no rows of data")
        return {f"{url}/{name}": {} for name in shards}

    def read_layout(self, url: str) -> tuple[pa.Schema, list[int]]:
        """Return the schema of the file `url` and the row count of each row group."""
        # A memory map gives the lengths without reading the values.
        with _open_reader(url, [0], memory_map=True) as reader:
            if isinstance(reader, pa.ipc.RecordBatchFileReader):
                row_counts = [len(reader.get_batch(i)) for i in range(reader.num_record_batches)]
            else:
                row_counts = [sum(map(len, reader))]
        with _open_reader(url) as reader:
            return reader.schema, row_counts

    def read_batches(
        self, url: str, groups: list[int], columns: list[str], batch_rows: int
    ) -> Iterator[pa.RecordBatch]:
        """Yield `columns` of the row `groups` of `url`, at most `batch_rows` rows at a time."""
        with _open_reader(url) as reader:
            indices = [i for i, name in enumerate(reader.schema.names) if name in columns]
        with _open_reader(url, indices) as reader:
            is_file = isinstance(reader, pa.ipc.RecordBatchFileReader)
            for batch in map(reader.get_batch, groups) if is_file else reader:
                for start in range(0, len(batch), batch_rows):
                    yield batch.slice(start, batch_rows)


@contextmanager
def _open_reader(
    url: str, column_indices: list[int] | None = None, memory_map: bool = False
) -> Iterator[Any]:
    """Yield a file or stream reader of `url` that decodes `column_indices`, or all columns."""
    open_local = pa.memory_map if memory_map else pa.OSFile
    with location.open_file(url) if location.is_remote(url) else open_local(url) as file:
        is_file = file.read(len(_FILE_MAGIC)) == _FILE_MAGIC
        file.seek(0)
        options = pa.ipc.IpcReadOptions(included_fields=column_indices)
        yield (pa.ipc.open_file if is_file else pa.ipc.open_stream)(file, options=options)


def _read_json(url: str) -> Any:
    """Return the parsed JSON file `url`."""
    with location.open_file(url) as file:
        return json.load(file)
