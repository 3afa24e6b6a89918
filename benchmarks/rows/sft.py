"""Indexing chats on one core, in CPU time: from a JSONL file to labelled tokens on disk."""

import json
import os
import random
import re
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pydoc_data.topics import topics

from benchmarks.harness import Comparison, Sample, Setting

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATS, TURNS = 10_000, (50, 200, 800)


def sentences(setting: Setting) -> list[str]:
    if setting.data:
        return (setting.data / "text/ljspeech_sentences.txt").read_text().splitlines()
    return re.split(r"(?<=\.) ", " ".join(" ".join(topics.values()).split()))


def write_chats(setting: Setting) -> None:
    """One to three exchanges of skewed lengths, and chats of many short turns. No two messages are the same."""
    import transformers

    draw, texts = random.Random(0), sentences(setting)

    def write(name: str, turns: list[int], most: int) -> None:
        def message(at: int) -> dict[str, str]:
            words = " ".join(draw.choices(texts, k=min(int(draw.paretovariate(1.5)), 8))).split()[:most]
            return {"role": ("user", "assistant")[at % 2], "content": f"{' '.join(words)} {draw.randrange(10**5)}"}

        lines = (json.dumps({"messages": list(map(message, range(count)))}) for count in turns)
        (setting.scratch / f"{name}.jsonl").write_text("\n".join(lines))

    write("chats", [2 * draw.randint(1, 3) for _ in range(CHATS)], 200)
    for turns in TURNS:
        write(str(turns), [turns] * (16_000 // turns), 8)
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(setting.scratch / "model")
    # A small model with room for the longest chat: neither side trains it.
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=49152, max_position_embeddings=1 << 17, **shape)
    transformers.LlamaForCausalLM(config).save_pretrained(setting.scratch / "model")


def ours(setting: Setting, name: str = "chats", work: int = CHATS) -> Iterator[Sample]:
    """All of `index`, with loading the tokenizer and hashing the files."""
    os.environ["RAYON_NUM_THREADS"] = "1"
    from raymill.api.indexing import index
    from raymill.api.loading import load_recipe

    data = {"path": str(setting.scratch / f"{name}.jsonl"), "val_fraction": 0}
    recipe = load_recipe({"recipe": "sft", "model": {"name": str(setting.scratch / "model")}, "data": data})
    while True:
        with tempfile.TemporaryDirectory() as cache:
            began = time.process_time()
            tokens = index(recipe, cache)[0].corpus.train.lengths.sum()
            yield Sample(time.process_time() - began, work, note=f"{tokens:,} tokens")


def trl(setting: Setting) -> Iterator[Sample]:
    """`load_dataset` and the trainer's preparation. It labels whole chats, which is less work than finding turns."""
    os.environ["RAYON_NUM_THREADS"] = "1"
    import datasets
    import transformers
    from trl import SFTConfig, SFTTrainer

    datasets.disable_progress_bars()
    model = transformers.AutoModelForCausalLM.from_pretrained(setting.scratch / "model")
    while True:
        with tempfile.TemporaryDirectory() as cache:
            options = SFTConfig(cache, max_length=None, use_cpu=True, bf16=False, report_to=[])
            began = time.process_time()
            tokenizer = transformers.AutoTokenizer.from_pretrained(setting.scratch / "model")
            chats = datasets.Dataset.from_json(str(setting.scratch / "chats.jsonl"), cache_dir=cache)
            prepared = SFTTrainer(model, options, train_dataset=chats, processing_class=tokenizer).train_dataset
            seconds = time.process_time() - began
            yield Sample(seconds, CHATS, note=f"{sum(map(len, prepared['input_ids'])):,} tokens")


def comparisons(device: str) -> Iterator[Comparison]:
    if device == "cpu":
        yield Comparison("sft-index", "chats", {"raymill": ours, "TRL": trl}, write_chats)
        sides = {f"{turns} turns a chat": partial(ours, name=str(turns), work=16_000) for turns in TURNS}
        yield Comparison("sft-turns", "turns", sides, write_chats)
