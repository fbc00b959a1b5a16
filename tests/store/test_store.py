import json
import math
import os
import pickle
import warnings
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path

import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from dasklrr.blocks import RowBlocks, as_row_blocks
from dasklrr.errors import StoreError
from dasklrr.io.arrow import to_string_array
from dasklrr.io.directory import StorageDirectory
from dasklrr.store.arrays import StoredArray, write_chunk, write_rows
from dasklrr.store.dataset import StoredDataset
from dasklrr.store.groups import write_group
from dasklrr.store.run_store import CorruptDataError, RunStore
from dasklrr.store.schema import OutdatedError, Schema, migrate_node
from dasklrr.store.serialization import load_tree, save_tree


@dataclass(frozen=True)
class Dense:
    matrix: np.ndarray


@dataclass(frozen=True)
class Sparse:
    matrix: np.ndarray


@dataclass(frozen=True)
class Result:
    rows: RowBlocks
    parts: list[Dense | Sparse | None]
    notes: dict = field(default_factory=dict)


SCHEMA = Schema({"dense": Dense, "sparse": Sparse, "result": Result})


@given(
    arrays.arrays(
        st.sampled_from(["bool", "uint8", "int64", "float16", "float32", ">f8"]),
        arrays.array_shapes(max_dims=3, min_side=0, max_side=7),
    ),
    st.integers(1, 8),
)
def test_stored_array_round_trips_and_is_readable_by_zarr(tmp_path_factory, array, chunk_rows):
    directory = tmp_path_factory.mktemp("array")
    stored = write_rows(as_row_blocks(array, chunk_rows), StorageDirectory(str(directory)))
    np.testing.assert_array_equal(stored.rows().gather(), array)
    np.testing.assert_array_equal(zarr.open_array(directory, mode="r")[:], array)


@given(st.lists(st.text(max_size=6), min_size=1, max_size=9), st.integers(1, 5))
def test_stored_text_round_trips_and_is_readable_by_zarr(tmp_path_factory, texts, chunk_rows):
    directory, column = (
        StorageDirectory(str(tmp_path_factory.mktemp("text"))),
        to_string_array(texts),
    )
    starts = range(0, len(texts), chunk_rows)
    chunks = [
        write_chunk(column[i : i + chunk_rows], i // chunk_rows, directory, chunk_rows)
        for i in starts
    ]
    stored = StoredArray.from_chunks(directory, chunks, chunk_rows)
    assert [text for block in stored.rows().iter_blocks() for text in block.to_pylist()] == texts
    assert zarr.open_array(directory.url, mode="r")[:].tolist() == texts


def test_text_bytes_are_measured_once(tmp_path):
    directory = StorageDirectory(str(tmp_path))
    chunk = write_chunk(to_string_array(["a" * 1000]), 0, directory / "ids", 1)
    ids = StoredArray.from_chunks(directory / "ids", [chunk], 1)
    X = write_rows(as_row_blocks(np.ones((1, 2))), directory / "X")
    dataset = StoredDataset(X, ids, None, None, "digest", [], [])
    expected = 1000 + 3 * 4  # the text, the row count, the string's length and the checksum
    assert dataset.measure_text_bytes() == expected
    (tmp_path / "ids/c.0").unlink()
    assert dataset.measure_text_bytes() == expected


def test_result_round_trips_with_types_and_block_bounds(tmp_path, each_executor):
    X = np.random.default_rng(0).normal(size=(20, 3))
    uneven = as_row_blocks(X).rechunk(list(accumulate([0, 3, 11, 6])))
    notes = {"nan": math.nan, "pair": (1, "a"), "scalar": np.float32(0.5), "deep": [{"a": None}]}
    directory = StorageDirectory(str(tmp_path))
    tree = save_tree(Result(uneven, [Sparse(X[:0]), None, Dense(X.T)], notes), directory, SCHEMA)
    loaded = load_tree(json.loads(json.dumps(tree, allow_nan=False)), directory, SCHEMA)
    assert loaded.rows.bounds == [0, 3, 14, 20]
    np.testing.assert_array_equal(loaded.rows.gather(), X)
    assert [type(part) for part in loaded.parts] == [Sparse, type(None), Dense]
    assert loaded.parts[0].matrix.shape == (0, 3)
    np.testing.assert_array_equal(loaded.parts[2].matrix, X.T)
    assert math.isnan(loaded.notes.pop("nan"))
    assert loaded.notes == {"pair": (1, "a"), "scalar": 0.5, "deep": [{"a": None}]}


def test_blocks_of_mixed_dtypes_are_promoted_to_common_dtype(tmp_path):
    rows = RowBlocks.from_bounds([0, 1, 2]).with_blocks(
        [np.array([0.5], np.float32), np.array([2**40 + 1])]
    )
    stored = write_rows(rows, StorageDirectory(str(tmp_path)))
    assert stored.rows().gather().tolist() == [0.5, 2**40 + 1]


def test_ragged_blocks_round_trip(tmp_path):
    blocks = [(np.eye(2), np.empty((0, 3), np.float32)), np.arange(4)]
    directory = StorageDirectory(str(tmp_path))
    state = RowBlocks.from_bounds([0, 5, 9]).with_blocks(blocks)
    tree = save_tree({"state": state}, directory, ragged=True)
    np.testing.assert_equal(list(load_tree(tree, directory)["state"].iter_blocks()), blocks)


def test_untagged_classes_and_object_arrays_raise_type_error(tmp_path):
    for value in (Dense(np.array([print])), Dense(print), {1: 2}, Sparse(np.eye(2))):
        with pytest.raises(TypeError, match="cannot be stored"):
            save_tree(value, StorageDirectory(str(tmp_path)), Schema({"dense": Dense}))


def test_tag_resolves_to_renamed_class(tmp_path):
    tree = save_tree(Dense(np.eye(2)), directory := StorageDirectory(str(tmp_path)), SCHEMA)
    assert type(load_tree(tree, directory, Schema({"dense": Sparse}))) is Sparse


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ({"$": "Dense", "matrix": None}, "is unknown"),
        ({"$": "result", "rows": None, "parts": []}, "differs in notes"),
        ({"$": "dense", "matrix": None, "scale": 2}, "differs in scale"),
    ],
    ids=["tag", "missing field with a default", "unknown field"],
)
def test_node_that_mismatches_schema_raises_outdated_error(tmp_path, node, message):
    with pytest.raises(OutdatedError, match=message):
        load_tree(node, StorageDirectory(str(tmp_path)), SCHEMA)


def test_migrations_chain_and_apply_to_nested_nodes(tmp_path):
    directory = StorageDirectory(str(tmp_path))
    first = {"$": "first", "values": save_tree(np.eye(2), directory, name="values"), "scale": 2}
    migrations = {
        "first": lambda old: migrate_node(old, "second", {"scale": None}),
        "second": lambda old: migrate_node(old, "dense", {"values": "matrix"}),
    }
    (loaded,) = load_tree([first], directory, Schema(SCHEMA.types, migrations))
    assert loaded.matrix.tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize("corruption", ["delete", "empty", "truncate", "flip", "zero"])
def test_corrupt_chunk_raises_corrupt_data_error(tmp_path, corruption):
    stored = write_rows(as_row_blocks(np.ones((8, 2)), 4), StorageDirectory(str(tmp_path)))
    chunk = tmp_path / "c.1.0"
    content = chunk.read_bytes()
    flipped = bytes([content[0] ^ 1]) + content[1:]
    corrupted = {"truncate": content[:-8], "flip": flipped, "zero": bytes(len(content))}
    chunk.unlink() if corruption == "delete" else chunk.write_bytes(corrupted.get(corruption, b""))
    with pytest.raises(CorruptDataError, match=r"c\.1\.0 is missing or damaged") as caught:
        stored.rows().gather()
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_manifest_with_wrong_checksum_reads_as_none(tmp_path):
    store = RunStore(tmp_path, create=True)
    store.acquire_ownership(dict)
    store.commit_version("graph", store.create_version("graph"), {"recall": 0.5})
    assert store.read_manifest("graph")["recall"] == 0.5
    path = tmp_path / "graph/zarr.json"
    path.write_text(path.read_text().replace("0.5", "0.7"))
    assert store.read_manifest("graph") is None


@pytest.mark.parametrize("path_type", ["file", "directory", "zarr"])
def test_path_that_is_not_a_store_is_rejected_and_unmodified(tmp_path, path_type):
    store_path = tmp_path / "run.zarr"
    if path_type == "zarr":
        zarr.open_group(store_path)
    else:
        notes = store_path if path_type == "file" else store_path / "notes.txt"
        notes.parent.mkdir(exist_ok=True)
        notes.write_text("mine")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.raises(StoreError, match="not a dasklrr store"):
        RunStore(store_path, create=True)
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


def test_newer_store_format_raises_store_error(tmp_path):
    write_group(StorageDirectory(str(tmp_path)), {"dasklrr_format": 2})
    with pytest.raises(StoreError, match="upgrade"):
        RunStore(tmp_path)


@pytest.fixture(params=["disk", "s3"])
def store_path(request, tmp_path):
    return str(tmp_path) if request.param == "disk" else request.getfixturevalue("s3")


def test_superseded_job_cannot_commit_or_collect_garbage(store_path):
    older = RunStore(store_path, create=True)
    older.acquire_ownership(lambda previous: {"name": "older"})
    attempt = older.create_version("graph")
    newer = RunStore(store_path, create=True)
    newer.acquire_ownership(lambda previous: {"name": "newer"})
    directory = newer.create_version("graph")
    tree = save_tree(Dense(np.ones(3)), directory, SCHEMA)
    late = save_tree(Dense(np.zeros(3)), attempt, SCHEMA)
    older.write_job_record({"name": "older still"})
    for step in (
        lambda: older.commit_version("graph", attempt, {"result": late}),
        older.collect_garbage,
    ):
        with pytest.raises(StoreError, match="newer job"):
            step()
    manifest = newer.commit_version("graph", directory, {"result": tree})
    newer.collect_garbage()
    assert sorted((newer.root / "graph").list_names()) == [directory.name, "zarr.json"]
    assert load_tree(manifest["result"], directory, SCHEMA).matrix.tolist() == [1, 1, 1]
    assert RunStore(store_path).read_job_record() == {"name": "newer"}


def test_garbage_collection_preserves_user_files(tmp_path):
    store = RunStore(tmp_path, create=True)
    store.acquire_ownership(dict)
    abandoned = Path(store.create_version("graph").url)
    user_files = [
        tmp_path / "notes.txt",
        tmp_path / "graph/notes.txt",
        tmp_path / "x/v0123456789ab/a",
    ]
    for path in user_files:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    store.collect_garbage()
    assert all(map(os.path.exists, user_files))
    assert not abandoned.exists()


def test_zarr_lists_store_without_warnings(tmp_path):
    store = RunStore(tmp_path, create=True)
    store.acquire_ownership(dict)
    directory = store.create_version("graph")
    store.commit_version(
        "graph", directory, {"result": save_tree(Dense(np.eye(2)), directory, SCHEMA)}
    )
    with warnings.catch_warnings(action="error"):
        stage = dict(zarr.open_group(tmp_path, mode="r").members(max_depth=None))["graph"]
    np.testing.assert_array_equal(stage[stage.attrs["version"]]["matrix"][:], np.eye(2))
