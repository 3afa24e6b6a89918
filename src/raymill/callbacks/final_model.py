"""What a finished run leaves: `model/` and summary.json."""

from typing import Any

import torch

from raymill import folders
from raymill.callbacks.mfu import mfu
from raymill.engine import hardware
from raymill.engine.callback import Callback
from raymill.engine.evaluation import Evaluation
from raymill.engine.model_state import model_of, model_state
from raymill.engine.run_state import Run
from raymill.errors import Diverged
from raymill.run import lock
from raymill.run.checkpoints import Checkpoint
from raymill.run.model_card import write_card


class FinalModel(Callback):
    def on_start(self, run: Run) -> None:
        run.callback_states()  # one that cannot be saved fails now
        if run.is_main:
            run.trainer.try_saving(run.assets)

    def on_end(self, run: Run) -> None:
        job, progress = run.job, run.progress
        step = (run.config.train.patience and not run.pruned and progress.best_step) or run.step
        checkpoint, learnt_little = Checkpoint.of(run.folder.checkpoints, step), 2 * progress.skipped_steps > run.step
        if learnt_little or step != run.step or run.trainer.sharded:
            run.save_and_wait()  # the weights are about to be read back, or the run to fail
        if learnt_little:
            raise Diverged(
                f"{progress.skipped_steps:,} of {run.step:,} steps were skipped, as their loss or gradient was "
                "not finite. Lower train.lr, or check the data"
            )
        if step != run.step:
            checkpoint.load_into(model_state(run.model))
        run.trainer.round_weights(job.recipe.saved_dtype(run.model))
        final = run.pruned or Evaluation({"val_examples": 0})
        if job.corpus.val and not run.pruned:
            final = run.evaluate(job.corpus.val, run.scoring)
            if step == run.step:
                run.log_evaluation(final, "final_")
        run.save_and_wait()
        if not run.is_main:
            return
        lock.check_still_owned(run.folder.location, job.owner)
        model = model_of(job.recipe, run.assets, checkpoint, run.trainer.dtype) if run.trainer.sharded else run.model
        with folders.writing(run.folder.model) as staging:
            summary = _summary(run, step, final, job.recipe.save(model.eval(), staging) or {})
            write_card(staging, job.config, summary)
        run.summary = run.folder.write_summary(summary)  # last, as it marks the run finished


def _summary(run: Run, step: int, final: Evaluation, saved: dict[str, Any]) -> dict[str, Any]:
    job, progress, trainer, device = run.job, run.progress, run.trainer, run.world.device
    seconds = progress.seconds
    return {
        "status": "pruned" if run.pruned else "stopped_early" if run.step < run.steps else "finished",
        "engine": run.host.engine,
        "recipe": job.config.recipe,
        "steps": progress.step,
        "examples": progress.examples,
        "tokens": progress.tokens,
        "train_seconds": progress.seconds,
        "eval_seconds": progress.eval_seconds,
        "tokens_per_second": progress.tokens / seconds,
        "mfu": mfu(job, trainer, (1 - trainer.shared_tokens) * progress.tokens / seconds),
        "shared_tokens": trainer.shared_tokens,
        "data_wait_share": progress.data_wait_seconds / seconds,
        "parameters": trainer.count_parameters(),
        "trained_parameters": sum(weight.numel() for weight in trainer.weights.values()),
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
            "workers": trainer.world.size,
            "precision": str(trainer.dtype).removeprefix("torch."),
            "micro_batch_size": run.micro_batch_size,
            "gradient_checkpointing": trainer.execution.gradient_checkpointing,
            "fsdp": trainer.sharded,
            **trainer.speed_ups(),
            "peak_gpu_bytes": torch.cuda.max_memory_allocated(device) if device.type == "cuda" else None,
        },
        "data_fingerprint": job.fingerprint,
        "validation_fingerprint": job.pins.get("validation_fingerprint"),
        "samples": final.samples,
        "previews": progress.previews,
    }
