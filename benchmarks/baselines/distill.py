"""Distillation as a plain PyTorch script does it: padded rows, a dense mask, and torch's `TransformerEncoder`."""

import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

type Padded = tuple[np.ndarray, np.ndarray, np.ndarray]  # student ids, mask and targets


class Student(nn.Module):
    def __init__(self, vocab: int, width: int, hidden=256, heads=8, feed_forward=768, layers=4, dropout=0.1) -> None:
        super().__init__()
        self.token_embedding = nn.Embedding(vocab, hidden)
        self.position_embedding = nn.Embedding(256, hidden)
        self.type_embedding = nn.Embedding(2, hidden)
        layer = nn.TransformerEncoderLayer(
            hidden, heads, feed_forward, dropout, "gelu", batch_first=True, norm_first=True
        )
        self.encoder = nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)
        self.norm = nn.LayerNorm(hidden)
        self.projection = nn.Linear(hidden, width)

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        positions = torch.arange(ids.shape[1], device=ids.device)
        states = self.token_embedding(ids) + self.position_embedding(positions) + self.type_embedding(ids * 0)
        return self.projection(self.norm(self.encoder(states, src_key_padding_mask=mask == 0)))


def loss_of(model: Student, ids: Tensor, mask: Tensor, targets: Tensor) -> Tensor:
    vectors = model(ids, mask).float()
    errors = (vectors - targets).square().mean(-1) + 0.1 * (1 - torch.cosine_similarity(vectors, targets, -1))
    return (errors * mask).sum() / mask.sum()


def batches(data: Path, size: int, trimmed: bool) -> Iterator[Padded]:
    """Shard by shard, in shuffled rows. They are as wide as their shard, unless trimmed to the batch's longest."""
    random, token_map = np.random.default_rng(0), np.load(data / "token_id_map.npy")
    shards = json.loads((data / "dataset.json").read_text())["shards"]
    while True:
        for shard in random.permutation(shards):
            with np.load(data / shard["file"]) as stored:
                arrays = token_map[stored["original_input_ids"]], stored["attention_mask"], stored["teacher"]
            order = random.permutation(shard["samples"])
            for rows in np.split(order[: len(order) // size * size], len(order) // size):
                width = arrays[1][rows].sum(1).max() if trimmed else None
                yield tuple(array[rows, :width] for array in arrays)


def stepper(model: Student, device: str, fused: bool, compiled: bool) -> Callable[[Padded], float]:
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4, weight_decay=0.01, fused=fused or None)
    loss_function = torch.compile(loss_of, dynamic=True) if compiled else loss_of

    def step(batch: Padded) -> float:
        ids, mask, targets = (torch.from_numpy(array).to(device) for array in batch)
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = loss_function(model, ids, mask, targets.float())
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.item()

    return step


def prepare(teacher: Path, vocab: Path, corpus: Path, output: Path) -> None:
    """Batches of 16 in file order, on all cores, to uncompressed shards of 256."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime
    from tokenizers import BertWordPieceTokenizer

    session, tokenizer = onnxruntime.InferenceSession(teacher), BertWordPieceTokenizer(str(vocab))
    texts = corpus.read_text(encoding="utf-8").splitlines()
    rows = [encoding.ids for encoding in tokenizer.encode_batch(texts)]
    output.mkdir()
    for number, start in enumerate(range(0, len(rows), 256)):
        shard = rows[start : start + 256]
        ids = np.zeros((len(shard), max(map(len, shard))), np.int64)
        mask, targets = np.zeros_like(ids), None
        for slot, row in enumerate(shard):
            ids[slot, : len(row)], mask[slot, : len(row)] = row, 1
        for at in range(0, len(shard), 16):
            part = np.s_[at : at + 16, : max(map(len, shard[at : at + 16]))]
            given = {"input_ids": ids[part], "attention_mask": mask[part], "token_type_ids": ids[part] * 0}
            vectors = session.run(None, given)[0]
            if targets is None:
                targets = np.zeros((*ids.shape, vectors.shape[-1]), np.float16)
            targets[part] = vectors * mask[part][..., None].astype(np.float32)
        np.savez(output / f"shard-{number:05d}.npz", original_input_ids=ids, attention_mask=mask, teacher=targets)
    with open(output / "manifest.jsonl", "w", encoding="utf-8") as file:
        for sample, (text, row) in enumerate(zip(texts, rows, strict=True)):
            print(json.dumps({"sample": sample, "text": text, "tokens": len(row)}), file=file)
