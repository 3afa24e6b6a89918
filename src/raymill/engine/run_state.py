"""A run in progress, as one worker and its callbacks see it."""

import json
import re
import time
from contextlib import ExitStack
from dataclasses import asdict, fields
from typing import Any

import torch
from torch import Tensor, nn

from raymill import storage
from raymill.data.examples import Examples
from raymill.data.loading import Step
from raymill.engine import evaluation, reference, startup
from raymill.engine.callback import Report
from raymill.engine.checkpoint_writer import CheckpointWriter
from raymill.engine.execution import Fallback
from raymill.engine.job import Host, Job
from raymill.engine.optimizer import lr_factor
from raymill.engine.recipe import Batch, Scoring
from raymill.errors import Diverged, InputError, Interrupted, RaymillError, blame
from raymill.run.checkpoints import METRICS, STATE, Checkpoint
from raymill.run.folder import RunFolder
from raymill.run.metrics import MetricsLog
from raymill.run.progress import Progress

MOST_SKIPPED_IN_A_ROW = 10


class Run:
    """`step`, `steps`, `model`, `config`, `is_main`, `log`, `say` and `stop` are meant for any callback."""

    def __init__(self, job: Job, host: Host) -> None:
        self.job, self.host, self.world, self.config, self.steps = job, host, host.world, job.config, job.steps
        self.folder, self.assets = RunFolder(job.config.output), storage.local_folder(job.corpus.assets)
        self._execution_file = startup.ExecutionFile(job, self.world)
        self.trainer = startup.new_trainer(job, self.assets, self.world, self._execution_file)
        self.model: nn.Module = self.trainer.model
        self.is_main, self.scoring = self.world.is_main, job.recipe.scoring(self.assets)
        for notice in self.trainer.notices:
            self.say(notice)
        if job.recipe.needs_reference:
            self.say("the reference's log-probabilities are computed once, before the first step")
            self.job = reference.referenced(job, self.trainer)
        self.progress, self._log = self._resume()
        if self.is_main:
            self._execution_file.write(self.trainer.execution)
        self.clock = self.progress.seconds  # the training time so far, the same on all workers
        self.stopping = self.progress.stopped
        self.save_requested = False
        self.improved: float | None = None  # `train.best_metric`, if this step's evaluation is the best so far
        self.pruned: evaluation.Evaluation | None = None  # at the rung of a sweep that this trial did not pass
        self.summary: dict[str, Any] | None = None
        self.saved_step = self.step
        self._unread: list[tuple[dict[str, float], Tensor]] = []  # steps whose loss is still on the device
        self._rows: list[dict[str, float]] = []  # for metrics.csv
        self._writer, self.cleanup = CheckpointWriter(job, self.trainer), ExitStack()
        self.cleanup.callback(self._writer.close)
        self.after_saving, self.saving_cost = self._writer.then, self._writer.cost

    @property
    def step(self) -> int:
        """The updates done so far."""
        return self.progress.step

    @property
    def micro_batch_size(self) -> int:
        return self.trainer.execution.micro_batch_size

    @property
    def ends_epoch(self) -> bool:
        return self.step % self.job.plan.steps_per_epoch == 0

    def stop(self) -> None:
        """Ends the run after this step, on all workers, and `model/` is written. One worker's call is enough."""
        if not self.step:
            raise InputError("a callback cannot stop a run before its first step")
        self.stopping, self.progress.stopped = True, self.step < self.steps

    def say(self, notice: str | None) -> None:
        if notice and self.is_main:
            self.host.report(Report(self.steps, notices=[notice]))

    def log(self, values: dict[str, float]) -> None:
        """Adds numbers to this step's row of metrics.csv, and so to the trackers. The main worker's count."""
        if bad := [name for name in values if not re.fullmatch(r"[\w./@ -]+", str(name))]:
            raise InputError(f"run.log: {bad[0]!r} should be a name of letters, digits, spaces and _./@-")
        self._record(values)

    def _record(self, values: dict[str, float]) -> None:
        with blame("run.log: values should be numbers", TypeError, ValueError, RuntimeError):
            values = {str(name): value if type(value) is int else float(value) for name, value in values.items()}
        if row := self._unread[-1][0] if self._unread else self._rows[-1] if self._rows else None:
            row |= values
        elif self.is_main and self.step:
            self._log.amend_last(values)
            self.host.report(Report(self.steps, [{"step": self.step, **values}]))

    def call(self, hook: str, *arguments: Any) -> None:
        for callback in self.job.callbacks:
            getattr(callback, hook)(self, *arguments)

    def close(self) -> None:
        self.cleanup.close()

    def train_step(self, step: Step[Batch], began: float) -> bool:
        """Whether it was done. If not, the trainer has another `execution`, with which it is to be tried again."""
        progress, factor = self.progress, lr_factor(self.config.train, step.number, self.steps)
        try:
            outcome, self.improved = self.trainer.step(step, factor), None
        except Fallback as fallback:
            if self.is_main or not fallback.together:
                self._execution_file.write(fallback.execution)
            if self.world.size > 1 and not fallback.together:
                raise  # the others wait in a collective, so the driver starts all again
            self.trainer.fall_back(fallback)
            self.say(f"step {self.step + 1}: {fallback}")
            return False
        progress.step += 1
        progress.examples += step.examples
        progress.tokens += step.tokens
        progress.seconds += time.perf_counter() - began
        row = {"step": progress.step, "epoch": step.number // self.job.plan.steps_per_epoch + 1}
        row |= {"examples": progress.examples, "tokens": progress.tokens}
        self._unread.append((row | {"lr": factor * self.config.train.lr, "seconds": progress.seconds}, outcome))
        return True

    def read_losses(self) -> None:
        """Waits for the device. All workers must call it together, as it may end the run."""
        if not (unread := self._unread):
            return
        progress, began, self._unread = self.progress, time.perf_counter(), []
        outcomes = torch.stack([outcome for _, outcome in unread]).tolist()
        progress.seconds += time.perf_counter() - began
        unread[-1][0]["seconds"] = progress.seconds
        for (row, _), (loss, norm, skipped) in zip(unread, outcomes, strict=True):
            self._rows.append(row | {"train_loss": loss, "grad_norm": norm})
            progress.skipped_steps += int(skipped)
            progress.skipped_in_a_row = progress.skipped_in_a_row + 1 if skipped else 0
            if skipped and str(count := progress.skipped_steps).rstrip("0") == "1":  # the first, tenth, hundredth
                self.say(
                    f"WARNING: step {row['step']} was skipped: its loss or gradient is not finite ({count:,} so far)"
                )
            if progress.skipped_in_a_row >= MOST_SKIPPED_IN_A_ROW:
                self.publish(whole=True)
                raise Diverged(
                    f"the loss or its gradient was not finite in {MOST_SKIPPED_IN_A_ROW} steps in a row, up to step "
                    f"{row['step']}; none of them reached the weights. Lower train.lr, or check the data"
                )

    def publish(self, *previews: str, whole: bool = False) -> None:
        """Writes the new rows to metrics.csv, and reports them."""
        self.read_losses()
        self._writer.check()
        rows, self._rows = self._rows, []
        if self.is_main:
            self._log.add(rows)
            self._log.write(whole)
            self.host.report(Report(self.steps, rows, previews=list(previews)))

    def evaluate(self, examples: Examples, scoring: Scoring | None) -> evaluation.Evaluation:
        self.read_losses()
        try:
            result = evaluation.evaluate(self.trainer, examples, self.micro_batch_size, scoring)
        except InputError as error:
            raise self.leave(error) from error
        self.progress.eval_seconds += result.seconds
        return result

    def log_evaluation(self, result: evaluation.Evaluation, prefix: str = "") -> None:
        """Figures over other examples than the curve's get columns of their own, with this prefix."""
        curve = min(self.progress.eval_examples or 0, len(self.job.corpus.val or ()))
        prefix = "" if result.metrics["val_examples"] == curve else prefix
        self._record({prefix + name: value for name, value in result.metrics.items()})

    def save(self) -> None:
        """Starts to write a checkpoint of this step, unless there is one."""
        self.publish()
        if self.improved is not None:
            self.progress.best_step, self.progress.best_loss = self.step, self.improved
        if self.step != self.saved_step:
            self.progress.stopped = bool(self.world.maximum(self.progress.stopped)[0])
            state = {"progress": asdict(self.progress), "callbacks": self.callback_states()}
            self._writer.save(state | {"optimizer": self.trainer.optimizer.scalars()}, self._log.content())
        self.saved_step, self.save_requested = self.step, False

    def save_and_wait(self) -> None:
        """Leaves a complete checkpoint of this step, and metrics.csv up to it."""
        self.save()
        self._writer.wait()
        self.world.barrier()
        if self.is_main:
            self._writer.prune(self.progress.best_step)
            self._log.write(whole=True)

    def leave(self, problem: InputError | None) -> RaymillError:
        """Saves, and gives the error with which every worker ends: some worker's `problem`, or else an interruption."""
        self.save_and_wait()
        if problem := next(filter(None, self.world.gather(problem)), None):
            return InputError(f"{problem} (the run is saved at step {self.step})") if self.step else problem
        return Interrupted(f"stopped at step {self.step}; the same command goes on from there")

    def _named_callbacks(self) -> dict[str, Any]:
        names = [type(callback).__qualname__ for callback in self.job.callbacks]
        return {f"{name} {names[:at].count(name)}": self.job.callbacks[at] for at, name in enumerate(names)}

    def callback_states(self) -> dict[str, Any]:
        states = {name: state for name, callback in self._named_callbacks().items() if (state := callback.state_dict())}
        with blame("a callback's state_dict should hold JSON values", TypeError, ValueError):
            return dict(json.loads(json.dumps(states)))

    def _resume(self) -> tuple[Progress, MetricsLog]:
        found = None
        if self.is_main:
            found = self.folder.latest_checkpoint(self.say)
            self.folder.drop_checkpoints_after(found.step if found else 0)
            self.say(f"resuming from step {found.step}" if found else None)
        checkpoint: Checkpoint | None = self.world.gather(found)[0]
        if checkpoint is None:
            return Progress(), MetricsLog(self.folder.metrics, say=self.say)
        state = json.loads(checkpoint.read(STATE))
        self.trainer.optimizer.restore(state.get("optimizer"))
        checkpoint.load_into(self.trainer.state())
        for name, callback in self._named_callbacks().items():
            if name in state.get("callbacks", {}):
                callback.load_state_dict(state["callbacks"][name])
        log = MetricsLog(self.folder.metrics, checkpoint.read(METRICS) if self.is_main else b"", self.say)
        known = {field.name for field in fields(Progress)}  # format 1 may also have the micro-batch size here
        return Progress(**{name: value for name, value in state["progress"].items() if name in known}), log
