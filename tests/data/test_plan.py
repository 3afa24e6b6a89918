import time
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raymill.data import plan as plans
from raymill.data.examples import Examples, split
from raymill.data.loading import Loader, prefetch
from raymill.data.packing import pack
from raymill.data.plan import Plan

lengths = st.lists(st.integers(1, 70), min_size=1, max_size=150).map(np.array)
pack_lengths = st.none() | st.integers(1, 100)


class Numbers(Examples):
    def __init__(self, lengths, slow=()):
        self.lengths, self.slow = lengths, slow

    def read(self, ids, salt):
        time.sleep(0.2 * any(number in self.slow for number in ids))
        return ids.tolist()

    def collate(self, examples):
        return {"ids": np.array(examples)}


def small_windows():
    return mock.patch.multiple(plans, BLOCK=4, WINDOW_BLOCKS=5)


def epoch_of(plan, epoch):
    steps = range(epoch * plan.steps_per_epoch, (epoch + 1) * plan.steps_per_epoch)
    return [[row.tolist() for row in plan.rows(step)] for step in steps]


def best_fit_decreasing(sizes, capacity):
    rooms = []
    for size in sorted(sizes, reverse=True):
        room = min((room for room in rooms if room >= size), default=None)
        if room is not None:
            rooms.remove(room)
        rooms.append((capacity if room is None else room) - size)
    return sorted(rooms)


@given(lengths, st.integers(1, 100))
def test_packing_is_best_fit_decreasing(lengths, capacity):
    assert sorted(capacity - np.bincount(pack(lengths, capacity), lengths)) == best_fit_decreasing(lengths, capacity)


def test_packs_of_speech_lengths_are_97_percent_full():
    codes = np.random.default_rng(0).lognormal(np.log(560), 0.35, 20_000).clip(100, 1500)
    assert Plan(codes.astype(int) + 30, 8, 0, 1536).fill >= 0.97


@given(lengths, st.integers(1, 9), st.integers(0, 2**63 - 1), pack_lengths, st.integers(0, 3))
def test_an_epoch_holds_each_example_once_in_full_steps(lengths, batch_size, seed, pack_length, epoch):
    with small_windows():
        steps = epoch_of(Plan(lengths, batch_size, seed, pack_length), epoch)
    rows = [row for step in steps for row in step]
    assert sorted(number for row in rows for number in row) == list(range(len(lengths)))
    assert all(len(step) == batch_size for step in steps[:-1])
    assert all(len(row) == 1 or lengths[row].sum() <= pack_length for row in rows)


@given(lengths, st.integers(1, 9), pack_lengths, st.integers(0, 300))
def test_a_seek_finds_what_a_replay_finds(lengths, batch_size, pack_length, step):
    with small_windows():
        replayed = Plan(lengths, batch_size, 7, pack_length)
        for earlier in range(max(0, step - 20), step):
            replayed.rows(earlier)
        fresh = Plan(lengths, batch_size, 7, pack_length)
        assert [row.tolist() for row in fresh.rows(step)] == [row.tolist() for row in replayed.rows(step)]


def test_the_order_differs_by_epoch_and_seed():
    sizes = np.arange(200) % 30 + 1
    orders = [str(epoch_of(Plan(sizes, 4, seed, 64), epoch)) for seed in (0, 1) for epoch in (0, 1)]
    assert len(set(orders)) == 4


def test_the_order_is_the_one_that_stored_runs_began_with():
    """A checkpoint holds only a step's number, so another order would repeat and skip examples on resuming."""
    plan = Plan(np.arange(300) % 17 + 1, 2, 3, 24)
    assert [[row.tolist() for row in plan.rows(step)] for step in (0, 100)] == [
        [[42, 286], [208, 212, 145]],
        [[196, 183], [227, 50]],
    ]


@given(lengths, st.integers(1, 9), pack_lengths, st.integers(1, 5), st.integers(1, 4))
def test_workers_share_out_each_step_in_equally_many_passes(lengths, batch_size, pack_length, workers, micro):
    plan = Plan(lengths, batch_size, 0, pack_length)
    steps = range(max(0, plan.steps_per_epoch - 3), plan.steps_per_epoch + 1)
    loaded = [Loader(Numbers(lengths), plan, micro, rank, workers).load(steps) for rank in range(workers)]
    for number, *shares in zip(steps, *loaded, strict=True):
        taken = np.concatenate([batch["ids"] for share in shares for batch in share.micro_batches[: share.real]])
        assert sorted(taken) == sorted(np.concatenate(plan.rows(number)))
        assert {(len(share.micro_batches), share.examples, share.tokens) for share in shares} == {
            (len(shares[0].micro_batches), len(taken), lengths[taken].sum())
        }


def test_a_slow_read_changes_nothing():
    sizes = np.ones(9000, int)
    streams = [prefetch(Loader(Numbers(sizes, slow), Plan(sizes, 500, 0), 500), range(18)) for slow in ((), {17})]
    quick, slow = ([step.micro_batches[0]["ids"].tolist() for step in stream] for stream in streams)
    assert quick == slow


@pytest.mark.parametrize("count, fraction, held", [(100, 0.05, 5), (2, 0.01, 1), (2, 0.99, 1), (1, 0.5, 0), (9, 0, 0)])
def test_the_split_loses_nothing(count, fraction, held):
    train, val = split(Numbers(np.ones(count, int)), fraction)
    parts = [part.read(np.arange(len(part)), 0) if part else [] for part in (train, val)]
    assert len(parts[1]) == held
    assert sorted(parts[0] + parts[1]) == list(range(count))


def test_a_document_stays_on_one_side_of_the_split():
    train, val = split(Numbers(np.ones(90, int)), 0.3, np.arange(90) // 3)
    documents = [{number // 3 for number in part.read(np.arange(len(part)), 0)} for part in (train, val)]
    assert documents[1] and not documents[0] & documents[1]
