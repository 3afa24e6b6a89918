"""SmolLM2 on data whose examples share a prompt, against TRL, in CPU time."""

import json
import random
import time
from collections.abc import Iterator
from functools import partial
from itertools import count
from typing import Any

from benchmarks.harness import Comparison, Sample, Setting
from benchmarks.rows.sft import MODEL, sentences

# Records in a step, and in one of TRL's passes. Each step is an epoch, so that both sides see the same records.
STEP, PASS = {"chats": 16, "pairs": 8}, {"chats": 4, "pairs": 2}


def has_bf16() -> bool:
    import torch

    return bool(torch.cpu._is_avx512_bf16_supported())


def write_records(setting: Setting) -> None:
    """Chats of 400 shared tokens and 100 of their own; pairs with prompts of 200 tokens and answers of 100."""
    import transformers

    tokenizer, draw, texts = transformers.AutoTokenizer.from_pretrained(MODEL), random.Random(0), sentences(setting)

    def turn(role: str, tokens: int) -> list[dict[str, str]]:
        ids = tokenizer.encode(" ".join(draw.choices(texts, k=60)))[: tokens - 5]  # the template adds five
        return [{"role": role, "content": tokenizer.decode(ids).strip()}]

    rules = turn("system", 400)
    chats = ({"prompt": rules + turn("user", 40), "completion": turn("assistant", 60)} for _ in range(STEP["chats"]))
    pairs = (
        {"prompt": turn("system", 40) + turn("user", 160)}
        | {side: turn("assistant", draw.randint(80, 120)) for side in ("chosen", "rejected")}
        for _ in range(STEP["pairs"])
    )
    for name, records in (("chats", chats), ("pairs", pairs)):
        (setting.scratch / f"{name}.jsonl").write_text("\n".join(map(json.dumps, records)))


def ours(kind: str, setting: Setting) -> Iterator[Sample]:
    """A step after a first one. For pairs, also computing the reference, as in a run of one epoch."""
    from unittest import mock

    import raymill.process
    from raymill.engine import reference

    raymill.process.claim()
    clock, once, referenced = [], [], reference.referenced

    class Clock(raymill.Callback):
        def on_step(self, run: Any) -> None:
            clock.append(time.process_time())

    def timed_reference(*arguments: Any) -> Any:
        began, job = time.process_time(), referenced(*arguments)
        once.append(time.process_time() - began)
        return job

    train = {"batch_size": STEP[kind] // (4 if kind == "chats" else 1), "max_steps": 2, "clip": 1.0, "lr": 1e-6}
    train |= {"precision": "bf16" if has_bf16() else "fp32", "checkpoint_every": 1000}
    config = {"recipe": "multipack" if kind == "chats" else "dpo", "model": {"name": MODEL}, "train": train}
    config["data"] = {"path": str(setting.scratch / f"{kind}.jsonl"), "max_length": 2048, "val_fraction": 0}
    for number in count():
        with mock.patch.object(reference, "referenced", timed_reference):
            summary = raymill.train(config, [f"output={setting.scratch / str(number)}"], callbacks=[Clock()])
        note = f"{summary['shared_tokens']:.0%} of the tokens shared, {summary['hardware']['precision']}"
        yield Sample(clock[-1] - clock[-2] + sum(once[-1:]), STEP[kind], note=note)


def trl(kind: str, setting: Setting) -> Iterator[Sample]:
    """With no recomputation, fused AdamW, and examples so even that padding costs under 5%."""
    import datasets
    import torch
    import transformers
    import trl

    clock = []

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            clock.append(time.process_time())

        on_step_end = on_step_begin

    options = {"use_cpu": True, "bf16": has_bf16(), "gradient_checkpointing": False, "optim": "adamw_torch_fused"}
    options |= {"per_device_train_batch_size": PASS[kind], "gradient_accumulation_steps": STEP[kind] // PASS[kind]}
    options |= {"max_steps": 1, "learning_rate": 1e-6, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
    load = partial(transformers.AutoModelForCausalLM.from_pretrained, MODEL, dtype=torch.float32, use_kernels=False)
    given = {"train_dataset": datasets.Dataset.from_json(str(setting.scratch / f"{kind}.jsonl")), "callbacks": [Clock]}
    if kind == "chats":
        trainer = trl.SFTTrainer(load(), trl.SFTConfig(str(setting.scratch / "trl"), **options), **given)
    else:
        trainer = trl.DPOTrainer(load(), load(), trl.DPOConfig(str(setting.scratch / "trl"), **options), **given)
    while True:
        trainer.train()
        yield Sample(clock[-1] - clock[-2], STEP[kind])


def comparisons(device: str) -> Iterator[Comparison]:
    for name, kind in (("shared-system-prompt", "chats"), ("shared-dpo", "pairs")) if device == "cpu" else ():
        yield Comparison(name, kind, {"raymill": partial(ours, kind), "TRL": partial(trl, kind)}, write_records)
