"""multipack's baselines: the research script, and TRL."""

import io
import itertools
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
import torch
import transformers

from benchmarks.harness import Sample, Setting, timed

PACK = 1536


def utterances(corpus: Path) -> Iterator[tuple[list[int], str]]:
    with zipfile.ZipFile(corpus / "neucodec/en_us-train.zip") as archive:
        for row in pq.read_table(corpus / "data/en_us-train.parquet").to_pylist():
            yield (
                torch.load(io.BytesIO(archive.read(row["neucodec_path"])))["codes"].flatten().tolist(),
                row["sentence"],
            )


def examples(setting: Setting, space: str) -> list[dict[str, list[int]]]:
    tokenizer, made = transformers.AutoTokenizer.from_pretrained(setting.scratch / "model"), []
    for codes, sentence in utterances(setting.scratch / "corpus"):
        prompt = space.join(["<speech_start>", *(f"<speech_{code}>" for code in codes), "<speech_end>"]) + "\n"
        asked, answer = tokenizer(prompt).input_ids, tokenizer(sentence + tokenizer.eos_token).input_ids
        made.append({"input_ids": asked + answer, "labels": [-100] * len(asked) + answer})
    return made


def packs_in_file_order(items: list[dict[str, list[int]]]) -> list[list[dict[str, list[int]]]]:
    packs: list[list[dict[str, list[int]]]] = [[]]
    for item in items:
        if sum(len(member["input_ids"]) for member in [*packs[-1], item]) > PACK:
            packs.append([])
        packs[-1].append(item)
    return packs


def plain(setting: Setting, space: str, packs_per_step: int, steps: int) -> Iterator[Sample]:
    """Packs, padded to the longest, with a dense block mask, all logits, and unfused AdamW."""
    device, dtype = setting.device, torch.bfloat16 if setting.device == "cuda" else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(setting.scratch / "model", dtype=dtype).to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, weight_decay=0.01)
    packs = itertools.cycle(packs_in_file_order(examples(setting, space)))

    def step() -> tuple[int, float]:
        chosen = list(itertools.islice(packs, packs_per_step))
        width = max(sum(len(item["labels"]) for item in pack) for pack in chosen)
        ids, labels, positions = (torch.full((len(chosen), width), fill) for fill in (0, -100, 0))
        mask = torch.eye(width, dtype=torch.bool).repeat(len(chosen), 1, 1, 1)
        for row, pack in enumerate(chosen):
            at = 0
            for item in pack:
                span = slice(at, at := at + len(item["input_ids"]))
                ids[row, span], labels[row, span] = torch.tensor(item["input_ids"]), torch.tensor(item["labels"])
                positions[row, span] = torch.arange(len(item["labels"]))
                mask[row, 0, span, span] = torch.ones(len(item["labels"]), len(item["labels"])).tril().bool()
        inputs = {"input_ids": ids, "labels": labels, "position_ids": positions, "attention_mask": mask}
        loss = model(**{name: value.to(device) for name, value in inputs.items()}, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return sum(map(len, chosen)), loss.item()

    first_loss = step()[1]
    while True:
        seconds, counts = timed(lambda: [step()[0] for _ in range(steps)], device)
        yield Sample(seconds, sum(counts), None if space else first_loss)


def trl(setting: Setting, compiled: bool, packs_per_step: int, steps: int) -> Iterator[Sample]:
    """SFTTrainer on tokenized data with fused AdamW and no gradient checkpointing.

    Its packing needs flash attention, so it gets the same examples as a batch, which needs no padding here.
    """
    import datasets
    from trl import SFTConfig, SFTTrainer

    items, cuda = examples(setting, ""), setting.device == "cuda"
    batch = len(packs_in_file_order(items)[0]) * packs_per_step
    options = {"bf16": cuda, "use_cpu": not cuda, "torch_compile": compiled, "gradient_checkpointing": False}
    options |= {"learning_rate": 1e-5, "lr_scheduler_type": "constant", "weight_decay": 0.01, "max_grad_norm": 0}
    options |= {"save_strategy": "no", "logging_steps": 1, "report_to": [], "disable_tqdm": True, "max_length": PACK}
    clock: list[float] = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            timed(lambda: None, setting.device)  # waits for the device
            clock.append(time.perf_counter())

    trainer = SFTTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(setting.scratch / "model", dtype=torch.float32),
        SFTConfig(
            str(setting.scratch / "trl"),
            per_device_train_batch_size=batch,
            max_steps=steps + 1,
            optim="adamw_torch_fused",
            **options,
        ),
        train_dataset=datasets.Dataset.from_list(items),
        processing_class=transformers.AutoTokenizer.from_pretrained(setting.scratch / "model"),
        callbacks=[Clock],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    while True:
        trainer.train()
        yield Sample(clock[-1] - clock[-1 - steps], batch * steps, trainer.state.log_history[0]["loss"])
