"""The research script's T5, and transformers' beam search."""

from collections.abc import Iterator

import numpy as np
import safetensors.torch
import tfrecord
import torch
import transformers

from benchmarks.harness import Sample, Setting, timed


class Transcriber(torch.nn.Module):
    def __init__(self, setting: Setting) -> None:
        super().__init__()
        transformers.logging.disable_progress_bar()
        self.t5 = transformers.T5ForConditionalGeneration.from_pretrained(setting.scratch / "model")
        front = safetensors.torch.load_file(setting.scratch / "model/frontend.safetensors")
        self.register_buffer("mean", front["mean"])
        self.register_buffer("std", front["std"])
        self.end_frame, self.positions = torch.nn.Parameter(front["end_frame"]), torch.nn.Parameter(front["positions"])

    def embed(self, frames: torch.Tensor) -> torch.Tensor:
        frames = (frames - self.mean) / self.std
        return torch.cat([frames, self.end_frame.expand(len(frames), 1, -1)], 1) + self.positions

    def forward(self, frames: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return self.t5(inputs_embeds=self.embed(frames), labels=labels, use_cache=False).loss


def batch(setting: Setting) -> tuple[torch.Tensor, torch.Tensor]:
    """Read once and kept on the device, so that the baselines never wait for data."""
    records = list(tfrecord.tfrecord_loader(str(setting.scratch / "batch.tfrecord"), None))
    power = np.stack([np.frombuffer(record["inputs_embeds"], "<f4").reshape(127, -1) for record in records])
    labels = torch.nn.utils.rnn.pad_sequence([torch.tensor(record["labels"]) for record in records], True, -100)
    return torch.tensor(np.log(power + 1e-6)).to(setting.device), labels.to(setting.device)


def training(setting: Setting, fused: bool, compiled: bool, steps: int) -> Iterator[Sample]:
    model, (frames, labels) = Transcriber(setting).to(setting.device), batch(setting)
    precision = torch.autocast(setting.device, torch.bfloat16, enabled=setting.device == "cuda")
    with torch.no_grad(), precision:
        check = model.eval()(frames, labels).item()
    optimizer = torch.optim.AdamW(model.train().parameters(), 1e-4, weight_decay=0, fused=fused or None)
    forward = torch.compile(model) if compiled else model

    def train(count: int) -> None:
        for _ in range(count):
            with precision:
                loss = forward(frames, labels)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

    train(1)
    note = f"{(labels < 0).float().mean():.0%} of label slots are padding"
    while True:
        yield Sample(timed(lambda: train(steps), setting.device)[0], steps * len(frames), check, note)


def generate(setting: Setting, segments: int, beams: int, tokens: int):
    """A call that returns each segment's tokens."""
    model, frames = Transcriber(setting).to(setting.device).eval(), batch(setting)[0][:segments]

    @torch.no_grad()
    def search() -> list[list[int]]:
        found = model.t5.generate(inputs_embeds=model.embed(frames), num_beams=beams, max_new_tokens=tokens)
        return [row[: row.index(0) + 1] if 0 in row else row for row in found[:, 1:].tolist()]

    return search
