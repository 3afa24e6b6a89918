"""Training on data sets that plain numpy wrote."""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from support import assert_same_curve, assert_same_weights, assert_survives_sigkill, command, rows, write_config

import raymill
from raymill import storage
from raymill.api.loading import load_recipe
from raymill.data.index import Indexer
from raymill.data.loading import Loader
from raymill.data.plan import Plan
from raymill.engine.train_step import TrainStep
from raymill.errors import InputError, Interrupted


def corpus_of(values):
    return load_recipe(values).index(Indexer(values["output"] + "-cache"))


def test_it_learns_and_delivers_a_student_of_the_teachers_width(sets):
    summary = raymill.train(sets.config(sets.shards(sets.rows(300), size=64), train={"epochs": 5}))
    assert summary["val_cosine"] > 0.85
    assert summary["val_loss"] == pytest.approx(summary["val_mse"] + 0.1 * (1 - summary["val_cosine"]))
    model = sets.folder / "run/model"
    assert summary["onnx_int8_bytes"] == (model / "bert.student.int8.onnx").stat().st_size
    assert safetensors.torch.load_file(model / "model.safetensors")["projection.weight"].shape == (12, 16)
    assert raymill.evaluate(sets.folder / "run")["val_loss"] == pytest.approx(summary["val_loss"])
    raymill.export(sets.folder / "run", overrides=["export.batched=true"])
    assert (sets.folder / "run/export/bert.student.fp32.onnx").exists()


def as_type(kind):
    return lambda arrays: arrays | {"teacher": arrays["teacher"].astype(kind)}


LAYOUTS = {
    "one shard": lambda sets: sets.shards(size=1000, name="other"),
    "compressed": lambda sets: sets.shards(save=np.savez_compressed, name="other"),
    "float32": lambda sets: sets.shards(change=as_type("f4"), name="other"),
    "float64": lambda sets: sets.shards(change=as_type("f8"), name="other"),
    "big-endian": lambda sets: sets.shards(change=as_type(">f2"), name="other"),
    "by columns": lambda sets: sets.shards(
        change=lambda a: {k: np.asfortranarray(v) for k, v in a.items()}, name="other"
    ),
    "samples": lambda sets: sets.samples(),
    "mapped samples": lambda sets: sets.samples(mapped=True, save=np.savez_compressed),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_trains_alike_and_has_validation(sets, layout):
    raymill.train(sets.config(sets.shards(), "reference"))
    assert raymill.train(sets.config(LAYOUTS[layout](sets)))["val_examples"] == 10
    assert_same_curve(sets.folder / "run", sets.folder / "reference", tolerance=0)


@pytest.mark.parametrize("change", [{"micro_batch_size": 3}, {"gradient_checkpointing": True}])
def test_memory_settings_do_not_change_the_curve(sets, change):
    raymill.train(sets.config(sets.shards(), "reference"))
    raymill.train(sets.config(sets.folder / "data", train=change))
    assert_same_curve(sets.folder / "run", sets.folder / "reference")


def test_bf16_follows_fp32(sets):
    exact = raymill.train(sets.config(sets.shards(), "reference"))
    rounded = raymill.train(sets.config(sets.folder / "data", train={"precision": "bf16"}))
    assert rounded["val_loss"] == pytest.approx(exact["val_loss"], rel=0.03)


@pytest.mark.parametrize("workers", [1, 3])
def test_an_epoch_reads_each_real_vector_once_and_keeps_it_in_float16(sets, monkeypatch, workers):
    train, read, sizes = corpus_of(sets.config(sets.shards())).train, storage.read_ranges, []

    def counted(location, ranges):
        sizes.extend(size for _, size in ranges if location.endswith(".npz"))
        return read(location, ranges)

    monkeypatch.setattr(storage, "read_ranges", counted)
    plan = Plan(train.lengths, 8, seed=0)
    loaders = [Loader(train, plan, 8, rank, workers) for rank in range(workers)]
    steps = [step for loader in loaders for step in loader.load(range(plan.steps_per_epoch))]
    targets = np.concatenate([arrays["targets"] for step in steps for arrays in step.micro_batches])
    assert (targets.dtype, targets.shape) == (np.float16, (train.lengths.sum(), 12))
    assert sum(sizes) == targets.nbytes


def test_a_repeated_text_is_on_one_side_of_the_split(sets):
    corpus = corpus_of(sets.config(sets.shards(sets.rows(30) * 3)))
    train, val = (
        {tuple(text.ids) for text in part.read(np.arange(len(part)), 0)} for part in (corpus.train, corpus.val)
    )
    assert (len(train), len(val), train & val) == (24, 6, set())


def test_unk_stands_in_for_rare_tokens_and_for_those_never_trained(sets):
    common = [(np.array([11, 20, 21, 22, 20 + number % 3, 21, 12]), np.ones((7, 12))) for number in range(200)]
    rare = [(np.array([11, token, 12]), np.ones((3, 12))) for token in range(30, 50)]
    values = sets.config(sets.shards(common + rare, size=99), data={"val_fraction": 0}, train={"patience": None})
    train = corpus_of(values).train
    clean, *epochs = (np.concatenate([t.ids for t in train.read(np.arange(220), salt)]) for salt in range(21))
    replaced = [set(clean[ids != clean].tolist()) for ids in epochs]
    assert 1 not in clean and all((ids[ids != clean] == 1).all() for ids in epochs)
    assert set().union(*replaced) <= set(sets.token_map[30:50].tolist())
    assert 3 < np.mean(list(map(len, replaced))) < 7 and replaced[0] != replaced[1]
    raymill.train(values)
    table = safetensors.torch.load_file(sets.folder / "run/model/model.safetensors")["token_embedding.weight"]
    assert torch.equal(table[sets.token_map[55]], table[1]) and not torch.equal(table[sets.token_map[30]], table[1])


def test_it_survives_sigkill_with_dropout(sets):
    assert_survives_sigkill(sets.config(sets.shards(), model={"dropout": 0.1}), sets.folder)


def test_early_stopping_delivers_the_best_weights_after_a_resume_too(sets, monkeypatch):
    # Validation follows training only in part, so its loss falls and then rises.
    val = sets.shards([(ids, vectors * 0.4) for ids, vectors in sets.rows(20, seed=1)], "val")
    settings = {"data": {"val_path": str(val)}, "train": {"epochs": 30, "patience": 3}}
    summary = raymill.train(sets.config(sets.shards(), "unbroken", **settings))
    losses = [row["val_loss"] for row in rows(sets.folder / "unbroken") if "val_loss" in row]
    best = int(np.argmin(losses)) + 1
    assert (summary["status"], summary["weights_epoch"], len(losses)) == ("stopped_early", best, best + 3)
    assert raymill.evaluate(sets.folder / "unbroken")["val_loss"] == pytest.approx(min(losses))
    assert min(losses) < 0.95 * losses[-1]

    def stopping(trainer, step, factor, learn=TrainStep.step):
        if step.number == summary["steps"] - 2:
            raise Interrupted("stopped")
        return learn(trainer, step, factor)

    resumed = sets.config(sets.folder / "data", "resumed", **settings)
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(TrainStep, "step", stopping)
        raymill.train(resumed)
    assert raymill.train(resumed)["weights_step"] == summary["weights_step"]
    assert_same_weights(sets.folder / "resumed", sets.folder / "unbroken")


def test_it_starts_from_an_earlier_run(sets):
    first = raymill.train(sets.config(sets.shards(), "first"))
    again = sets.config(sets.folder / "data", model={"init_from": str(sets.folder / "first")}, train={"lr": 1e-12})
    assert raymill.train(again)["val_loss"] == pytest.approx(first["val_loss"])


@pytest.mark.parametrize("start", ["first", "first/model", "checkpoint", "student.pt"])
def test_a_run_that_began_with_other_weights_evaluates_as_it_ended(sets, start):
    first = raymill.train(sets.config(sets.shards(), "first"))
    torch.save(safetensors.torch.load_file(sets.folder / "first/model/model.safetensors"), sets.folder / "student.pt")
    source = max((sets.folder / "first/checkpoints").iterdir()) if start == "checkpoint" else sets.folder / start
    summary = raymill.train(sets.config(sets.folder / "data", model={"init_from": str(source)}))
    assert summary["val_loss"] < 0.9 * first["val_loss"]
    last = max((sets.folder / "run/checkpoints").iterdir())
    assert raymill.evaluate(last)["val_loss"] == pytest.approx(rows(sets.folder / "run")[-1]["val_loss"])
    shutil.rmtree(sets.folder / "first"), (sets.folder / "student.pt").unlink()
    assert raymill.evaluate(sets.folder / "run")["val_loss"] == pytest.approx(summary["val_loss"])


def resave(folder, **changes):
    arrays = dict(np.load(folder / "shard-00001.npz"))
    arrays |= {name: change(arrays.get(name)) for name, change in changes.items()}
    np.savez(folder / "shard-00001.npz", **{name: array for name, array in arrays.items() if array is not None})


def with_value(at, value):
    def change(array):
        array[at] = value
        return array

    return change


def edit(file, change):
    file.write_bytes(change(file.read_bytes()))


def flipped(content):
    return content[:-3000] + bytes([content[-3000] ^ 1]) + content[-2999:]


SHARD = r"shard-00001\.npz"
FAULTS = {
    "missing shard": (lambda d: (d / "shard-00001.npz").unlink(), rf"{SHARD} is missing"),
    "cut shard": (lambda d: edit(d / "shard-00001.npz", lambda c: c[:-100]), rf"{SHARD}: not a readable npz"),
    "flipped bit": (lambda d: edit(d / "shard-00001.npz", flipped), rf"{SHARD}: .*CRC"),
    "swapped shard": (lambda d: shutil.copy(d / "shard-00002.npz", d / "shard-00001.npz"), rf"{SHARD}: has 8 rows"),
    "objects": (lambda d: resave(d, teacher=lambda a: a.astype(object)), rf"{SHARD}: .*`teacher`: is an object array"),
    "NaN": (lambda d: resave(d, teacher=with_value((4, 1, 0), np.nan)), rf"{SHARD}: row 5: `teacher` holds NaN"),
    "infinity": (lambda d: resave(d, teacher=with_value((4, 1, 0), -np.inf)), rf"{SHARD}: row 5: `teacher` holds NaN"),
    "no vectors": (lambda d: resave(d, teacher=lambda a: None), rf"{SHARD}: has no `teacher`"),
    "no mask": (lambda d: resave(d, attention_mask=lambda a: None), rf"{SHARD}: .*no `attention_mask`"),
    "holed mask": (lambda d: resave(d, attention_mask=with_value((2, 0), 0)), rf"{SHARD}: row 3: `attention_mask`"),
    "empty row": (lambda d: resave(d, attention_mask=with_value(2, 0)), rf"{SHARD}: row 3: has 0 tokens"),
    "pooled": (lambda d: resave(d, teacher=lambda a: a[:, 0]), rf"{SHARD}: `teacher` should hold"),
    "other width": (lambda d: resave(d, teacher=lambda a: a[..., :5]), rf"{SHARD}: its vectors have width 5"),
    "negative id": (lambda d: resave(d, original_input_ids=with_value((0, 0), -1)), rf"{SHARD}: .*holds -1"),
    "short map": (
        lambda d: np.save(d / "token_id_map.npy", np.arange(40)),
        r"token_id_map\.npy has only the ids 0 to 39",
    ),
    "wide map": (lambda d: np.save(d / "token_id_map.npy", np.arange(60)), r"token_id_map\.npy: its vocab_size is 60"),
    "map of objects": (lambda d: np.save(d / "token_id_map.npy", {1: 2}), r"token_id_map\.npy: is an object array"),
    "no map": (lambda d: (d / "token_id_map.npy").unlink(), r"token_id_map\.npy: no such file"),
    "other vocab": (
        lambda d: (d / "vocab.txt").write_text("a\nb\n"),
        r"token_id_map\.npy: .*vocab\.txt beside it has 2",
    ),
    "unfinished": (lambda d: (d / "dataset.json").unlink(), r"dataset\.json is missing"),
    "bad JSON": (lambda d: (d / "dataset.json").write_text('{"shards": [3]}'), r"dataset\.json: shards\.0"),
    "newer": (lambda d: (d / "dataset.json").write_text('{"format": 2}'), r"dataset\.json has format 2"),
    "no shards": (lambda d: (d / "dataset.json").write_text('{"shards": []}'), r"data holds no examples"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_bad_data_is_refused_before_training_and_names_its_file(sets, fault):
    damage, message = FAULTS[fault]
    damage(sets.shards())
    with pytest.raises(InputError, match=message):
        raymill.train(sets.config(sets.folder / "data"))
    assert not (sets.folder / "run/metrics.csv").exists()


def test_the_command_exits_2_for_a_missing_sample(sets):
    (sets.samples() / "sample-000007.npz").unlink()
    result = command("train", write_config(sets.folder / "config.yaml", sets.config(sets.folder / "samples")))
    assert (result.returncode, "Traceback" in result.stderr) == (2, False)
    assert "sample-000007.npz is missing" in result.stderr


def test_nan_in_padding_is_harmless_and_skip_bad_counts_a_bad_row(sets):
    mask = np.load(sets.shards() / "shard-00001.npz")["attention_mask"]
    mask[3] = 0
    resave(sets.folder / "data", teacher=with_value(mask == 0, np.nan))
    summary = raymill.train(sets.config(sets.folder / "data", data={"skip_bad": True}))
    assert (summary["skipped_records"], summary["train_examples"] + summary["val_examples"]) == (1, 47)


def test_skip_bad_counts_missing_and_damaged_shards(sets):
    (sets.shards() / "shard-00000.npz").unlink()
    edit(sets.folder / "data/shard-00001.npz", flipped)
    summary = raymill.train(sets.config(sets.folder / "data", data={"skip_bad": True}))
    assert (summary["skipped_records"], summary["train_examples"] + summary["val_examples"]) == (2, 8)


def test_a_shard_that_changes_after_indexing_is_noticed(sets):
    train = corpus_of(sets.config(sets.shards())).train
    resave(sets.folder / "data", teacher=lambda values: -values)
    with pytest.raises(InputError, match=rf"{SHARD}: .* has changed"):
        train.read(np.arange(len(train)), 0)


def test_a_glob_takes_some_shards_and_a_folder_several_data_sets(sets):
    (sets.folder / "all").mkdir()
    sets.shards(name="all/first"), sets.samples(name="all/second")
    for path, count in (("all/first/shard-0000[01].npz", 40), ("all", 96)):
        corpus = corpus_of(sets.config(sets.folder / path))
        assert len(corpus.train) + len(corpus.val) == count


@pytest.mark.parametrize(
    ("val_path", "sizes"),
    [("all/val", (48, 9)), ("link", (48, 9)), ("all/train/shard-00002.npz", (40, 8)), ("all/train/*-00002*", (40, 8))],
)
def test_validation_shards_inside_the_training_data_are_not_trained_on(sets, val_path, sizes):
    (sets.folder / "all").mkdir()
    sets.shards(name="all/train"), sets.shards(sets.rows(9, seed=1), "all/val")
    (sets.folder / "link").symlink_to(sets.folder / "all/val")
    corpus = corpus_of(sets.config(sets.folder / "all", data={"val_path": str(sets.folder / val_path)}))
    train, val = (
        {text.targets.tobytes() for text in part.read(np.arange(len(part)), 0)} for part in (corpus.train, corpus.val)
    )
    assert (len(corpus.train), len(corpus.val), train & val) == (*sizes, set())


def test_validating_on_all_the_training_data_is_refused(sets):
    with pytest.raises(InputError, match="takes in the training files"):
        raymill.train(sets.config(data := sets.shards(), data={"val_path": str(data)}))


@pytest.mark.parametrize(
    ("path", "lost", "message"),
    [
        ("all/first/shard-*.npz", "first/shard-00001.npz", rf"{SHARD} is missing"),
        ("all/*/*.npz", "second/sample-000007.npz", r"sample-000007\.npz is missing"),
        ("all/fir*", "first/shard-00001.npz", rf"{SHARD} is missing"),
        ("all", "first/*.npz", r"first/shard-00000\.npz is missing"),
    ],
)
def test_a_lost_file_is_noticed_under_a_glob_and_among_several_data_sets(sets, path, lost, message):
    (sets.folder / "all").mkdir()
    sets.shards(name="all/first"), sets.samples(name="all/second")
    for file in list((sets.folder / "all").glob(lost)):
        file.unlink()
    with pytest.raises(InputError, match=message):
        corpus_of(sets.config(sets.folder / path))


def test_validation_data_needs_the_same_token_map(sets):
    val = sets.shards(sets.rows(seed=1), name="val", token_map=sets.token_map[::-1])
    with pytest.raises(InputError, match=r"data\.val_path: .*val/token_id_map\.npy is another token map"):
        raymill.train(sets.config(sets.shards(), data={"val_path": str(val)}))


def test_a_description_with_a_bom_and_a_stray_file_change_nothing(sets):
    data = sets.shards()
    (data / "dataset.json").write_text(
        json.dumps(json.loads((data / "dataset.json").read_text()), indent=1), "utf-8-sig"
    )
    shutil.copy(data / "shard-00000.npz", data / "shard-00009.npz")
    indexer = Indexer(str(sets.folder / "cache"))
    corpus = load_recipe(sets.config(data)).index(indexer)
    assert len(corpus.train) + len(corpus.val) == 48
    assert "shard-00009.npz" in indexer.notices[0]
