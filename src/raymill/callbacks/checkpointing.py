"""When a checkpoint is written, and when a run stops early."""

from raymill.engine.callback import Callback
from raymill.engine.run_state import Run

_SHARE_OF_TRAINING = 0.02  # what checkpoints may cost by default
_LEAST_SECONDS_APART = 60
_FREE_SECONDS = 10  # of their cost, so that a short run saves at every epoch's end


class Checkpoints(Callback):
    def on_start(self, run: Run) -> None:
        self._began = self._saved_at = run.clock
        self._apart: float = _LEAST_SECONDS_APART

    def _is_due(self, run: Run) -> bool:
        if every := run.config.train.checkpoint_every:
            return run.step % every == 0
        if not (run.ends_epoch or run.clock > self._saved_at + self._apart):
            return False
        latest, total = run.world.maximum(*run.saving_cost())
        self._apart = max(_LEAST_SECONDS_APART, latest / _SHARE_OF_TRAINING)
        affordable = total < _FREE_SECONDS + _SHARE_OF_TRAINING * (run.clock - self._began)
        return (run.ends_epoch and affordable) or run.clock > self._saved_at + self._apart

    def on_step(self, run: Run) -> None:
        if run.step < run.steps and (self._is_due(run) or run.save_requested):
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
