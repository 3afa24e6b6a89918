"""What a finished run leaves: `model/` and summary.json."""

import math
import platform
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from torch import nn

from raymill import folders, storage
from raymill.engine import hardware, ownership, run_folder
from raymill.engine.checkpoints import Checkpoint
from raymill.engine.evaluation import Evaluation
from raymill.engine.job import Job
from raymill.engine.learner import Learner, model_state, seed_torch
from raymill.engine.progress import Progress
from raymill.engine.recipe import Recipe
from raymill.engine.run_folder import RunFolder
from raymill.engine.utilisation import mfu

_PACKAGES = ("raymill", "torch", "transformers", "peft", "ray")


def versions() -> dict[str, str]:
    found = {name: package.version for name in _PACKAGES for package in metadata.distributions(name=name)}
    return {"raymill": "unknown", "python": platform.python_version()} | found


def write_summary(folder: RunFolder, values: dict[str, Any]) -> dict[str, Any]:
    # JSON has no NaN.
    known = {key: None if isinstance(item, float) and not math.isfinite(item) else item for key, item in values.items()}
    summary = known | {"format": run_folder.FORMAT, "versions": versions()}
    storage.write_json(folder.summary, summary)
    return summary


def load_weights(model: nn.Module, checkpoint: Checkpoint) -> None:
    checkpoint.load_into(model_state(model))


def model_of(recipe: Recipe[Any, Any], assets: Path, checkpoint: Checkpoint) -> nn.Module:
    """The whole model of a checkpoint, on the CPU."""
    seed_torch(recipe.config.seed, 0)
    model: nn.Module = recipe.build(assets, torch.float32)
    load_weights(model, checkpoint)
    return model


def deliver(
    job: Job,
    learner: Learner,
    progress: Progress,
    final: Evaluation,
    step: int,
    micro_batch_size: int,
    facts: dict[str, Any],
) -> dict[str, Any]:
    """Saves the weights of `step`, which the learner holds. The summary comes last, as it marks the run finished."""
    folder, model, device = RunFolder(job.config.output), learner.model, learner.team.device
    ownership.check_still_owned(folder.location, job.owner)
    if learner.sharded:
        model = model_of(job.recipe, storage.local_folder(job.corpus.assets), Checkpoint.of(folder.checkpoints, step))
    with folders.writing(folder.model) as staging:
        saved = job.recipe.save(model.eval(), staging) or {}
    summary = facts | {
        "recipe": job.config.recipe,
        "steps": progress.step,
        "examples": progress.examples,
        "tokens": progress.tokens,
        "train_seconds": progress.seconds,
        "eval_seconds": progress.eval_seconds,
        "tokens_per_second": progress.tokens / progress.seconds,
        "mfu": mfu(job, learner, progress.tokens / progress.seconds),
        "data_wait_share": progress.data_wait_seconds / progress.seconds,
        "parameters": sum(weight.numel() for weight in learner.model.parameters()),
        "trained_parameters": sum(weight.numel() for weight in learner.weights.values()),
        "train_examples": len(job.corpus.train),
        "pack_fill": job.plan.fill,
        "skipped_records": job.skipped_records,
        "skipped_steps": progress.skipped_steps,
        "weights": "best" if job.config.train.patience and step == progress.best_step else "last",
        "weights_step": step,
        "weights_epoch": -(-step // job.plan.steps_per_epoch),
        **final.metrics,
        **saved,
        "hardware": {
            "device": hardware.describe(device),
            "workers": learner.team.size,
            "precision": str(learner.dtype).removeprefix("torch."),
            "micro_batch_size": micro_batch_size,
            **learner.speed_ups(),
            "peak_gpu_bytes": torch.cuda.max_memory_allocated(device) if device.type == "cuda" else None,
        },
        "data_fingerprint": job.fingerprint,
        "validation_fingerprint": job.pins.get("validation_fingerprint"),
        "samples": final.samples,
        "previews": progress.previews,
    }
    return write_summary(folder, summary)
