"""gpt's baselines: a character model with nanoGPT's settings for a CPU, and a plain loop over a transformers model."""

import itertools
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from benchmarks.harness import Sample, Setting, timed

LAYERS, HEADS, WIDTH, CONTEXT, BATCH, STEPS, WARMUP = 4, 4, 128, 64, 12, 2000, 100


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH, bias=False)
        self.qkv, self.mix = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH, bias=False)
        widen, narrow = nn.Linear(WIDTH, 4 * WIDTH, bias=False), nn.Linear(4 * WIDTH, WIDTH, bias=False)
        self.feed_forward = nn.Sequential(nn.LayerNorm(WIDTH, bias=False), widen, nn.GELU(), narrow)
        for layer in (self.qkv, widen):
            nn.init.normal_(layer.weight, std=0.02)
        for layer in (self.mix, narrow):
            nn.init.normal_(layer.weight, std=0.02 / math.sqrt(2 * LAYERS))

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(self.norm(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.mix(nn.functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


class CharacterModel(nn.Module):
    def __init__(self, characters: int) -> None:
        super().__init__()
        self.tokens = nn.Parameter(0.02 * torch.randn(characters, WIDTH))
        self.positions = nn.Parameter(0.02 * torch.randn(CONTEXT, WIDTH))
        self.body = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH, bias=False))

    def forward(self, windows: Tensor) -> Tensor:
        hidden = self.body(nn.functional.embedding(windows[:, :-1], self.tokens) + self.positions)
        return nn.functional.cross_entropy((hidden @ self.tokens.T).flatten(0, 1), windows[:, 1:].flatten())


def _rate(step: int) -> float:
    if step < WARMUP:
        return (step + 1) / (WARMUP + 1)
    return 0.1 + 0.45 * (1 + math.cos(math.pi * (step - WARMUP) / (STEPS - WARMUP)))


def _train(model: nn.Module, windows: Tensor) -> None:
    weights = list(model.parameters())
    groups = [
        {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": 0.1},
        {"params": [weight for weight in weights if weight.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, 1e-3, (0.9, 0.99))
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, _rate)
    for _ in range(STEPS):
        model(windows[torch.randint(len(windows), (BATCH,))]).backward()
        nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


def nanogpt(text: Path, compiled: bool) -> Iterator[Sample]:
    """All of its steps, compilation left out. If it ends above the target, it would need longer still."""
    characters, ids = np.unique(np.frombuffer(text.read_bytes(), np.uint8), return_inverse=True)
    train, val = torch.from_numpy(ids).tensor_split([int(0.9 * len(ids))])
    windows = train.unfold(0, CONTEXT + 1, 1)
    for seed in itertools.count():
        torch.manual_seed(seed)
        model = CharacterModel(len(characters))
        run = torch.compile(model) if compiled else model
        run(windows[torch.arange(BATCH)]).backward()
        model.zero_grad()
        seconds, _ = timed(lambda run=run: _train(run, windows))
        with torch.no_grad():
            bits = model(val.unfold(0, CONTEXT + 1, CONTEXT)).item() / math.log(2)
        size = sum(weight.numel() for weight in model.parameters())
        yield Sample(seconds, note=f"{bits:.3f} bits a byte in {seconds:.1f} s, {size:,} parameters")


def plain(setting: Setting, compiled: bool) -> Iterator[Sample]:
    """The same model on the same batches. Compiled, it also has the fused optimizer."""
    device, batches = setting.device, torch.from_numpy(np.load(setting.scratch / "batches.npy")).long()
    model = transformers.AutoModelForCausalLM.from_pretrained(setting.scratch / "start/model").to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=1e-3, fused=compiled)
    run = torch.compile(model) if compiled else model

    def step(windows: Tensor) -> float:
        windows = windows.to(device)
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            logits = run(input_ids=windows[:, :-1], use_cache=False).logits
            loss = nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    first_loss = step(batches[0])
    while True:
        yield Sample(timed(lambda: [step(batch) for batch in batches[1:]], device)[0], len(batches) - 1, first_loss)
