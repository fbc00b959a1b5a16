import gc
import operator
import os
import pickle
import weakref

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
import zarr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from dasklrr.blocks import (
    FetchPlan,
    MaxAccumulator,
    RowBlocks,
    as_row_blocks,
    broadcast_value,
    require_memory,
    shuffle_records,
)
from dasklrr.blocks.spill import PAGE_BYTES, SpillPool, spill_pool
from dasklrr.errors import ClusterError, LimitError

X = np.random.default_rng(0).normal(size=(50, 3))
block_sizes = st.integers(1, 60)


def test_map_reduce_zips_blocks_and_sums_partials(each_executor):
    def transform_block(x, y, shift, scale):
        return (x + y + shift) * scale, (x.T @ x, MaxAccumulator(x.max()), [len(x)], {len(x): 1})

    rows = as_row_blocks(X, 20)
    new, (gram, maximum, lengths, counts) = rows.map_reduce(
        transform_block, rows.map(np.abs), 1, broadcast_value(2)
    )
    assert_allclose(new.gather(), (X + abs(X) + 1) * 2)
    assert_allclose(gram, X.T @ X)
    assert (maximum, lengths, counts) == (X.max(), [20, 20, 10], {20: 2, 10: 1})
    assert_array_equal(np.vstack(list(new.iter_blocks())), new.gather())


@pytest.mark.parametrize("wrap", [sp.coo_array, zarr.array, lambda x: da.from_array(x, (7, 2))])
def test_sparse_zarr_and_dask_arrays_give_equal_blocks(wrap, each_executor):
    rows = as_row_blocks(wrap(X), 16)
    assert (len(rows), rows.n_columns) == X.shape
    assert_array_equal(rows.gather(), X)


@given(
    block_sizes, st.lists(st.integers(0, 50), max_size=6), st.lists(st.integers(0, 49), max_size=9)
)
def test_rechunk_take_and_sample_are_invariant_to_chunking(size, cuts, indices):
    rows = as_row_blocks(X, size).rechunk([0, *sorted(cuts), 50])
    assert [len(block) for block in rows.iter_blocks()] == list(np.diff(rows.bounds))
    assert_array_equal(rows.gather(), X)
    assert_array_equal(rows.take(indices), X[indices])
    assert_array_equal(rows.sample(7, seed=1), as_row_blocks(X).sample(7, seed=1))


def check_exchange(size, n_targets, seed):
    rng = np.random.default_rng(seed)
    targets = rng.integers(n_targets, size=50)
    like = RowBlocks.from_bounds(range(n_targets + 1))
    addressed = as_row_blocks(targets, size).map(lambda t, x: (t, (x, t)), as_row_blocks(X, size))
    for i, (x, t) in enumerate(shuffle_records(addressed, like.spans).iter_blocks()):
        assert_array_equal(x, X[targets == i])
        assert (t == i).all()
    indices = [np.sort(rng.choice(50, rng.integers(5), replace=False)) for _ in like.spans]
    source = as_row_blocks(X, size)
    fetched = FetchPlan(like.with_blocks(indices), source.bounds)(source)
    for block, rows in zip(fetched.iter_blocks(), indices, strict=True):
        assert_array_equal(block, X[rows])


@given(block_sizes, st.integers(1, 9), st.integers(0, 99))
def test_shuffle_and_fetch_deliver_expected_rows(size, n_targets, seed):
    check_exchange(size, n_targets, seed)


def test_shuffle_and_fetch_deliver_expected_rows_on_cluster(client):
    check_exchange(11, 4, 0)


def test_shuffle_recovers_from_worker_death_during_and_after_transfer(client, tmp_path):
    def assign_targets(x, span):
        if span.start == 40 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        return np.arange(span.start, span.stop) % 5, x

    rows = as_row_blocks(X, 10)
    shuffled = shuffle_records(rows.map(assign_targets, rows.get_row_ranges()), rows.spans)
    expected = np.vstack([X[i::5] for i in range(5)])
    assert_array_equal(shuffled.gather(), expected)
    assert (tmp_path / "died").exists()
    client.wait_for_workers(2)
    keys_by_worker = client.has_what()
    client.restart_workers([max(keys_by_worker, key=lambda name: len(keys_by_worker[name]))])
    assert_array_equal(shuffled.gather(), expected)


def test_blocks_spill_over_memory_limit_and_leave_no_files(tmp_path):
    large_array = np.arange(800_000.0).reshape(-1, 8)
    with dask.config.set({"dasklrr.memory": "4MB", "temporary-directory": str(tmp_path)}):
        rows = as_row_blocks(large_array, 10_000).map(np.negative).persist()
        for _ in range(6):
            rows = rows.map(np.negative).persist()
        assert_array_equal(rows.gather(), -large_array)
        with pytest.raises(LimitError, match=r"needs about 1 GB.*use less"):
            require_memory(1e9, "this", "use less")
    file = weakref.ref(spill_pool.files[str(tmp_path)])
    # Freed pages are reused, so the file does not grow with the number of passes.
    assert large_array.nbytes / 2 < file().n_pages * PAGE_BYTES < 4 * large_array.nbytes
    assert not list(tmp_path.iterdir())
    del rows
    assert file() is None


@given(st.lists(st.integers(0, 3 * PAGE_BYTES // 8), min_size=1, max_size=8), st.randoms())
def test_spill_pool_round_trips_blocks(lengths, random):
    pool, stored = SpillPool(), {}
    pool.budget = 0
    for i, length in enumerate(lengths):
        block = np.arange(length) + i, sp.eye_array(length + 1, format="csr")
        stored[i] = block, pool.put(block)
        if random.random() < 0.4:
            del stored[random.choice(list(stored))]
    for (array, matrix), handle in stored.values():
        for copy in (handle, pickle.loads(pickle.dumps(handle))):
            assert_array_equal(copy.value[0], array)
            assert (copy.value[1] != matrix).nnz == 0


def test_old_states_are_freed_without_garbage_collection():
    gc.disable()
    try:
        state = as_row_blocks(X, 20).map(np.negative).persist()
        old = weakref.ref(next(state.iter_blocks()))
        state, _ = state.map_reduce(lambda x: (x + 1, 0))
        assert old() is None
    finally:
        gc.enable()


def test_blocks_are_distributed_and_recomputed_after_worker_restart(client):
    from distributed import get_worker

    state = as_row_blocks(X, 10)
    for _ in range(3):
        state, addresses = state.map_reduce(
            lambda x, k: (x + k, [get_worker().address]), broadcast_value(1)
        )
    assert len(set(addresses)) == 2
    client.restart_workers(list(set(addresses)))
    assert_allclose(state.gather(), X + 3)


def test_row_count_above_int32_raises_limit_error():
    with pytest.raises(LimitError, match="2,147,483,648 rows"):
        as_row_blocks(np.broadcast_to(np.float32(1), (2**31, 2)))


def test_kernel_exception_propagates_to_caller(each_executor):
    with pytest.raises(IndexError):
        as_row_blocks(X, 20).map(operator.getitem, 99).persist().gather()


def test_cluster_without_workers_raises_cluster_error():
    from distributed import Client

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        dask.config.set({"dasklrr.patience": "1s"}),
        Client(n_workers=0, **options),
        pytest.raises(ClusterError, match="no workers"),
    ):
        RowBlocks.from_bounds([0, 5]).reduce(len)
