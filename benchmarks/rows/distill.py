"""distill: a training step of the default student, and `prepare distill`."""

import json
import shutil
from collections.abc import Iterator
from functools import partial
from itertools import count, islice
from pathlib import Path

import numpy as np

from benchmarks.harness import Comparison, Sample, Setting, matmul_limit, timed, train_rows

TEACHER, WIDTH, VOCAB = "Xenova/all-MiniLM-L6-v2", 384, 12036
# The default student's multiply-adds for one token, forward and backward.
PER_TOKEN = 3 * (4 * (4 * 256 * 256 + 2 * 256 * 768) + 256 * WIDTH)
SHARDS, SHARD_SIZE = 16, 256
PREPARED_LINES = 4096


def _corpus(setting: Setting) -> Path:
    return setting.data / "text/ljspeech_sentences.txt"


def _teacher_file(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(TEACHER, name))


def _rows(setting: Setting) -> list[list[int]]:
    """LJ Speech's sentences in the teacher's ids, or without them random ids of like lengths."""
    if setting.data is None:
        random = np.random.default_rng(0)
        lengths = random.normal(22.5, 7.5, SHARDS * SHARD_SIZE).clip(4).astype(int)
        return [random.integers(1, VOCAB, length).tolist() for length in lengths]
    from tokenizers import BertWordPieceTokenizer

    tokenizer = BertWordPieceTokenizer(str(_teacher_file("vocab.txt")))
    return [encoding.ids for encoding in tokenizer.encode_batch(_corpus(setting).read_text("utf-8").splitlines())]


def write_shards(setting: Setting) -> None:
    """A step's time does not depend on the targets, which are random."""
    import torch

    from benchmarks.baselines import distill as baseline

    rows, random = _rows(setting), np.random.default_rng(0)
    tokens = sorted({0, 100, 101, 102}.union(*rows)) if setting.data else range(VOCAB)
    token_map = np.ones(max(tokens) + 1, np.int64)
    token_map[tokens] = np.arange(VOCAB)
    for name, size, shards in (("data", SHARD_SIZE, SHARDS), ("check", 8, 1)):
        folder = setting.scratch / name
        folder.mkdir()
        listed = [{"file": f"shard-{number:05d}.npz", "samples": size} for number in range(shards)]
        for number, shard in enumerate(listed):
            part = rows[number * size : (number + 1) * size]
            ids = np.array([row + [0] * (max(map(len, part)) - len(row)) for row in part])
            vectors = (random.standard_normal((*ids.shape, WIDTH), np.float32) * (ids > 0)[..., None]).astype(
                np.float16
            )
            np.savez(folder / shard["file"], original_input_ids=ids, attention_mask=(ids > 0) * 1, teacher=vectors)
        np.save(folder / "token_id_map.npy", token_map)
        (folder / "dataset.json").write_text(json.dumps({"shards": listed}))
    (setting.scratch / "mean_length").write_text(str(np.mean([len(row) for row in rows[: SHARDS * SHARD_SIZE]])))
    torch.manual_seed(0)
    torch.save({"state_dict": baseline.Student(VOCAB, WIDTH).state_dict()}, setting.scratch / "start.pt")


def ours(batch: int, steps: int, setting: Setting) -> Iterator[Sample]:
    def config(data: str, dropout: float, **train: int) -> dict:
        return {
            "recipe": "distill",
            "data": {"path": str(setting.scratch / data), "val_fraction": 0, "cache": str(setting.scratch / "cache")},
            "model": {"init_from": str(setting.scratch / "start.pt"), "dropout": dropout},
            "train": {"patience": None, "checkpoint_every": 10**6, **train},
        }

    exact = config("check", 0.0, max_steps=1)
    exact["data"]["unk_rate"] = 0
    check = train_rows(exact, setting)[0]["train_loss"]
    for seed in count():  # a repeated run would find each step's kernels compiled already
        rows = train_rows(config("data", 0.1, batch_size=batch, max_steps=2 * steps) | {"seed": seed}, setting)
        first, last = rows[steps - 1], rows[-1]  # the first half warms up
        seconds = last["seconds"] - first["seconds"]
        yield Sample(seconds, last["examples"] - first["examples"], check, f"{1e3 * seconds / steps:.1f} ms a step")


def theirs(batch: int, steps: int, trimmed: bool, fused: bool, compiled: bool, setting: Setting) -> Iterator[Sample]:
    import torch

    from benchmarks.baselines import distill as baseline

    def stepper(dropout: float, compiled: bool):
        model = baseline.Student(VOCAB, WIDTH, dropout=dropout)
        model.load_state_dict(torch.load(setting.scratch / "start.pt")["state_dict"])
        return baseline.stepper(model.to(setting.device), setting.device, fused, compiled)

    check = stepper(0.0, False)(next(baseline.batches(setting.scratch / "check", 8, trimmed)))
    step, batches = stepper(0.1, compiled), baseline.batches(setting.scratch / "data", batch, trimmed)

    def run(steps: int) -> float:
        """Returns the share of padding."""
        masks = [(step(padded), padded[1])[1] for padded in islice(batches, steps)]
        return 1 - sum(mask.sum() for mask in masks) / sum(mask.size for mask in masks)

    run(3)
    while True:
        seconds, padding = timed(partial(run, steps), setting.device)
        yield Sample(seconds, steps * batch, check, f"{1e3 * seconds / steps:.1f} ms a step, {padding:.0%} padding")


def limit(setting: Setting) -> Iterator[Sample]:
    return matmul_limit(PER_TOKEN * float((setting.scratch / "mean_length").read_text()), 1, setting)


def write_corpus(setting: Setting) -> None:
    lines = _corpus(setting).read_text("utf-8").splitlines(keepends=True)
    (setting.scratch / "corpus.txt").write_text("".join(lines[:PREPARED_LINES]), "utf-8")


def preparing(by_raymill: bool, weights: str, setting: Setting) -> Iterator[Sample]:
    """From the files to the shards, the loading of the teacher included."""
    from benchmarks.baselines import distill as baseline
    from raymill.prepare.distill.command import prepare_distill

    teacher, vocab, corpus = _teacher_file(weights), _teacher_file("vocab.txt"), setting.scratch / "corpus.txt"
    _teacher_file("tokenizer_config.json")
    texts, output = len(corpus.read_text("utf-8").splitlines()), setting.scratch / f"shards-{by_raymill}"
    work = partial(baseline.prepare, teacher, vocab, corpus, output)
    if by_raymill:
        work = partial(prepare_distill, teacher, corpus, output, device="cpu")
    while True:
        seconds, _ = timed(work)
        check = float(np.abs(np.load(output / "shard-00001.npz")["teacher"]).sum(dtype=np.float64))
        shutil.rmtree(output)
        yield Sample(seconds, texts, check)


def comparisons(device: str) -> Iterator[Comparison]:
    for batch, steps in ((8, 32), (64, 8)) if device == "cpu" else ((8, 256), (64, 256)):
        sides = {
            "raymill": partial(ours, batch, 3 * steps),
            "plain": partial(theirs, batch, steps, False, False, False),
            "peer: trimmed batches, fused AdamW": partial(theirs, batch, steps, True, True, False),
            "peer, compiled": partial(theirs, batch, steps, True, True, True),
            "limit": limit,
        }
        tolerance = 1e-4 if device == "cpu" else 1e-2
        yield Comparison(f"distill step, batch {batch}", "texts", sides, write_shards, tolerance=tolerance)
    if device == "cuda":
        return
    for kind, weights in (("fp32", "onnx/model.onnx"), ("int8", "onnx/model_quantized.onnx")):
        sides = {"raymill": partial(preparing, True, weights), "plain": partial(preparing, False, weights)}
        tolerance = 1e-2 if kind == "int8" else 1e-5  # an int8 teacher rounds by the range of its whole batch
        yield Comparison(f"distill prepare, {kind} teacher", "texts", sides, write_corpus, True, tolerance)
