"""Qwen3 at its real shapes on one GPU, on packed texts of skewed lengths, against TRL with Liger."""

import json
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

from benchmarks.harness import Comparison, Sample, Setting, steady, timed

PACK, STEPS, RANK = 2048, 8, 16
# Packs in a step, which is one pass on both sides, and whether an adapter is trained.
WORK = {"Qwen3-0.6B": (8, False), "Qwen3-8B": (4, True)}


def prepare(name: str, setting: Setting) -> None:
    from benchmarks.shapes import write_model, write_texts

    write_model(name, setting.scratch / "model", setting.device)
    write_texts(setting.scratch / "texts.jsonl", (2 * STEPS + 2) * WORK[name][0] * PACK, PACK)


def ours(name: str, setting: Setting) -> Iterator[Sample]:
    packs, adapts = WORK[name]
    lora = {"r": RANK, "dropout": 0.0, "targets": ["all-linear"]} if adapts else None
    config = {
        "recipe": "multipack",
        "data": {"path": str(setting.scratch / "texts.jsonl"), "max_length": PACK, "val_fraction": 0},
        "model": {"name": str(setting.scratch / "model"), "lora": lora},
        "train": {"batch_size": packs, "lr": 1e-5, "clip": 1.0},
    }
    while True:
        yield steady(config, STEPS, "tokens", setting)


def trl(name: str, liger: bool, setting: Setting) -> Iterator[Sample]:
    """SFTTrainer in bf16 with packing, no recomputation, fused AdamW, and the attention kernel that raymill uses."""
    import datasets
    import peft
    import torch
    import transformers
    from torch.nn.attention.varlen import varlen_attn
    from trl import SFTConfig, SFTTrainer

    packs, adapts = WORK[name]
    shared, layout = {"enable_gqa": True} if "enable_gqa" in varlen_attn.__kwdefaults__ else {}, {}

    def find_bounds(module: Any, arguments: Any, named: dict[str, Any]) -> None:
        starts = (named["position_ids"][0] == 0).nonzero()[:, 0]
        layout["bounds"] = torch.cat([starts, starts.new_tensor([named["position_ids"].shape[1]])]).int()

    def attend(module: Any, query: Any, key: Any, value: Any, mask: None, **_: Any) -> Any:
        heads, bounds = (part[0].transpose(0, 1).to(value.dtype) for part in (query, key, value)), layout["bounds"]
        return varlen_attn(*heads, bounds, bounds, PACK, PACK, window_size=(-1, 0), **shared)[None], None

    transformers.AttentionInterface.register("varlen", attend)
    folder, clock, counts = setting.scratch / "model", [], []
    dtype = torch.bfloat16 if adapts else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="varlen")
    model.model.register_forward_pre_hook(find_bounds, with_kwargs=True)
    model.model.embed_tokens.register_forward_pre_hook(lambda _, inputs: counts.append(inputs[0].numel()))

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, arguments: Any, state: Any, *_: Any, **__: Any) -> None:
            timed(lambda: None, setting.device if state.global_step % STEPS == 0 else "cpu")  # waits for the device
            clock.append(time.perf_counter())

    options = {
        "bf16": True,
        "use_cpu": setting.device == "cpu",
        "use_liger_kernel": liger,
        "gradient_checkpointing": False,
    }
    options |= {
        "packing": True,
        "padding_free": True,
        "max_length": PACK,
        "per_device_train_batch_size": packs,
        "max_steps": 2 * STEPS,
    }
    options |= {
        "learning_rate": 1e-5,
        "optim": "adamw_torch_fused",
        "logging_steps": 2 * STEPS,
        "logging_first_step": True,
    }
    options |= {"save_strategy": "no", "report_to": [], "disable_tqdm": True}
    texts = [json.loads(line) for line in (setting.scratch / "texts.jsonl").read_text().splitlines()]
    trainer = SFTTrainer(
        model,
        SFTConfig(str(setting.scratch / "trl"), **options),
        train_dataset=datasets.Dataset.from_list(texts),
        processing_class=transformers.AutoTokenizer.from_pretrained(folder),
        peft_config=peft.LoraConfig(r=RANK, lora_alpha=32, target_modules="all-linear") if adapts else None,
        callbacks=[Clock],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    first_loss = trainer.state.log_history[0]["loss"]
    while True:
        yield Sample(clock[-1] - clock[-1 - STEPS], sum(counts[-STEPS:]), first_loss)
        trainer.train()


def comparisons(device: str) -> Iterator[Comparison]:
    for name in WORK if device == "cuda" else ():
        sides = {"raymill": partial(ours, name), "TRL with Liger": partial(trl, name, True)}
        yield Comparison(name.lower(), "tokens", sides, partial(prepare, name), tolerance=2e-2)
