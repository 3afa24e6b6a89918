"""The training loop, for all recipes and both engines. Every worker runs it."""

import json
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from raymill import storage
from raymill.data.loading import Loaded, Loader, Step, Stream
from raymill.engine import compiling, delivery, hardware, memory, ownership
from raymill.engine.checkpoints import METRICS, STATE, Checkpoint
from raymill.engine.evaluation import Evaluation, at_rung, evaluate, periodic_count, try_evaluating
from raymill.engine.job import Host, Job
from raymill.engine.learner import Learner
from raymill.engine.metrics import MetricsLog
from raymill.engine.profiling import profiled
from raymill.engine.progress import Progress
from raymill.engine.recipe import Batch
from raymill.engine.report import Report
from raymill.engine.run_folder import RunFolder
from raymill.engine.saver import Saver
from raymill.engine.schedule import rate_factor
from raymill.engine.staging import ahead
from raymill.errors import Diverged, InputError, Interrupted, RaymillError

CHECKPOINT_SECONDS = 600
MOST_SKIPPED_IN_A_ROW = 10
# Reading a loss waits for the device, so it is done by the clock and not each step.
_LOG_SECONDS = 0.5


def run(job: Job, host: Host) -> dict[str, Any] | None:
    """Trains to the end, from the latest checkpoint if there is one. The first worker returns the summary."""
    ownership.check_visible(job.config.output, job.owner)
    with memory.explained(job.config):
        loop = _Loop(job, host)
        with closing(loop.saver):
            loop.train()
            return loop.finish()


class _Loop:
    def __init__(self, job: Job, host: Host) -> None:
        self.job, self.host, self.team, self.settings = job, host, host.team, job.config.train
        self.folder = RunFolder(job.config.output)
        assets = storage.local_folder(job.corpus.assets)
        self.learner = Learner(job.recipe, assets, self.team)
        self.scoring = job.recipe.scoring(assets)
        self.saver = Saver(job, self.learner)
        self._say(self.learner.notice)
        self.progress, self.log = self._resume()
        self.micro_batch_size = self._choose_micro_batch_size()
        self.began_at = self.progress.step
        self.saved_step, self.saved_at = self.progress.step, time.monotonic()
        self.unlogged: list[tuple[dict[str, float], Tensor]] = []
        self.logged_at = self.clock = 0.0
        self.rungs = job.rungs.at_steps(job.steps) if job.rungs else {}
        self.pruned: Evaluation | None = None  # the evaluation at the rung that this trial did not pass
        self.eval_every = self.settings.eval_every or job.recipe.eval_every or job.plan.steps_per_epoch
        tokens_per_step = job.corpus.train.lengths.sum() / job.plan.rows_per_epoch * self.settings.batch_size
        self.periodic = None
        if val := job.corpus.val:
            # Kept with the run, so that its curve stays over one set of examples.
            self.progress.eval_examples = self.progress.eval_examples or periodic_count(
                val, self.eval_every * tokens_per_step, bool(self.settings.patience)
            )
            self.periodic = val.sample(self.progress.eval_examples)
            try_evaluating(self.learner, val, self.scoring)
        if self.team.leads:
            self.learner.try_saving(assets)

    def _say(self, notice: str | None) -> None:
        if notice and self.team.leads:
            self.host.report(Report(self.job.steps, notices=[notice]))

    def _choose_micro_batch_size(self) -> int:
        """An automatic choice is kept with the run: it goes by free memory, and decides dropout's masks."""
        progress, train = self.progress, self.settings
        card = hardware.describe(self.team.device) if self.team.device.type == "cuda" else "cpu"
        setting = repr(
            (card, self.team.size, self.learner.sharded, train.gradient_checkpointing, train.micro_batch_size)
        )
        if any(self.team.gather(progress.micro_batch_setting != setting)) or not progress.micro_batch_size:
            progress.micro_batch_size = memory.micro_batch_size(self.learner, self.job.corpus.train)
            progress.micro_batch_setting = setting
        return progress.micro_batch_size

    def _columns(self, result: Evaluation, prefix: str) -> dict[str, float]:
        """Figures over other examples than the curve's get columns of their own."""
        on_curve = result.metrics["val_examples"] == len(self.periodic or ())
        return {name if on_curve else prefix + name: value for name, value in result.metrics.items()}

    def train(self) -> None:
        job, team, progress = self.job, self.team, self.progress
        loader = Loader(job.corpus.train, job.plan, self.micro_batch_size, team.rank, team.size)
        self._catch_up()
        self.clock = time.perf_counter()
        steps, trace = range(progress.step, job.steps), self.folder / "profile.json"
        profiling = profiled(trace if self.settings.profile and team.leads else None, len(steps))
        with self._staged(self.host.stream(loader, steps)) as stream, profiling as step_done:
            while progress.step < job.steps and not (self.pruned or self._out_of_patience()):
                asked = time.perf_counter()
                step = next(stream)
                progress.data_wait_seconds += time.perf_counter() - asked
                now = time.monotonic()
                bad, stop, log_due, save_due, compile_due = team.any(
                    [
                        isinstance(step, InputError),
                        self.host.stop_requested(),
                        now > self.logged_at + _LOG_SECONDS,
                        now > self.saved_at + CHECKPOINT_SECONDS and not self.settings.checkpoint_every,
                        self._compiling_pays(),
                    ]
                )
                if bad or stop or isinstance(step, InputError):
                    raise self._leave(step if isinstance(step, InputError) else None)
                if compile_due:
                    self.learner.start_compiling()
                self._learn(step)
                step_done()
                self._after_step(log_due, save_due)

    @contextmanager
    def _staged(self, stream: Stream) -> Iterator[Iterator[Step[Batch] | InputError]]:
        def stage(step: Loaded) -> Step[Batch] | InputError:
            return step if isinstance(step, InputError) else self.learner.stage(step)

        on_gpu = self.team.device.type == "cuda"
        with closing(stream), closing(ahead(stream, stage) if on_gpu else (stage(step) for step in stream)) as staged:
            yield staged

    def _compiling_pays(self) -> bool:
        if self.settings.compile is not None or self.learner.compiles:
            return False
        return compiling.pays(self.team.device, self.progress.seconds, self.progress.step, self.job.steps)

    def _catch_up(self) -> None:
        """Evaluations that a checkpoint may lack: a run that is made longer had its end there, a trial its verdict."""
        progress, row = self.progress, dict[str, float]()
        due = progress.evaluated_step < progress.step < self.job.steps and not progress.step % self.eval_every
        if self.periodic and due:
            self._validate(row, saving=True)
        if (row := row | self._judge()) and self.team.leads:
            self.log.amend_last(row)

    def _learn(self, step: Step[Batch]) -> None:
        progress, factor = self.progress, rate_factor(self.settings, step.number, self.job.steps)
        outcome = self.learner.step(step, factor)
        progress.step += 1
        progress.examples += step.examples
        progress.tokens += step.tokens
        self._count_time()
        row = {"step": progress.step, "epoch": step.number // self.job.plan.steps_per_epoch + 1}
        row |= {"examples": progress.examples, "tokens": progress.tokens}
        self.unlogged.append((row | {"lr": factor * self.settings.lr, "seconds": progress.seconds}, outcome))

    def _after_step(self, log_due: bool, save_due: bool) -> None:
        step, settings = self.progress.step, self.settings
        last, epoch_ended = step == self.job.steps, step % self.job.plan.steps_per_epoch == 0
        # The end gets the full evaluation, which serves the curve too if the examples are the same.
        needed_at_end = bool(settings.patience) or self.periodic is not self.job.corpus.val
        eval_due = self.periodic is not None and (needed_at_end if last else step % self.eval_every == 0)
        save_due |= last or (step % settings.checkpoint_every == 0 if settings.checkpoint_every else epoch_ended)
        if not (log_due or eval_due or save_due or epoch_ended or step in self.rungs):
            return
        rows = self._read_outcomes()
        try:
            if eval_due:
                save_due |= self._validate(rows[-1], save_due)
            rows[-1] |= self._judge()
        except InputError as error:
            self._publish(rows)
            raise self._leave(error) from error
        self._publish(rows, self._preview() if epoch_ended or last else [])
        if save_due:
            self._save()
        self.clock = time.perf_counter()

    def _count_time(self) -> None:
        before, self.clock = self.clock, time.perf_counter()
        self.progress.seconds += self.clock - before

    def _read_outcomes(self) -> list[dict[str, float]]:
        progress, rows = self.progress, [row for row, _ in self.unlogged]
        outcomes = torch.stack([outcome for _, outcome in self.unlogged]).tolist() if rows else []
        self.unlogged.clear()
        for done, (row, (loss, norm, skipped)) in enumerate(zip(rows, outcomes, strict=True), 1):
            row |= {"train_loss": loss, "grad_norm": norm}
            progress.skipped_steps += int(skipped)
            progress.skipped_in_a_row = progress.skipped_in_a_row + 1 if skipped else 0
            if skipped and str(progress.skipped_steps).rstrip("0") == "1":
                self._say(
                    f"WARNING: step {row['step']} was skipped, as its loss or gradient is not finite "
                    f"({progress.skipped_steps:,} so far)"
                )
            if progress.skipped_in_a_row >= MOST_SKIPPED_IN_A_ROW:
                self._publish(rows[:done])
                raise Diverged(
                    f"the loss or its gradient was not finite in {MOST_SKIPPED_IN_A_ROW} steps in a row, up to step "
                    f"{row['step']}; none of them reached the weights. Lower train.lr, or check the data"
                )
        if rows:
            self._count_time()
            rows[-1]["seconds"] = progress.seconds
        return rows

    def _validate(self, row: dict[str, float], saving: bool) -> bool:
        """Evaluates the periodic subset. Returns whether early stopping needs a checkpoint of this step."""
        assert self.periodic is not None
        progress, scoring = self.progress, self.scoring if self.scoring and self.scoring.periodic else None
        result = evaluate(self.learner, self.periodic, self.micro_batch_size, scoring)
        row |= result.metrics
        progress.eval_seconds += result.seconds
        progress.evaluated_step = progress.step
        gained = progress.is_best(row["val_loss"])
        progress.evaluations_without_gain = 0 if gained else progress.evaluations_without_gain + 1
        if gained and (saving or self.settings.patience):
            progress.best_step, progress.best_loss = progress.step, row["val_loss"]
        return bool(self.settings.patience) and (gained or self._out_of_patience())

    def _judge(self) -> dict[str, float]:
        """At a rung of a sweep, evaluates the trial and learns whether it goes on."""
        if not (share := self.rungs.get(self.progress.step)) or self._out_of_patience():
            return {}
        result, passed = at_rung(self.job, self.learner, self.micro_batch_size, self.scoring, share)
        self.progress.eval_seconds += result.seconds
        self.pruned = None if passed else result
        return self._columns(result, "rung_")

    def _out_of_patience(self) -> bool:
        return self.progress.evaluations_without_gain >= (self.settings.patience or float("inf"))

    def _preview(self) -> list[str]:
        if not (self.team.leads or self.learner.sharded):
            return []
        with self.learner.evaluating():
            text = self.job.recipe.preview(self.learner.model)
        if text is None:
            return []
        self.progress.previews.append({"step": self.progress.step, "text": text})
        return [f"sample at step {self.progress.step}:\n{text}"]

    def _publish(self, rows: list[dict[str, float]], previews: list[str] | None = None) -> None:
        self.logged_at = time.monotonic()
        self.saver.check()
        if self.team.leads:
            self.log.add(rows)
            self.log.write()
            self.host.report(Report(self.job.steps, rows, previews=previews or []))

    def _save(self) -> None:
        if self.progress.step != self.saved_step:
            self.saver.save(asdict(self.progress), self.log.content())
        self.saved_step, self.saved_at = self.progress.step, time.monotonic()

    def _settle(self) -> None:
        """Leaves a complete checkpoint of this step, and metrics.csv up to it."""
        self._publish(self._read_outcomes())
        self._save()
        self.saver.wait()
        self.team.wait()
        if self.team.leads:
            self.saver.prune(self.progress.best_step)
            self.log.write(now=True)

    def _leave(self, problem: InputError | None) -> RaymillError:
        self._settle()
        problem = next(filter(None, self.team.gather(problem)), None)
        step = self.progress.step
        if problem:
            return InputError(f"{problem} (the run is saved at step {step})") if step else problem
        return Interrupted(f"stopped at step {step}; the same command goes on from there")

    def _resume(self) -> tuple[Progress, MetricsLog]:
        found, notices = None, list[str]()
        if self.team.leads:
            found = self.folder.latest_checkpoint(notices.append)
            self.folder.drop_checkpoints_after(found.step if found else 0)
            notices += [f"resuming from step {found.step}"] if found else []
            self.host.report(Report(self.job.steps, notices=notices))
        checkpoint: Checkpoint | None = self.team.gather(found)[0]
        if checkpoint is None:
            return Progress(), MetricsLog(self.folder.metrics)
        checkpoint.load_into(self.learner.state())
        progress = Progress(**json.loads(checkpoint.read(STATE))["progress"])
        return progress, MetricsLog(self.folder.metrics, checkpoint.read(METRICS) if self.team.leads else b"")

    def finish(self) -> dict[str, Any] | None:
        job, progress = self.job, self.progress
        self.learner.drop_graphs()
        self._save()
        if 2 * progress.skipped_steps > progress.step:
            self._settle()
            raise Diverged(
                f"{progress.skipped_steps:,} of {progress.step:,} steps were skipped, as their loss or gradient was "
                "not finite. Lower train.lr, or check the data"
            )
        delivered = (self.settings.patience and not self.pruned and progress.best_step) or progress.step
        if delivered != progress.step or self.learner.sharded:
            self._settle()  # the weights are about to be read back
        if delivered != progress.step:
            delivery.load_weights(self.learner.model, Checkpoint.of(self.folder.checkpoints, delivered))
        self.learner.round_weights(job.recipe.saved_dtype(self.learner.model))
        final = self.pruned or Evaluation({"val_examples": 0})
        if job.corpus.val and not self.pruned:
            final = evaluate(self.learner, job.corpus.val, self.micro_batch_size, self.scoring)
            progress.eval_seconds += final.seconds
            if delivered == progress.step and self.team.leads:
                self.log.amend_last(columns := self._columns(final, "final_"))
                self.host.report(Report(job.steps, [{"step": progress.step, **columns}]))
        self._settle()
        if not self.team.leads:
            return None
        if self.settings.compile and not self.learner.speed_ups()["compiled"] and self.began_at < progress.step:
            self._say("train.compile: this model or its batches cannot be compiled")
        facts: dict[str, Any] = {"status": "stopped_early" if progress.step < job.steps else "finished"}
        facts |= {"status": "pruned", "rung": self.rungs[progress.step]} if self.pruned else {}
        facts["engine"] = self.host.engine
        return delivery.deliver(job, self.learner, progress, final, delivered, self.micro_batch_size, facts)
