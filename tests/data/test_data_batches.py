import threading
import time
import tracemalloc
from itertools import islice
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from torchsvm.data import ArrayDataset, Batch, DataError, batches, shuffled_batches
from torchsvm.data.prefetch import map_ahead


def numbered(rows):
    return ArrayDataset(np.zeros((rows, 1)), np.arange(rows), rows)


def draw(dataset, steps, *arguments, **options):
    stream = shuffled_batches(dataset, *arguments, **options)
    return [batch.y.tolist() for batch in islice(stream, steps)]


class Huge(ArrayDataset):
    """A billion rows that exist only as their indices."""

    on_disk = True

    def __len__(self):
        return 10**9

    def take(self, indices):
        return Batch(np.zeros((len(indices), 1)), indices)


@given(st.integers(1, 400), st.integers(1, 90), st.integers(0, 30), st.integers(1, 4))
def test_epochs_cover_each_row_once_and_resume_on_any_number_of_ranks(rows, size, start, ranks):
    dataset, steps = numbered(rows), -(-rows // size)
    with mock.patch.multiple(batches, RUN=3, STRETCHES=7):
        whole = draw(dataset, 2 * steps + start, size, 5)
        shares = [draw(dataset, 2 * steps, size, 5, start, rank, ranks) for rank in range(ranks)]
    for epoch in (whole[:steps], whole[steps : 2 * steps]):
        assert sorted(np.concatenate(epoch)) == list(range(rows))
    for batch, *parts in zip(whole[start:], *shares, strict=True):
        assert sorted(np.concatenate(parts)) == sorted(batch)


def test_seeds_and_epochs_give_different_orders():
    first, second = draw(numbered(100), 2, 100, seed=0)
    assert first != second
    assert first != draw(numbered(100), 1, 100, seed=1)[0]


def test_a_batch_samples_the_whole_of_a_huge_input_in_little_memory():
    tracemalloc.start()
    (batch,) = draw(Huge([[0.0]], [0], 1), 1, 10_000, seed=0, start_step=77_777)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30e6
    assert np.bincount(np.array(batch) // 10**8) == pytest.approx(np.full(10, 1000), abs=150)


def test_closing_the_batches_ends_the_loading_thread():
    before = set(threading.enumerate())
    stream = shuffled_batches(Huge([[0.0]], [0], 1), 8, seed=0)
    next(stream)
    (loader,) = set(threading.enumerate()) - before
    stream.close()
    loader.join(10)
    assert not loader.is_alive()


def test_closing_never_waits_for_a_thread():
    """The garbage collector closes abandoned streams at any moment, where waiting can deadlock."""
    started, release = threading.Event(), threading.Event()
    stream = map_ahead(lambda item: item and (started.set() or release.wait(5)), [0, 1, 2])
    next(stream)
    started.wait(5)
    begin = time.monotonic()
    stream.close()
    assert time.monotonic() - begin < 4
    release.set()


def test_an_empty_dataset_has_no_batches():
    with pytest.raises(DataError, match="empty"):
        shuffled_batches(numbered(0), 4, seed=0)


@given(st.integers(0, 50), st.integers(1, 20), st.integers(1, 4))
def test_blocks_give_each_row_once_in_order(rows, size, ranks):
    blocks = [b for rank in range(ranks) for b in numbered(rows).blocks(size, rank, ranks)]
    assert [row for block in blocks for row in block.y] == list(range(rows))


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_matrix])
def test_variance_counts_a_weight_like_copies_of_the_row(container):
    rng = np.random.default_rng(0)
    x, copies = rng.normal(size=(40, 5)) * (rng.random((40, 5)) < 0.4), rng.integers(4, size=40)
    y = np.arange(40) % 3
    assert ArrayDataset(container(x), y, 3).variance == pytest.approx(x.var())
    weighted = ArrayDataset(container(x), y, 4, copies)
    assert weighted.variance == pytest.approx(x.repeat(copies, axis=0).var())
    assert weighted.stratum_sizes.tolist() == [14, 13, 13, 0]


def test_arrays_are_shared_when_torch_can_use_them_and_copied_otherwise():
    x = np.ones((4, 3), np.float32)
    assert ArrayDataset(x, np.zeros(4), 1).load().x is x
    awkward = np.asfortranarray(x, np.float64)
    awkward.flags.writeable = False
    dataset = ArrayDataset(awkward, np.zeros(4), 1)
    for batch in (dataset.load(), dataset.take(np.array([2, 0]))):
        assert batch.x.flags.writeable
        assert batch.x.flags.c_contiguous
        assert batch.x.dtype == np.float64
