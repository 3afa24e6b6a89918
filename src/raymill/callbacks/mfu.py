"""Model FLOPs utilisation: the arithmetic that the model needs, as a share of what the GPUs could do."""

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from raymill.engine.job import Job
from raymill.engine.train_step import TrainStep

# Dense 16-bit TFLOP/s with fp32 sums, from NVIDIA's data sheets. The first name that a card's name holds counts.
_PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200 NVL": 835, "H200": 989, "A100": 312, "L40S": 362}
_PEAKS |= {"RTX 4090": 165, "Tesla T4": 65}


def flops_per_token(job: Job, trainer: TrainStep) -> float:
    """Counted in a forward pass. The backward pass takes as many for the inputs, and as many for trained weights."""
    examples, ids = job.corpus.train, job.plan.rows(0)[0]
    ids = ids[np.argsort(-examples.lengths_of(ids), kind="stable")]
    with trainer.evaluating(), FlopCounterMode(display=False) as counter:
        trainer.forward(examples.collate(examples.read(ids, 0)))
    inner = [weight for block in job.recipe.blocks(trainer.model) for weight in block.parameters()]
    trained = sum(w.numel() for w in inner if w.requires_grad) / sum(w.numel() for w in inner) if inner else 1
    return counter.get_total_flops() * (2 + trained) / int(examples.lengths_of(ids).sum())


def mfu(job: Job, trainer: TrainStep, tokens_per_second: float) -> float | None:
    device = trainer.world.device
    if device.type != "cuda" or trainer.dtype == torch.float32 or trainer.sharded:
        return None
    peak = next((rate for name, rate in _PEAKS.items() if name in torch.cuda.get_device_name(device)), None)
    return peak and flops_per_token(job, trainer) * tokens_per_second / (peak * 1e12 * trainer.world.size)
