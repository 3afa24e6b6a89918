"""Fine-tuning SmolLM2 against TRL with its speed options on, at the same tokens, labels and precision.

Each step is an epoch, so that all sides see the same records. On one thread the clock is CPU time.
"""

import ctypes
import gc
import json
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

from benchmarks.harness import Comparison, Sample, Setting, matmul_limit
from benchmarks.rows.sft import MODEL, sentences

RANK = 16


@dataclass(frozen=True)
class Work:
    records: str
    step: int  # records
    per_pass: int  # of TRL's: about as many tokens as raymill's has
    adapter: bool = False
    pack: int = 1024  # tokens


WORK = {
    "full": Work("chats", 24, 8),
    "lora": Work("chats", 24, 8, adapter=True),
    "system-prompt": Work("prompted", 16, 4, pack=2048),
    "dpo": Work("pairs", 8, 2),
}


def has_bf16() -> bool:
    """Native, and not forbidden by ATEN_CPU_CAPABILITY."""
    import torch

    return torch.backends.cpu.get_cpu_capability() == "AVX512" and bool(torch.cpu._is_avx512_bf16_supported())


def now() -> float:
    import torch

    return time.process_time() if torch.get_num_threads() == 1 else time.perf_counter()


def config_of(work: Work, setting: Setting) -> dict[str, Any]:
    lora = {"r": RANK, "alpha": 32, "dropout": 0.0, "targets": "all-linear"} if work.adapter else None
    train = {"batch_size": work.step, "max_steps": 2, "clip": 1.0, "lr": 1e-6, "checkpoint_every": 1000}
    train["precision"] = "bf16" if has_bf16() else "fp32"
    data = {"path": str(setting.scratch / f"{work.records}.jsonl"), "max_length": work.pack, "val_fraction": 0}
    recipe = "dpo" if work.records == "pairs" else "multipack"
    return {
        "recipe": recipe,
        "output": str(setting.scratch),
        "model": {"name": MODEL, "lora": lora},
        "data": data,
        "train": train,
    }


def prepare(work: Work, setting: Setting) -> None:
    """`chats` have one to three exchanges of skewed lengths, and no system prompt in common. `prompted` ones have 400
    shared tokens and 100 of their own. `pairs` have prompts of 200 tokens and answers of 100.
    """
    import numpy as np
    import transformers

    from raymill.api.indexing import index
    from raymill.api.loading import load_recipe

    tokenizer, draw, texts = transformers.AutoTokenizer.from_pretrained(MODEL), random.Random(0), sentences(setting)

    def turn(role: str, tokens: int) -> list[dict[str, str]]:
        ids = tokenizer.encode(" ".join(draw.choices(texts, k=60)))[: tokens - 5]  # the template adds five
        return [{"role": role, "content": tokenizer.decode(ids).strip()}]

    def chat() -> dict[str, Any]:
        turns = [
            turn(role, min(200, int(16 * draw.paretovariate(2)))) for role in ("user", "assistant") * draw.randint(1, 3)
        ]
        return {"messages": [*turn("system", 8), *(message for each in turns for message in each)]}

    def pair() -> dict[str, Any]:
        answers = {side: turn("assistant", draw.randint(80, 120)) for side in ("chosen", "rejected")}
        return {"prompt": turn("system", 40) + turn("user", 160), **answers}

    rules = turn("system", 400)
    make = {
        "chats": chat,
        "pairs": pair,
        "prompted": lambda: {"messages": rules + turn("user", 40) + turn("assistant", 60)},
    }
    lines = (json.dumps(make[work.records]()) for _ in range(work.step))
    (setting.scratch / f"{work.records}.jsonl").write_text("\n".join(lines))
    if work.records != "pairs":
        examples = index(load_recipe(config_of(work, setting)), str(setting.scratch / "cache"))[0].corpus.train
        read = examples.read(np.arange(len(examples)), 0)
        rows = [
            {"input_ids": np.maximum(one, ~one).tolist(), "labels": np.where(one < 0, -100, one).tolist()}
            for one in read
        ]
        (setting.scratch / "tokens.json").write_text(json.dumps(rows))


def ours(work: Work, setting: Setting) -> Iterator[Sample]:
    """A step after a first one. For pairs, also computing the reference, as in a run of one epoch."""
    from unittest import mock

    import raymill.process
    from raymill.engine import reference

    raymill.process.claim()
    clock, once, losses, referenced = [], [], [], reference.referenced

    class Clock(raymill.Callback):
        def on_step(self, run: Any) -> None:
            clock.append(now())

        def on_report(self, report: Any) -> None:
            losses.extend(row["train_loss"] for row in report.rows if "train_loss" in row)

    def timed_reference(*arguments: Any) -> Any:
        began, job = now(), referenced(*arguments)
        once.append(now() - began)
        return job

    for number in count():
        with mock.patch.object(reference, "referenced", timed_reference):
            summary = raymill.train(
                config_of(work, setting), [f"output={setting.scratch / str(number)}"], callbacks=[Clock()]
            )
        note = f"{summary['tokens'] // 2:,} tokens, {summary['shared_tokens']:.0%} shared, "
        note += summary["hardware"]["precision"]
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)  # it would keep gigabytes from the other sides while it waits
        yield Sample(clock[-1] - clock[-2] + sum(once[-1:]), work.step, losses[0], note)


def trl(work: Work, setting: Setting, per_pass: int | None = None, **more: Any) -> Iterator[Sample]:
    """A step after a first one, with no recomputation and fused AdamW."""
    import datasets
    import peft
    import torch
    import transformers
    import trl

    clock, per_pass = [], per_pass or work.per_pass

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            clock.append(now())

        on_step_end = on_step_begin

    options = {"use_cpu": True, "bf16": has_bf16(), "activation_checkpointing": False, "optim": "adamw_torch_fused"}
    options |= {"per_device_train_batch_size": per_pass, "gradient_accumulation_steps": work.step // per_pass}
    options |= {"max_steps": 2, "learning_rate": 1e-6, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
    options |= {"logging_first_step": True, "max_length": None, **more}
    dtype = torch.bfloat16 if work.adapter and has_bf16() else torch.float32  # as raymill holds frozen weights
    load = partial(transformers.AutoModelForCausalLM.from_pretrained, MODEL, dtype=dtype, use_kernels=False)
    if work.records == "pairs":
        pairs = datasets.Dataset.from_json(str(setting.scratch / "pairs.jsonl"))
        trainer = trl.DPOTrainer(
            load(), load(), trl.DPOConfig(str(setting.scratch / "trl"), **options), train_dataset=pairs
        )
    else:
        rows = datasets.Dataset.from_list(json.loads((setting.scratch / "tokens.json").read_text()))
        adapter = peft.LoraConfig(r=RANK, lora_alpha=32, target_modules="all-linear") if work.adapter else None
        arguments = trl.SFTConfig(str(setting.scratch / "trl"), **options)
        trainer = trl.SFTTrainer(load(), arguments, train_dataset=rows, peft_config=adapter)
    trainer.add_callback(Clock)
    while True:
        trainer.train()
        yield Sample(clock[-1] - clock[-2], work.step, trainer.state.log_history[0]["loss"])


def limit(work: Work, setting: Setting) -> Iterator[Sample]:
    """The blocks' matrices on every token, and the head on the labels. An adapter needs no gradient of either."""
    import torch
    import transformers

    shape, rows = (
        transformers.AutoConfig.from_pretrained(MODEL),
        json.loads((setting.scratch / "tokens.json").read_text()),
    )
    width, keys = shape.hidden_size, shape.head_dim * shape.num_key_value_heads
    blocks = shape.num_hidden_layers * width * (2 * width + 2 * keys + 3 * shape.intermediate_size)
    tokens, labels = (
        sum(len(row["labels"]) - 1 for row in rows),
        sum(label >= 0 for row in rows for label in row["labels"]),
    )
    multiplications = (3 - work.adapter) * (tokens * blocks + labels * width * shape.vocab_size)
    return matmul_limit(multiplications, work.step, setting, torch.bfloat16 if has_bf16() else torch.float32)


def comparisons(device: str) -> Iterator[Comparison]:
    for name, work in WORK.items() if device == "cpu" else ():
        sides = {"raymill": partial(ours, work)}
        if work.records == "chats":
            sides["TRL, padding-free"] = partial(trl, work, padding_free=True)
            sides["TRL, one chat a pass"] = partial(trl, work, per_pass=1)
            sides["TRL, padding-free and compiled"] = partial(trl, work, padding_free=True, torch_compile=True)
            sides["limit"] = partial(limit, work)
        else:  # their lengths are so even that padding costs under 5%
            sides |= {"TRL": partial(trl, work), "TRL, compiled": partial(trl, work, torch_compile=True)}
        unit = "pairs" if work.records == "pairs" else "chats"
        yield Comparison(f"finetune-{name}", unit, sides, partial(prepare, work), tolerance=2e-2)
