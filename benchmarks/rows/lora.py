"""lora: a step at equal work, events a second with whole-event tokens, and memory against the corpus's size."""

import shutil
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks.harness import Comparison, Sample, Setting, matmul_limit, steady, train_rows
from benchmarks.rows.gpt import first_step, write_batches

WIDTH, VOCABULARY, BLOCK = 768, 50_257, 384
# Layers, blocks in a step, and steps timed: distilgpt2 on CPU, and the recipe's defaults on a GPU.
SHAPES = {"cpu": (6, 4, 2), "cuda": (12, 64, 12)}
PRETRAINED, RATE, SECONDS = "distilbert/distilgpt2", 1e-3, 15


def _step_config(setting: Setting) -> dict[str, Any]:
    _, batch, steps = SHAPES[setting.device]
    return {
        "recipe": "lora",
        "data": {"path": str(setting.scratch / "blocks"), "val_fraction": 0},
        "model": {"name": str(setting.scratch / "model")},
        "train": {"max_steps": steps + 1, "batch_size": batch},
    }


def write_model(setting: Setting) -> None:
    import transformers

    from raymill.models.causal.spec import ModelSpec

    source = ModelSpec.open("", "arch:gpt2", {"n_layer": SHAPES[setting.device][0], "vocab_size": VOCABULARY})
    transformers.logging.disable_progress_bar()
    transformers.AutoModelForCausalLM.from_config(source.architecture).save_pretrained(setting.scratch / "model")
    source.tokenizer.save_pretrained(setting.scratch / "model")


def prepare_step(setting: Setting) -> None:
    import datasets

    _, batch, steps = SHAPES[setting.device]
    write_model(setting)
    ids = np.random.default_rng(0).integers(256, size=(batch * (steps + 1), BLOCK))
    datasets.disable_progress_bars()
    datasets.Dataset.from_dict({"input_ids": ids.tolist()}).save_to_disk(setting.scratch / "blocks")
    write_batches(_step_config(setting), setting)


def step(setting: Setting) -> Iterator[Sample]:
    config = _step_config(setting)
    model = config["model"] | {"overrides": dict.fromkeys(("embd_pdrop", "attn_pdrop", "resid_pdrop"), 0.0)}
    (undropped,) = train_rows(config | {"model": model, "train": config["train"] | {"max_steps": 1}}, setting)
    while True:
        yield steady(config, SHAPES[setting.device][2], "step", setting, undropped["train_loss"])


def trainer_step(mode: str, setting: Setting) -> Iterator[Sample]:
    from benchmarks.baselines import lora

    return lora.step(setting, mode)


def _songs(setting: Setting) -> list[str]:
    """The training song and the validation song."""
    paths = (setting.data / f"dadagp/songs/{name}.gp3.tokens.txt" for name in ("progmetal", "slapbass"))
    return [" ".join(path.read_text().split()) for path in paths]


def events(extended: bool, setting: Setting) -> Iterator[Sample]:
    """As many steps as fit in the baseline's time."""
    train = {"batch_size": 4, "lr": RATE, "schedule": "constant", "eval_every": 10**6, "checkpoint_every": 10**6}
    data = {"path": str(setting.data / "dadagp"), "extend_tokenizer": extended}
    config = {"recipe": "lora", "data": data, "model": {"name": PRETRAINED}, "generate": {"length": 1}}
    from transformers import AutoTokenizer

    song, steps = _songs(setting)[0], 5
    tokens = len(song.split() if extended else AutoTokenizer.from_pretrained(PRETRAINED)(song, verbose=False).input_ids)
    while True:
        first, *_, last = train_rows(config | {"train": train | {"max_steps": 1 + steps}}, setting)
        seconds = last["seconds"] - first["seconds"]
        if abs(seconds - SECONDS) < 0.15 * SECONDS or steps != 5:
            # A block's last token is only a label, and is read by the next block.
            read = last["tokens"] - first["tokens"] - (last["examples"] - first["examples"])
            note = f"{last['val_bits_per_byte']:.3f} bits a byte after {seconds:.0f} s"
            yield Sample(seconds, read * len(song.split()) / tokens, note=note)
        steps = max(1, round(steps * SECONDS / seconds))


def trainer_events(setting: Setting) -> Iterator[Sample]:
    from benchmarks.baselines import lora

    return lora.events(setting, PRETRAINED, _songs(setting), 4, RATE, SECONDS)


def start_on_songs(size: int, setting: Setting) -> Iterator[Sample]:
    from raymill.demos.lora import song

    folder = setting.scratch / str(size)
    folder.mkdir()
    length = (folder / "0.txt").write_text("\n".join(song("metal", 250, np.random.default_rng(0))))
    for number in range(1, size // length):
        shutil.copy(folder / "0.txt", folder / f"{number}.txt")
    data, model = {"path": str(folder), "extend_tokenizer": True}, {"name": str(setting.scratch / "model")}
    return first_step({"recipe": "lora", "data": data, "model": model, "train": {"batch_size": 4}}, size, setting)


def comparisons(device: str) -> Iterator[Comparison]:
    layers, batch, _ = SHAPES[device]
    # Frozen weights need no gradient: two passes over them, and three over attention.
    token = 2 * (layers * 12 * WIDTH**2 + WIDTH * VOCABULARY) + 3 * layers * WIDTH * BLOCK
    modes = {"plain": "checkpointing", "plain without checkpointing": "eager", "compiled": "compiled"}
    sides = {"raymill": step} | {side: partial(trainer_step, mode) for side, mode in modes.items()}
    sides["limit"] = partial(matmul_limit, token * batch * BLOCK, 1)
    yield Comparison("lora-step", "steps", sides, prepare_step, tolerance=2e-2 if device == "cuda" else 1e-4)
    if device == "cuda":
        return
    ours = {"raymill": partial(events, True), "raymill, GPT-2's tokens": partial(events, False)}
    yield Comparison("lora-events", "events", ours | {"compiled, GPT-2's tokens": trainer_events}, needs_data=True)
    sizes = {"1 GB": partial(start_on_songs, 10**9), "100 MB": partial(start_on_songs, 10**8)}
    yield Comparison("lora-memory", "MB", sizes, write_model)
