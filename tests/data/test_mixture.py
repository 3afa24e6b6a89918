import json
from collections import Counter
from unittest import mock

import five
import numpy as np
import pytest
import regression
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same_curve, assert_survives_sigkill, rows

import raymill
from raymill import InputError
from raymill.api.indexing import index
from raymill.api.loading import load_recipe
from raymill.data import mixture
from raymill.data.examples import Examples
from raymill.data.mixture import Mixture, MixturePlan
from raymill.data.plan import plan_of


class Sizes(Examples):
    def __init__(self, lengths, pack_length=None):
        self.lengths, self.pack_length = np.array(lengths), pack_length

    def read(self, ids, salt):
        return [(number, salt) for number in ids.tolist()]

    def collate(self, examples):
        raise NotImplementedError


def planned(parts, weights, batch_size, seed=0):
    examples = Mixture(parts, list("abcd"[: len(parts)]), weights)
    plans = [plan_of(part, batch_size, seed + at) for at, part in enumerate(parts)]
    return examples, plans, MixturePlan(examples, plans, batch_size, seed, None)


sources = st.lists(
    st.builds(Sizes, st.lists(st.integers(1, 40), min_size=1, max_size=40), st.none() | st.integers(5, 60)),
    min_size=1,
    max_size=3,
)


@given(sources, st.data(), st.integers(1, 9))
@settings(max_examples=40, deadline=None)
def test_any_step_is_that_of_a_plain_merge_by_tokens(parts, data, batch_size):
    weights = [data.draw(st.floats(0.3, 3)) for _ in parts]
    with mock.patch.object(mixture, "_ROWS_AT_ONCE", 16):
        examples, plans, plan = planned(parts, weights, batch_size)
        step = data.draw(st.integers(0, min(300, 2 * plan.steps_per_epoch)))
        found = plan.rows(step)
    epoch, position = divmod(step, plan.steps_per_epoch)
    first, merged = epoch * plan.rows_per_epoch + position * batch_size, []
    for at, (part, own) in enumerate(zip(parts, plans, strict=True)):
        tokens = 0
        for repeat in range((first + batch_size) // own.rows_per_epoch + 1):
            for row in own.between(repeat, 0, own.rows_per_epoch):
                size = part.lengths[row].sum()
                merged.append(
                    ((tokens + size / 2) / weights[at], (row + examples.firsts[at] + repeat * len(examples)).tolist())
                )
                tokens += size
    times = {tuple(row): time for time, row in merged}  # rows of one time may come in any order
    assert [times[tuple(row.tolist())] for row in found] == pytest.approx(
        sorted(times.values())[first : first + len(found)]
    )
    assert len({tuple(row.tolist()) for row in found}) == len(found)


@given(sources, st.integers(1, 9), st.integers(0, 2))
@settings(max_examples=30, deadline=None)
def test_without_weights_each_epoch_holds_each_example_once(parts, batch_size, epoch):
    examples, _, plan = planned(parts, None, batch_size)
    steps = range(epoch * plan.steps_per_epoch, (epoch + 1) * plan.steps_per_epoch)
    ids = np.concatenate([row for step in steps for row in plan.rows(step)])
    assert sorted(ids % len(examples)) == list(range(len(examples)))


@pytest.mark.parametrize("pack_length", [None, 512])
def test_sources_of_very_different_sizes_get_their_shares_in_any_200_steps(pack_length):
    random, weights = np.random.default_rng(0), np.array([0.5, 0.3, 0.2])
    shapes = (300_000, 4.0), (3000, 5.0), (30, 3.0)
    parts = [Sizes(random.lognormal(log, 0.8, count).clip(2, 900).astype(int), pack_length) for count, log in shapes]
    examples, _, plan = planned(parts, weights.tolist(), 8)
    for start in (0, plan.steps_per_epoch - 400, 10**6):
        steps = [np.concatenate(plan.rows(step)) for step in range(start, start + 800)]
        owners = [np.searchsorted(examples.firsts, ids % len(examples), "right") - 1 for ids in steps]
        tokens = np.cumsum(
            [np.bincount(own, examples.lengths_of(ids), 3) for own, ids in zip(owners, steps, strict=True)], 0
        )
        windows = tokens[200:] - tokens[:-200]
        assert np.abs(windows / windows.sum(1, keepdims=True) / weights - 1).max() < 0.02


def test_a_small_source_repeats_whole_with_a_new_shuffle_and_salt():
    examples, _, plan = planned([Sizes([3] * 200), Sizes([3] * 20)], [1, 1], 4)
    ids = np.concatenate([row for step in range(plan.steps_per_epoch) for row in plan.rows(step)])
    small = ids[ids % 220 >= 200]
    numbers, salts = np.array(examples.read(small, plan.salt(0))).reshape(10, 20, 2).transpose(2, 0, 1)
    assert (np.sort(numbers) == np.arange(20)).all() and len(np.unique(numbers, axis=0)) == 10
    assert len(np.unique(salts)) == 10 and (salts == salts[:, :1]).all()


def three_sources(folder, *overrides):
    """Pairs in JSONL, speech in zip files, and a stream of text."""
    pairs, speech = tiny.text_corpus(folder / "pairs.jsonl", 400), tiny.speech_corpus(folder / "speech", 12, 5)
    (folder / "book.txt").write_text(" ".join(f"word {number}" for number in range(400)))
    path = [{"path": str(pairs), "weight": 5}, {"path": str(speech), "weight": 3}]
    path.append({"path": str(folder / "book.txt"), "weight": 2, "name": "prose"})
    values = tiny.config(pairs, folder / "run", "train.max_steps=12", *overrides)
    values["data"]["path"] = path
    return values


def test_each_source_has_its_own_validation_loss(tmp_path, capsys):
    values = three_sources(tmp_path, "train.best_metric=val_loss/prose")
    summary, said = raymill.train(values), capsys.readouterr().err
    losses = [summary[f"val_loss/{name}"] for name in ("pairs", "speech", "prose")]
    assert summary["val_loss"] == pytest.approx(np.mean(losses)) and summary["val_decoded_examples"] == 4
    assert "val_loss/speech" in rows(tmp_path / "run")[3] and "val_loss/speech" in (
        tmp_path / "run/report.html"
    ).read_text().replace("\\u002f", "/")
    assert "source speech: 12 examples, 30.0% of the tokens, seen " in said and "the weights, an epoch has" in said
    assert raymill.evaluate(tmp_path / "run")["val_loss/prose"] == pytest.approx(losses[2], rel=1e-5)
    assert raymill.evaluate(tmp_path / "run", data=tmp_path / "speech")["val_loss"] == pytest.approx(
        losses[1], rel=1e-5
    )
    with pytest.raises(InputError, match=r"weights was \[5.0, 3.0, 2.0\] and is now \[5.0, 3.0, 1.0\]"):
        raymill.train(values, ["data.path.prose.weight=1"])


@pytest.mark.parametrize("recipe", five.RECIPES)
def test_a_list_of_one_source_holds_what_its_path_does(recipe, tmp_path):
    values = five.config(recipe, tmp_path)
    listed = values | {"data": values["data"] | {"path": [{"path": values["data"]["path"], "name": "only"}]}}
    alone, mixed = (index(load_recipe(each), str(tmp_path / "cache"))[0] for each in (values, listed))
    assert (len(mixed.corpus.train), mixed.plan.rows_per_epoch) == (len(alone.corpus.train), alone.plan.rows_per_epoch)
    summary = raymill.train(listed, ["train.max_steps=2"])
    assert summary["val_loss/only"] == pytest.approx(summary["val_loss"]) and summary["val_examples"] == len(
        alone.corpus.val
    )


def test_a_recipe_of_one_s_own_takes_a_mixture(tmp_path):
    paths = [str(regression.write_points(tmp_path / f"{count}.json", count)) for count in (20, 44)]
    summary = raymill.train(regression.values(tmp_path, "run", f"data.path={json.dumps(paths)}"))
    assert summary["examples"] == 3 * (9 + 33) and {"val_loss/20", "val_loss/44"} < summary.keys()


@pytest.mark.parametrize(
    "override, message",
    [
        ("data.path=[]", "data.path: needs a source"),
        ("data.path=[a/x.jsonl, b/x.csv]", "two sources are named x"),
        ("data.path.speech.weight=null", "speech has no weight"),
        ("data.path.1.weight=-1", r"data.path.1.weight: should be greater"),
        ("data.path.nobody.weight=1", "there is no source nobody, only pairs, speech, prose"),
        ("data.path.prose=2", "name a source and its path, weight or name"),
        ("data.path.0.wieght=1", "a source has path, weight and name"),
        ("data.path.0.name=a,b", "data.path.0.name: "),
        ("data.path.0.weight=1e-300", "too far apart"),
        ("data.path.prose.path=pairs.jsonl", r"pairs.jsonl, or a copy of it, is in two sources"),
        ("train.best_metric=val_loss/book", "the sources give no val_loss/book, only val_loss, val_loss/pairs"),
        ("data.path.prose.path=gone.txt", "gone.txt does not exist"),
    ],
)
def test_a_bad_mixture_is_refused(override, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        raymill.train(three_sources(tmp_path), [override])


@pytest.mark.slow
def test_a_mixture_gives_one_curve_on_two_workers_and_after_a_kill(tmp_path):
    values = three_sources(tmp_path, "train.max_steps=null", "train.max_steps_per_epoch=6", "train.epochs=3")
    assert_survives_sigkill(values, tmp_path)
    raymill.train(values, ["scale.workers=2"])
    assert_same_curve(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.slow
def test_weights_are_swept(tmp_path):
    keys = "sweep.space.data.path.speech.weight=[0.01,30]", "sweep.metric=val_loss/speech"
    summary = raymill.sweep(three_sources(tmp_path), keys)
    assert load_recipe(tmp_path / "run/best.yaml").config.data.sources[1].weight == 30
    assert (
        Counter(json.loads(file.read_text())["status"] for file in tmp_path.glob("run/trials/*/summary.json"))["failed"]
        == 0
    )
    assert summary["status"] == "finished"
