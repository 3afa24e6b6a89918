"""seq2seq's default model on 127 frames of 512 bins: a training step, and beam search."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from benchmarks.harness import Comparison, Sample, Setting, matmul_limit, steady, timed

FRAMES, WIDTH, FEED_FORWARD, LAYERS = 127, 512, 1024, 8
VOCAB = FRAMES * 88 + 2
# A mean of 30, and 60% padding when padded to the longest.
LABELS = (75, 58, 47, 41, 36, 33, 30, 27, 25, 22, 20, 18, 16, 14, 11, 7)
BEAMS, TOKENS = 32, 30


@dataclass(frozen=True)
class Shape:
    batch: int
    steps: int  # timed in each round
    searched: int  # segments


SHAPES = {"cpu": Shape(16, 2, 4), "cuda": Shape(128, 20, 16)}


def config(setting: Setting, file: str) -> dict[str, Any]:
    return {
        "recipe": "seq2seq",
        "output": str(setting.scratch / "unused"),
        "data": {"path": str(setting.scratch / file), "val_fraction": 0},
        "train": {"batch_size": SHAPES[setting.device].batch},
    }


def opened(setting: Setting, start: str | None) -> tuple[Any, Any, list[Any]]:
    """The model on its device, and the batch as examples and decoded."""
    import torch

    from raymill.api.loading import load_recipe
    from raymill.data.index import Indexer
    from raymill.engine.distributed import World
    from raymill.engine.eval_step import EvalStep

    recipe = load_recipe(config(setting, "batch.tfrecord"))
    recipe.start = start
    corpus = recipe.index(Indexer(str(setting.scratch / "cache")))
    evaluator = EvalStep(recipe, corpus.assets, World(torch.device(setting.device)))
    return evaluator, corpus.train, corpus.train.read(np.arange(len(corpus.train)), 0)


def prepare(setting: Setting) -> None:
    from raymill.formats import tfexample, tfrecord

    shape, random, records = SHAPES[setting.device], np.random.default_rng(0), []
    for count in LABELS * (shape.batch // len(LABELS)):
        power = np.exp(random.normal(-4, 3, (FRAMES, WIDTH))).astype("<f4")
        labels = np.append(np.sort(random.choice(VOCAB - 2, count - 1, replace=False)) + 1, 0)
        records.append(tfexample.encode({"inputs_embeds": power.tobytes(), "labels": labels}))
    for name, copies in (("batch.tfrecord", 1), ("steps.tfrecord", shape.steps + 1)):
        with open(setting.scratch / name, "wb") as file:
            tfrecord.write_records(file, records * copies)
    evaluator = opened(setting, None)[0]
    # As it starts, a T5 only repeats its input token, and all beams would be alike.
    evaluator.model.decoder_norm.weight.data.normal_(std=3)
    (setting.scratch / "model").mkdir()
    evaluator.recipe.save(evaluator.model, setting.scratch / "model")


def our_steps(setting: Setting) -> Iterator[Sample]:
    evaluator, examples, segments = opened(setting, str(setting.scratch / "model"))
    with evaluator.evaluating():  # each side draws its own dropout, so they are compared without it
        sums = evaluator.forward(examples.collate(segments))
    del evaluator
    values = config(setting, "steps.tfrecord") | {"model": {"init_from": str(setting.scratch / "model")}}
    while True:
        yield steady(values, SHAPES[setting.device].steps, "examples", setting, float(sums["loss"] / sums["count"]))


def their_steps(fused: bool, compiled: bool, setting: Setting) -> Iterator[Sample]:
    from benchmarks.baselines.seq2seq import training

    return training(setting, fused, compiled, SHAPES[setting.device].steps)


def searches(search: Any, setting: Setting) -> Iterator[Sample]:
    """Both sides search in fp32, where their sequences must be the same."""
    while True:
        seconds, found = timed(search, setting.device)
        yield Sample(seconds, len(found), zlib.crc32(repr(found).encode()), f"{sum(map(len, found))} tokens")


def our_search(setting: Setting) -> Iterator[Sample]:
    import torch

    from raymill.config.seq2seq import Generate
    from raymill.models.t5.decoding import transcribe

    evaluator, _, segments = opened(setting, str(setting.scratch / "model"))
    frames = np.stack([segment.frames for segment in segments[: SHAPES[setting.device].searched]])
    search = partial(transcribe, evaluator.model.eval(), frames, Generate(beams=BEAMS, max_tokens=TOKENS))
    return searches(torch.no_grad()(search), setting)


def their_search(setting: Setting) -> Iterator[Sample]:
    from benchmarks.baselines.seq2seq import generate

    return searches(generate(setting, SHAPES[setting.device].searched, BEAMS, TOKENS), setting)


def multiplications(decoded: float, seen: float) -> float:
    """Of one segment's forward pass, with `decoded` tokens that each attend to `seen` others."""
    places, wide = FRAMES + 1, 2 * WIDTH * FEED_FORWARD
    encoder = places * (6 * WIDTH**2 + wide + 2 * places * WIDTH)  # with the decoder's keys and values for it
    decoder = decoded * (6 * WIDTH**2 + wide + 2 * (places + seen) * WIDTH)
    return LAYERS * (encoder + decoder) + decoded * WIDTH * VOCAB


def comparisons(device: str) -> Iterator[Comparison]:
    step = {
        "raymill": our_steps,
        "plain": partial(their_steps, False, False),
        "transformers, fused AdamW": partial(their_steps, True, False),
        "transformers compiled": partial(their_steps, True, True),
        "limit": partial(matmul_limit, 3 * multiplications(np.mean(LABELS), np.mean(LABELS) / 2), 1),
    }
    yield Comparison("seq2seq-step", "segments", step, prepare, tolerance=2e-2 if device == "cuda" else 1e-4)
    search = {
        "raymill": our_search,
        "transformers' generate": their_search,
        "limit": partial(matmul_limit, multiplications(1 + BEAMS * (TOKENS - 1), TOKENS / 2), 1),
    }
    yield Comparison("seq2seq-beams", "segments", search, prepare, tolerance=0)
