"""The driver's cost of writing a long table on two workers, with random results and text ids.

python -m benchmarks.outputs [--rows 5000000] [--out table.parquet] [--probabilities]
"""

import argparse
import tempfile
import time
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from benchmarks.measure import get_peak_memory, print_table
from dasklrr.blocks import RowBlocks, compute_block_rows, make_even_bounds
from dasklrr.cli.workers import start_executor
from dasklrr.io import location
from dasklrr.io.annotations import Annotations
from dasklrr.io.directory import StorageDirectory
from dasklrr.io.labels import join_labels, read_labels
from dasklrr.io.options import ReadOptions
from dasklrr.io.table import validate_output
from dasklrr.pipeline.output import WriteCounters, write_result
from dasklrr.pipeline.tables import build_labelling_table
from dasklrr.store.arrays import write_rows
from dasklrr.store.dataset import StoredDataset

N_COLUMNS, N_CLASSES, N_LABELS = 384, 77, 770


def make_ids(span: range) -> pa.Array:
    indices = pa.array(np.arange(span.start, span.stop)).cast(pa.string())
    return pc.binary_join_element_wise("document", indices, "-")


def make_scores(span: range, *shape: int) -> np.ndarray:
    return np.random.default_rng(span.start).random((len(span), *shape), np.float32)


def make_annotations(data: StoredDataset, directory: str) -> Annotations:
    with open(path := f"{directory}/labels.csv", "w") as file:
        file.write("id,label\n")
        file.writelines(f"document-{i},class {i % N_CLASSES}\n" for i in range(N_LABELS))
    return join_labels(read_labels(path, ReadOptions()), data.iter_id_chunks(), data.n_rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=5_000_000)
    parser.add_argument("--out", default="table.parquet")
    parser.add_argument("--probabilities", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, start_executor(2, "1GB", None):
        rows = RowBlocks.from_bounds(
            make_even_bounds(args.rows, compute_block_rows(args.rows, N_COLUMNS))
        )
        stored = write_rows(rows.map(make_ids), StorageDirectory(directory) / "ids")
        data = StoredDataset(
            stored, stored, None, None, "", [], []
        )  # of X, a table needs only the chunks
        labelling = SimpleNamespace(
            probabilities=rows.map(make_scores, N_CLASSES),
            outliers=rows.map(make_scores),
            novelty=rows.map(make_scores),
            suspicion=np.zeros(N_LABELS),
            suggested=np.zeros(N_LABELS, np.int32),
        )
        start, cpu, url = time.perf_counter(), time.process_time(), f"{directory}/{args.out}"
        annotations = make_annotations(data, directory)
        result = build_labelling_table(
            data, annotations, labelling, probabilities=args.probabilities
        )
        write_result(validate_output(url), result, counters := WriteCounters())
        line = {"Rows": counters.counts["n_rows"], "Files": len(location.list_files(url))}
        line |= {"Seconds": time.perf_counter() - start, "Driver's CPU": time.process_time() - cpu}
        print_table([line | {"Driver's peak, MB": get_peak_memory() / 1e6}])


if __name__ == "__main__":
    main()
