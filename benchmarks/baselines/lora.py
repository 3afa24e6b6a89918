"""lora's baselines: peft under transformers' Trainer, as the research script has it and with its speed options."""

import math
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import peft
import torch
import transformers

from benchmarks.harness import Sample, Setting, timed

BLOCK = 384


class Clock(transformers.TrainerCallback):
    """Notes the end of each step, and stops a run that has used its `seconds` after the first."""

    def __init__(self, device: str, seconds: float = math.inf) -> None:
        self.device, self.seconds, self.times = device, seconds, list[float]()

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.times.clear()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        timed(lambda: None, self.device)  # waits for the device
        self.times.append(time.perf_counter())
        control.should_training_stop |= self.times[-1] - self.times[0] >= self.seconds


def _trainer(setting: Setting, name: str, blocks: Any, clock: Clock, mode: str, **options: Any) -> Any:
    lm = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_cache=False)
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=32, lora_dropout=0.1, fan_in_fan_out=True)
    cuda = setting.device == "cuda"
    options |= {"bf16": cuda, "use_cpu": not cuda, "weight_decay": 0.01, "lr_scheduler_type": "constant"}
    options |= {"gradient_checkpointing": mode == "checkpointing", "torch_compile": mode == "compiled"}
    options |= {"optim": "adamw_torch_fused" if mode == "compiled" else "adamw_torch", "dataloader_drop_last": True}
    options |= {"save_strategy": "no", "logging_strategy": "no", "report_to": [], "disable_tqdm": True}
    trainer = transformers.Trainer(
        peft.get_peft_model(lm, adapter),
        transformers.TrainingArguments(str(setting.scratch / "trainer"), **options),
        train_dataset=[{"input_ids": block, "labels": block} for block in blocks.tolist()],
        callbacks=[clock],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


@torch.no_grad()
def _summed_loss(model: Any, blocks: Any) -> float:
    model.eval()
    rows = (torch.as_tensor(block, dtype=torch.long, device=model.device)[None] for block in blocks)
    return sum(model(input_ids=row, labels=row).loss.item() * (row.numel() - 1) for row in rows)


def step(setting: Setting, mode: str) -> Iterator[Sample]:
    batches, clock = np.load(setting.scratch / "batches.npy"), Clock(setting.device)
    options = {"per_device_train_batch_size": batches.shape[1], "max_steps": len(batches), "learning_rate": 2e-5}
    trainer = _trainer(setting, str(setting.scratch / "model"), batches.reshape(-1, BLOCK), clock, mode, **options)
    first_loss = _summed_loss(trainer.model, batches[0]) / batches[0, :, 1:].size
    while True:
        trainer.train()
        yield Sample(clock.times[-1] - clock.times[0], len(batches) - 1, first_loss)


def events(setting: Setting, name: str, songs: list[str], batch: int, rate: float, seconds: float) -> Iterator[Sample]:
    """Trains on the first song for that long, compiled and with the model's own tokens, and scores the second."""
    tokenizer, clock = transformers.AutoTokenizer.from_pretrained(name), Clock(setting.device, seconds)
    train, val = (
        tokenizer(tokenizer.eos_token + song + tokenizer.eos_token, verbose=False).input_ids for song in songs
    )
    blocks = np.array(train[: len(train) // BLOCK * BLOCK]).reshape(-1, BLOCK)
    options = {"per_device_train_batch_size": batch, "max_steps": 10**6, "learning_rate": rate}
    trainer = _trainer(setting, name, blocks, clock, "compiled", **options)
    start = {key: weight.detach().clone() for key, weight in trainer.model.named_parameters() if weight.requires_grad}
    while True:
        trainer.model.load_state_dict(start, strict=False)
        trainer.optimizer = None
        trainer.train()
        loss = _summed_loss(trainer.model, [val[at : at + BLOCK] for at in range(0, len(val) - 1, BLOCK - 1)])
        took, tokens = clock.times[-1] - clock.times[0], (len(clock.times) - 1) * batch * BLOCK
        note = f"{loss / math.log(2) / len(songs[1].encode()):.3f} bits a byte after {took:.0f} s"
        yield Sample(took, tokens * len(songs[0].split()) / len(train), note=note)
