"""Simulated GPU figures: raymill's own step on fake CUDA tensors, against the planner and plain transformers.

python -m benchmarks.simulated [NAME...]
"""

from benchmarks import fake_cuda  # isort: skip

import sys
import tempfile
import weakref
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import peft
import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn
from torch.distributed import device_mesh
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._pytree import tree_leaves

from benchmarks.shapes import write_model, write_texts
from raymill.api.indexing import index
from raymill.api.loading import load_recipe
from raymill.engine import distributed, memory
from raymill.engine.distributed import World
from raymill.engine.execution import Execution
from raymill.engine.job import Job
from raymill.engine.planner import CONTEXT_BYTES, GIB, Planner
from raymill.engine.recipe import Batch
from raymill.engine.tracing import Meter
from raymill.engine.train_step import TrainStep
from raymill.ops import simulation

CUDA, PACK = torch.device("cuda", 0), 2048
LORA = {"lora": {"r": 16, "dropout": 0.0, "targets": ["all-linear"]}}
# The model, its keys, the optimizer, packs a step, workers, and each card's GB.
CASES = {
    "Qwen3-0.6B in full": ("Qwen3-0.6B", {}, "adamw", 8, 1, 80),
    "Qwen3-8B LoRA": ("Qwen3-8B", LORA, "adamw", 2, 1, 80),
    "Qwen3-8B LoRA, small card": ("Qwen3-8B", LORA, "adamw", 1, 1, 24),
    "Qwen3-8B LoRA, nf4": ("Qwen3-8B", LORA | {"quantize": "nf4"}, "adamw", 1, 1, 10),
    "Mistral-7B in full, adamw8bit": ("Mistral-7B", {}, "adamw8bit", 8, 1, 80),
    "Llama-70B LoRA": ("Llama-70B", LORA, "adamw", 64, 8, 80),
}


def on_fake_cuda(model: nn.Module) -> nn.Module:
    distributed.replace_tensors(model, lambda old, dtype: torch.empty(old.shape, dtype=dtype, device=CUDA))
    return model


class FusedNorm(torch.autograd.Function):
    """CUDA has one kernel each way for RMS norm, which fake tensors would take apart."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, shape: Any, weight: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(values, weight)
        return values.contiguous() * weight

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        values, weight = ctx.saved_tensors
        return grad.contiguous() * values, None, grad.flatten(0, -2).sum(0) if weight.requires_grad else None, None


class Usage(Meter):
    """It keeps its own books, of the device's storages alone, and follows those that FSDP empties and fills."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device, self._sizes, self._now, self.most = device, dict[int, int](), 0, 0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # its shards come by in their own operations
        result = super().__torch_dispatch__(operation, types, args, kwargs)
        for leaf in tree_leaves(result):
            if torch.is_tensor(leaf) and leaf.device == self._device:
                self.note(leaf.untyped_storage())
        return result

    def note(self, storage: torch.UntypedStorage) -> None:
        if id(storage) not in self._sizes:
            weakref.finalize(storage, self._forget, id(storage))
        self._now += storage.nbytes() - self._sizes.get(id(storage), 0)
        self._sizes[id(storage)], self.most = storage.nbytes(), max(self.most, self._now)

    def _forget(self, key: int) -> None:
        self._now -= self._sizes.pop(key)


def ours(job: Job, execution: Execution, passes: int) -> Usage:
    """The passes of one step on one worker, with the weights and the optimizer's state counted in."""
    examples, workers, assets = job.corpus.train, job.config.scale.workers, Path(job.corpus.assets)
    row = examples.read(memory.heaviest_row(examples), 0)
    arrays = examples.collate([example for example in row for _ in range(execution.micro_batch_size)])
    with torch.device("meta"):
        model = job.recipe.build(assets, torch.bfloat16)
    # FSDP needs CUDA's streams, so it runs on fake CPU tensors that take the GPU's paths, with made-up peers.
    device = torch.device("cpu") if execution.sharded else CUDA
    usage, resize, batch = Usage(device), torch.UntypedStorage.resize_, Batch(arrays, device)
    stack = ExitStack()
    if execution.sharded:
        dist.init_process_group("fake", rank=0, world_size=workers, store=FakeStore())
        mesh = device_mesh.init_device_mesh("cpu", (workers,))  # which reads values
        stack.enter_context(mock.patch.object(device_mesh, "init_device_mesh", return_value=mesh))
    world = World(torch.device("cpu"), execution.sharded)
    world.device, world.gather = device, lambda value: [value]

    class Simulated(TrainStep):
        def _load(self, assets: Path) -> nn.Module:
            if not execution.sharded:
                return on_fake_cuda(model)
            distributed.shard(model, job.recipe.blocks(model), world, self.dtype)
            return model

    with stack:
        stack.enter_context(simulation.as_on_gpu() if execution.sharded else nullcontext())
        stack.enter_context(mock.patch.object(nn.functional, "rms_norm", FusedNorm.apply))
        stack.enter_context(mock.patch.object(torch.UntypedStorage, "resize_", lambda s, n: usage.note(resize(s, n))))
        for context in (fake_cuda.h100(), usage):
            stack.enter_context(context)
        for name, array in arrays.items():
            batch.moved[name] = torch.empty(array.shape, dtype=torch.int64, device=device)
        trainer = Simulated(job.recipe, assets, world, replace(execution, compile=False, cuda_graphs=False))
        usage.traffic = usage.operations = 0
        trainer._passes(passes, [batch] * passes, 1.0)
    return usage


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: None, **_: Any
) -> tuple[Tensor, None]:
    """The same kernel as raymill's."""
    from torch.nn.attention.varlen import varlen_attn

    bounds, heads = torch.zeros(2, dtype=torch.int32, device=CUDA), (query.to(value.dtype), key.to(value.dtype), value)
    flat = (part.squeeze(0).transpose(0, 1) for part in heads)
    return varlen_attn(*flat, bounds, bounds, PACK, PACK, window_size=(-1, 0), enable_gqa=True)[None], None


def plain(job: Job, tokens: int) -> Meter:
    """transformers and peft, without padding, at the same precision."""
    transformers.AttentionInterface.register("flat", _attention)
    architecture, lora = transformers.AutoConfig.from_pretrained(job.config.model.name), job.config.model.lora
    with torch.device("meta"):
        dtype = torch.bfloat16 if lora else torch.float32
        model = transformers.AutoModelForCausalLM.from_config(architecture, dtype=dtype, attn_implementation="flat")
        model = peft.get_peft_model(model, peft.LoraConfig(r=lora.r, target_modules="all-linear")) if lora else model
    with fake_cuda.h100(), Meter() as meter:
        ids = torch.zeros(1, tokens, dtype=torch.int64, device=CUDA)
        with torch.autocast("cuda", torch.bfloat16):
            loss = on_fake_cuda(model)(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
    return meter


def simulate(name: str, folder: Path) -> dict[str, Any]:
    model, keys, optimizer, packs, workers, card = CASES[name]
    config = {
        "recipe": "multipack",
        "output": str(folder / "run"),
        "data": {
            "path": str(write_texts(folder / "texts.jsonl", 200_000, PACK)),
            "max_length": PACK,
            "val_fraction": 0,
        },
        "model": {"name": str(write_model(model, folder / "model"))} | keys,
        "train": {"batch_size": packs, "optimizer": optimizer},
        "scale": {"workers": workers},
    }
    job, _ = index(load_recipe(config), str(folder / "cache"))
    plan = Planner(job, workers).plan(card * GIB - CONTEXT_BYTES)
    rows = plan.execution.micro_batch_size
    meter = ours(job, plan.execution, min(2, -(-packs // (workers * rows))))
    result = {"card": f"{workers} × {card} GB", "plan": plan.execution, "planned": plan.peak, "traced": meter.most}
    if rows == packs and not plan.execution.gradient_checkpointing:
        result |= {"traffic": meter.traffic, "plain": plain(job, packs * (PACK - 1)).traffic}
    return result


def main() -> None:
    print("| Work | Cards | Plan | Planned | Traced | Other traffic | Of plain's |\n" + "|---" * 7 + "|")
    for name in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as folder:
            found = simulate(name, Path(folder))
        cells = [name, found["card"], found["plan"], *(f"{found[key] / GIB:.1f} GiB" for key in ("planned", "traced"))]
        cells += (
            [f"{found['traffic'] / 1e9:.0f} GB", f"{found['traffic'] / found['plain']:.2f}"]
            if "plain" in found
            else ["", ""]
        )
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
