from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.data import order, tfrecord
from common.data.batches import empty_batch, evaluation_batches, evaluation_steps, padded_batch, training_batches
from common.data.order import Position
from common.data.schema import PADDING
from tests.data.samples import PADDED, PLAIN, assert_rows_equal, make_rows, take, write_dataset

COUNT = 5003
ROWS = make_rows(PADDED, COUNT)


@pytest.fixture(scope="module")
def split(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("small") / "set", PADDED, ROWS, rows_per_file=1300).splits["train"]


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("large") / "set", PLAIN, make_rows(PLAIN, 250_000)).splits["train"]


@pytest.fixture
def short_windows(monkeypatch):
    monkeypatch.setattr(order, "WINDOW_ROWS", 1500)


def numbers(split, position, steps, batch_size, ranks=1, seed=7, shuffle=True):
    """The row numbers of the global batches, [steps, ranks * batch_size]."""
    options = {"batch_size": batch_size, "ranks": ranks, "seed": seed, "shuffle": shuffle}
    readers = [training_batches(split, position, rank=rank, **options) for rank in range(ranks)]
    return np.hstack([[batch.ids[:, 0] for batch in islice(reader, steps)] for reader in readers])


def real(numbers):
    return numbers[numbers != PADDING].tolist()


@pytest.mark.parametrize("global_batch", [12, 240, 1020, 6000])
def test_rank_count_does_not_change_the_global_batches(split, short_windows, global_batch):
    steps = Position().steps_until(1, COUNT, global_batch) + 2
    alone = numbers(split, Position(), steps, global_batch)
    for ranks in (2, 3, 4):
        np.testing.assert_array_equal(numbers(split, Position(), steps, global_batch // ranks, ranks), alone)


@given(batch_size=st.integers(20, 3000), ranks=st.integers(1, 5), seed=st.integers(-(1 << 70), 1 << 70))
def test_each_epoch_has_every_row_once(split, short_windows, batch_size, ranks, seed):
    steps = Position().steps_until(2, COUNT, batch_size * ranks)
    first, second = numbers(split, Position(), steps, batch_size, ranks, seed).reshape(2, -1)
    assert sorted(first[:COUNT]) == sorted(second[:COUNT]) == list(range(COUNT))
    assert real(first[COUNT:]) == real(second[COUNT:]) == []
    assert first.tolist() != second.tolist()


@pytest.mark.parametrize("done", [1, 4, 16, 17, 18, 34])  # an epoch has 17 steps
def test_resuming_gives_the_batches_of_an_unbroken_run(split, short_windows, done):
    resumed = numbers(split, Position().advance(done, COUNT, 300), 40 - done, 150, ranks=2)
    np.testing.assert_array_equal(resumed, numbers(split, Position(), 40, 300)[done:])


@given(done=st.integers(1, 16), batch_size=st.integers(30, 2000), ranks=st.integers(1, 3))
def test_resuming_with_another_batch_size_continues_the_sequence(split, short_windows, done, batch_size, ranks):
    position = Position().advance(done, COUNT, 300)
    steps = position.steps_until(1, COUNT, batch_size * ranks)
    resumed = numbers(split, position, steps + 1, batch_size, ranks)
    assert real(resumed[:steps]) == real(numbers(split, Position(), 17, 300)[done:])
    assert real(resumed[steps]) == real(numbers(split, Position(epoch=1), 1, batch_size * ranks))


def test_position_arithmetic():
    assert Position().advance(0, 10, 4) == Position(0, 0, 0)
    assert Position().advance(2, 10, 4) == Position(0, 8, 4)
    assert Position().advance(3, 10, 4) == Position(1, 0, 0)
    assert Position().advance(7, 10, 4) == Position(2, 4, 4)
    assert Position(0, 4, 4).advance(1, 10, 3) == Position(0, 7, 4)
    assert Position(0, 4, 4).advance(3, 10, 3) == Position(1, 3, 3)
    assert [Position(1, 4, 4).steps_until(epochs, 10, 3) for epochs in range(4)] == [0, 0, 2, 6]


def test_order_is_the_same_in_every_version(large):
    """Checkpoints point into the order, so it may not change with this code or with NumPy."""
    recorded = [[131354, 149282, 56551, 199416], [110808, 40995, 4584, 1986]]
    assert numbers(large, Position(3, 200_000, 4), 2, 4).tolist() == recorded
    assert numbers(large, Position(3, 200_000, 4), 2, 4, seed=8).tolist() != recorded


def test_no_shuffle_is_file_order(split, short_windows):
    assert real(numbers(split, Position(), 34, 100, ranks=3, shuffle=False)) == list(range(COUNT)) * 2


def test_batches_mix_rows_from_all_over_the_files(large):
    for batch in numbers(large, Position(), 5, 256):
        assert len(set(batch // 1024)) > 60
        assert len(set(batch // 25_000)) == 10
        assert np.count_nonzero(np.diff(batch) == 1) < 5


def test_a_rank_reads_about_its_share_and_resuming_replays_nothing(large, monkeypatch):
    reads, read_bytes = [], tfrecord.read_bytes
    monkeypatch.setattr(tfrecord, "read_bytes", lambda *args: reads.append(args[2]) or read_bytes(*args))

    def bytes_read(position, rank, ranks):
        reads.clear()
        batches = training_batches(
            large, position, batch_size=4800 // ranks, rank=rank, ranks=ranks, seed=0, shuffle=True
        )
        list(islice(batches, position.steps_until(1, large.rows, 4800)))
        return sum(reads)

    whole = bytes_read(Position(), 0, 1)
    for ranks in (3, 4, 5):
        assert max(bytes_read(Position(), rank, ranks) for rank in range(ranks)) < 1.25 * whole / ranks
    assert bytes_read(Position(0, 30 * 4800, 4800), 0, 1) < 0.55 * whole


@pytest.mark.parametrize("columns", [None, [0, 4, 2]])
def test_rows_stay_whole_and_batches_are_not_overwritten(tmp_path, short_windows, columns):
    schema = replace(PADDED, features=PADDED.features + PLAIN.features[:2])
    rows = make_rows(schema, COUNT)
    split = write_dataset(tmp_path / "set", schema, rows).splits["train"]
    options = {"batch_size": 400, "rank": 0, "ranks": 1, "seed": 0, "shuffle": True, "id_columns": columns}
    for batch in list(islice(training_batches(split, Position(), **options), 13)):
        expected = take(rows, real(batch.ids[:, 0]))
        expected = padded_batch(expected._replace(ids=expected.ids[:, columns or slice(None)]), 400)
        assert_rows_equal(batch, expected)
        np.testing.assert_array_equal(batch.weight, expected.weight)


def test_unknown_column_is_refused(split):
    with pytest.raises(IndexError):
        next(evaluation_batches(split, batch_size=4, rank=0, ranks=1, id_columns=[5]))


def test_padding():
    rows = make_rows(PLAIN, 2)
    batch, empty = padded_batch(rows, 5), empty_batch(PLAIN, 3)
    assert_rows_equal(take(batch, slice(2)), rows)
    assert_rows_equal(take(batch, slice(2, 5)), empty)
    assert (batch.weight.dtype, batch.weight.tolist()) == (np.float32, [1, 1, 0, 0, 0])
    assert [set(values.ravel()) for values in empty] == [{0}, {0}, {PADDING}, {0}, {0}]
    assert empty_batch(PLAIN, 3, id_columns=[2]).ids.shape == (3, 1)


@pytest.mark.parametrize(
    ("batch_size", "ranks", "max_steps", "steps", "count"),
    [(300, 1, None, 17, COUNT), (300, 3, None, 6, COUNT), (3000, 3, 9, 1, COUNT), (100, 4, 3, 3, 1200)],
)
def test_evaluation_sees_each_row_once_in_equal_steps(split, short_windows, batch_size, ranks, max_steps, steps, count):
    assert evaluation_steps(split, batch_size, ranks, max_steps) == steps
    shares = [
        list(evaluation_batches(split, batch_size=batch_size, rank=rank, ranks=ranks, max_steps=max_steps))
        for rank in range(ranks)
    ]
    assert [len(share) for share in shares] == [steps] * ranks
    joined = [np.concatenate(values) for values in zip(*(batch for share in shares for batch in share))]
    assert_rows_equal(take(joined, joined[4] == 1), take(ROWS, slice(count)))
