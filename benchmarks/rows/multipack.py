"""multipack at Qwen3-0.6B's width. On CPU it has 4 layers and a seventh of the vocabulary."""

import io
import time
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import Comparison, Sample, Setting, matmul_limit, steady

WIDTH, FEED_FORWARD, HEADS, KEY_HEADS, HEAD = 1024, 3072, 16, 8, 128


@dataclass(frozen=True)
class Shape:
    layers: int
    text_vocab: int
    speech_vocab: int
    packs: int  # a step
    steps: int  # timed in each round


SHAPES = {"cpu": Shape(4, 151_669 // 7, 65_536 // 7, 1, 2), "cuda": Shape(28, 151_669, 65_536, 4, 12)}
LABELS = 28


def prepare(setting: Setting, codes: int) -> None:
    """Random weights, and one utterance many times over, so that every side's first step has the same loss."""
    import torch
    import transformers

    from raymill.models.causal.spec import ModelSpec
    from raymill.sources.speech import speech_tokens

    shape = SHAPES[setting.device]
    fields = {"hidden_size": WIDTH, "intermediate_size": FEED_FORWARD, "num_hidden_layers": shape.layers}
    source = ModelSpec.open("", "arch:qwen3", fields | {"num_attention_heads": HEADS, "num_key_value_heads": KEY_HEADS})
    source.tokenizer.add_tokens(speech_tokens(shape.speech_vocab), special_tokens=True)
    source.architecture.vocab_size = shape.text_vocab + shape.speech_vocab + 2
    transformers.logging.disable_progress_bar()
    transformers.AutoModelForCausalLM.from_config(source.architecture).save_pretrained(setting.scratch / "model")
    source.tokenizer.save_pretrained(setting.scratch / "model")
    for name in ("data", "neucodec"):
        (setting.scratch / "corpus" / name).mkdir(parents=True)
    paths, content = (
        [f"{number}.pt" for number in range(6 * shape.packs * (shape.steps + 1))],
        io.BytesIO(),
    )
    torch.save({"codes": torch.randint(shape.speech_vocab, (1, 1, codes))}, content)
    with zipfile.ZipFile(setting.scratch / "corpus/neucodec/en_us-train.zip", "w") as archive:
        for path in paths:
            archive.writestr(path, content.getvalue())
    sentence = "".join(np.random.default_rng(0).choice(list("abcdefghij"), LABELS - 1))
    table = pa.table({"neucodec_path": paths, "sentence": [sentence] * len(paths)})
    pq.write_table(table, setting.scratch / "corpus/data/en_us-train.parquet")


def ours(setting: Setting) -> Iterator[Sample]:
    shape = SHAPES[setting.device]
    config = {
        "recipe": "multipack",
        "data": {"path": str(setting.scratch / "corpus"), "speech_vocab": shape.speech_vocab, "val_fraction": 0},
        "model": {"name": str(setting.scratch / "model")},
        "train": {"batch_size": shape.packs},
    }
    while True:
        yield steady(config, shape.steps, "examples", setting)


def ours_on_stock_products(setting: Setting) -> Iterator[Sample]:
    """Shows how much of the lead is oneDNN's, which a GPU or another CPU will not give."""
    from raymill.ops import cpu as linear

    linear.HAS_ONEDNN = False
    return ours(setting)


def baseline(name: str, option: object, setting: Setting) -> Iterator[Sample]:
    from benchmarks.baselines import multipack

    shape = SHAPES[setting.device]
    return getattr(multipack, name)(setting, option, shape.packs, shape.steps)


def needed_multiplications(shape: Shape, tokens: int) -> float:
    """For one utterance, forward and backward. The last layer needs only keys and values where there is no label."""
    keys, rest = 2 * WIDTH * KEY_HEADS * HEAD, 2 * WIDTH * HEADS * HEAD + 3 * WIDTH * FEED_FORWARD
    attention = HEADS * HEAD * tokens  # a query's scores and sum, over half of the keys on average
    rows = (shape.layers - 1) * tokens + LABELS
    head = LABELS * WIDTH * (shape.text_vocab + shape.speech_vocab + 2)
    return 3 * (shape.layers * tokens * keys + rows * (rest + attention) + head)


def reload_tokenizer(setting: Setting, added: int) -> Iterator[Sample]:
    import transformers

    from raymill.models.causal.spec import ModelSpec
    from raymill.sources.speech import speech_tokens

    source, folder = ModelSpec.open("", "arch:qwen3", {}), setting.scratch / str(added)
    source.add_tokens(speech_tokens(added - 2), special=True)
    source.write_tokenizer(folder)
    while True:
        began = time.perf_counter()
        transformers.AutoTokenizer.from_pretrained(folder)
        yield Sample(seconds := time.perf_counter() - began, added, note=f"{seconds:.2f} s")


def comparisons(device: str) -> Iterator[Comparison]:
    # A pack holds two utterances of 500 codes, or three of 481, which are 512 tokens each.
    for name, codes, baselines in (
        ("multipack-script", 500, {"plain, with the script's spaces": ("plain", " ")}),
        (
            "multipack-same-tokens",
            481,
            {"dense mask": ("plain", ""), "TRL": ("trl", False), "TRL compiled": ("trl", True)},
        ),
    ):
        sides = {"raymill": ours} | {side: partial(baseline, *how) for side, how in baselines.items()}
        if device == "cpu" and len(baselines) > 1:
            sides["raymill without oneDNN"] = ours_on_stock_products
        sides["limit"] = partial(matmul_limit, needed_multiplications(SHAPES[device], codes + 2 + LABELS), 1)
        tolerance = 2e-2 if device == "cuda" else 1e-3
        yield Comparison(name, "utterances", sides, partial(prepare, codes=codes), tolerance=tolerance)
    if device == "cpu":
        sizes = {f"{added:,} added": partial(reload_tokenizer, added=added) for added in (65_538, 6_554)}
        yield Comparison("multipack-tokenizer-reload", "tokens", sizes)
