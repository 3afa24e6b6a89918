"""When a checkpoint is written, and when a run stops early."""

from raymill.engine.callback import Callback
from raymill.engine.run_state import Run

CHECKPOINT_SECONDS = 600


class Checkpoints(Callback):
    def on_start(self, run: Run) -> None:
        self._saved_at = run.clock

    def on_step(self, run: Run) -> None:
        every = run.config.train.checkpoint_every
        due = run.step % every == 0 if every else run.ends_epoch or run.clock > self._saved_at + CHECKPOINT_SECONDS
        if (due or run.save_requested) and run.step < run.steps:
            run.save()
            self._saved_at = run.clock


class LastCheckpoint(Callback):
    def on_end(self, run: Run) -> None:
        run.save()


class EarlyStopping(Callback):
    """`train.patience`. Each best step gets a checkpoint, as its weights may become the result."""

    def on_start(self, run: Run) -> None:
        run.stopping |= run.progress.evaluations_without_gain >= (run.config.train.patience or float("inf"))

    def on_evaluate(self, run: Run, metrics: dict[str, float]) -> None:
        gained = run.improved is not None
        run.progress.evaluations_without_gain = 0 if gained else run.progress.evaluations_without_gain + 1
        run.save_requested |= gained and bool(run.config.train.patience)
        self.on_start(run)
