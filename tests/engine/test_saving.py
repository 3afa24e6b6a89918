"""Checkpoints that several workers write, their pace, and the log in parts."""

import csv
import shutil
import tempfile
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import pytest
import regression
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same_curve, rows

import raymill
from raymill.callbacks.checkpointing import Checkpoints
from raymill.run import checkpoints, metrics, snapshots
from raymill.run.checkpoints import Checkpoint
from raymill.run.folder import RunFolder


def write(checkpoint, state, rank, writers, attempt="first"):
    pieces = checkpoints.snapshot(state, not rank, checkpoints.share(state, rank, writers))
    size = sum(piece.nbytes for piece in pieces.values())
    checkpoint.write(pieces, {}, rank, writers, attempt)
    return size


@settings(max_examples=30)
@given(st.lists(st.lists(st.integers(0, 9), max_size=2), min_size=1, max_size=5), st.permutations(range(5)))
def test_writers_share_the_bytes_and_a_checkpoint_counts_once_all_have_ended(shapes, order):
    state = {f"{at}": torch.rand(shape) for at, shape in enumerate(shapes)}
    with tempfile.TemporaryDirectory() as folder:
        checkpoint, sizes = Checkpoint.of(folder, 1), []
        for rank in order:
            assert checkpoint.files() is None
            sizes.append(write(checkpoint, state, rank, 5))
        checkpoint.load_into(read := {name: torch.zeros_like(tensor) for name, tensor in state.items()})
    assert all(read[name].equal(state[name]) for name in state)
    assert sum(sizes) == sum(tensor.nbytes for tensor in state.values()) and max(sizes) <= sum(sizes) / 5 + 9 * 4


def test_parts_of_two_attempts_make_no_checkpoint(tmp_path):
    checkpoint, state = Checkpoint.of(str(tmp_path), 1), {"weight": torch.rand(6)}
    write(checkpoint, state, 1, 3, "before the restart")
    write(checkpoint, state, 0, 2)
    assert checkpoint.files() is None


def saved_at(cost, epoch, seconds):
    """In a run of a step a second."""
    saves, callback = [], Checkpoints()
    run = SimpleNamespace(steps=seconds + 1, clock=0, save_requested=False, save=lambda: saves.append(run.step))
    run.config = SimpleNamespace(train=SimpleNamespace(checkpoint_every=None))
    run.world, run.saving_cost = SimpleNamespace(maximum=lambda *v: v), lambda: (cost * bool(saves), cost * len(saves))
    callback.on_start(run)
    for run.step in range(1, seconds + 1):
        run.clock, run.ends_epoch = run.step, run.step % epoch == 0
        callback.on_step(run)
    return saves


@pytest.mark.parametrize("cost, apart", [(0.01, 61), (4, 201), (30, 1501)])
def test_the_pace_follows_the_cost(cost, apart):
    saves = saved_at(cost, 10**6, 10_000)
    assert saves[0] == 61 and {later - step for step, later in pairwise(saves)} == {apart}


def test_short_epochs_are_saved_only_while_that_is_cheap():
    assert saved_at(0.01, 5, 100) == list(range(5, 101, 5))
    assert 4 * len(saved_at(4, 5, 10_000)) == pytest.approx(0.02 * 10_000, abs=15)


@pytest.fixture
def short_parts(monkeypatch):
    monkeypatch.setattr(metrics, "_PART_ROWS", 4)


@given(st.lists(st.tuples(st.sampled_from(["add", "add", "amend", "write", "save", "back"]), st.integers(0, 5))))
def test_the_file_is_always_the_plain_table(moves):
    table, saved = [], [([], b"")]
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(metrics, "_PART_ROWS", 3)
        log = metrics.MetricsLog(location := f"{folder}/metrics.csv", say=pytest.fail)
        for number, (move, size) in enumerate([*moves, ("write", 0)]):
            if move == "add":
                log.add(new := [{"step": len(table) + 1 + at, "lr": number} for at in range(size)])
                table = table + new
            elif move == "amend" and table:
                log.amend_last(values := {f"a,\r\n{size}": number})
                table = [*table[:-1], table[-1] | values]
            elif move == "back":
                table, content = (saved := saved[: size + 1])[-1]
                log = metrics.MetricsLog(location, content, pytest.fail)
            else:
                log.write()
                saved += [(table, log.content())] * (move == "save")
                with open(location, newline="") as file:
                    assert [{k: int(v) for k, v in row.items() if v != ""} for row in csv.DictReader(file)] == table
                assert metrics.read_columns(location)["lr"].tolist() == [row["lr"] for row in table]


def test_rows_are_appended_to_the_same_file(tmp_path, short_parts):
    log = metrics.MetricsLog(str(tmp_path / "metrics.csv"))
    log.write()
    with open(tmp_path / "metrics.csv") as following:
        for step in range(1, 12):
            log.add([{"step": step}])
            log.write()
            log.amend_last({"val_loss": 0.5})
        assert len(following.readlines()) == 12


@pytest.fixture
def stopped(tmp_path, short_parts):
    """The config of a run that has a checkpoint of each of its first 13 steps."""

    class Halt(raymill.Callback):
        def on_step(self, run):
            if run.step == 14:
                raise KeyboardInterrupt

    raymill.train(regression.values(tmp_path, "unbroken", "recipe=by_source:BySource"))
    config = regression.values(tmp_path, "run", "recipe=by_source:BySource")
    with pytest.raises(KeyboardInterrupt):
        raymill.train(config, ["train.checkpoint_every=1", "train.keep_checkpoints=99"], callbacks=[Halt()])
    return config


@pytest.mark.parametrize("step", [None, 8, 3])
def test_a_checkpoint_has_only_the_latest_rows_and_gives_the_whole_log(step, stopped, tmp_path):
    assert [row["step"] for row in rows(tmp_path / "run/checkpoints/step-00000010")] == [9, 10]
    (tmp_path / "run/metrics.csv").unlink()
    raymill.train(stopped, from_checkpoint=step)
    assert_same_curve(tmp_path / "run", tmp_path / "unbroken", tolerance=0)


def test_a_trial_inherits_the_parts(stopped, tmp_path):
    snapshots.write(RunFolder(stopped["output"]), str(tmp_path / "snapshot"), 10)
    shutil.rmtree(tmp_path / "run")
    snapshots.inherit(RunFolder(str(tmp_path / "snapshot")), RunFolder(stopped["output"]))
    raymill.train(stopped)
    assert_same_curve(tmp_path / "run", tmp_path / "unbroken", tolerance=0)


@pytest.mark.parametrize("has_file", [True, False])
def test_a_damaged_part_does_not_end_the_run(has_file, stopped, tmp_path, capsys):
    (tmp_path / "run/checkpoints/metrics/00000001.csv.gz").unlink()
    (part := Path(tmp_path, "run/checkpoints/metrics/00000005.csv.gz")).write_bytes(part.read_bytes()[:-9])
    if not has_file:
        (tmp_path / "run/metrics.csv").unlink()
    raymill.train(stopped)
    assert capsys.readouterr().err.count("steps 1 to 8 are damaged or missing") == 1
    if has_file:
        assert_same_curve(tmp_path / "run", tmp_path / "unbroken", tolerance=0)
    else:
        assert [len(row) > 1 for row in rows(tmp_path / "run")] == [False] * 8 + [True] * 7
