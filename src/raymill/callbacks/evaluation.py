"""Periodic validation, and samples of what the model makes."""

from dataclasses import replace

from raymill.data.examples import Examples
from raymill.data.mixture import Mixture, sources_of
from raymill.engine.callback import Callback
from raymill.engine.evaluation import evaluate
from raymill.engine.run_state import Run
from raymill.errors import InputError
from raymill.run.metrics import base_name

_FEWEST_EXAMPLES, _FEWEST_TO_STOP_BY = 16, 64
_LOOKED_AT = 1 << 20
# A forward pass costs about a third of a training step, so this keeps evaluation near a tenth of a run.
_TOKENS_PER_TRAINED_TOKEN = 0.3


def _shortest(examples: Examples) -> Examples:
    """Of each source's first window."""
    if isinstance(examples, Mixture):
        return replace(examples, parts=list(map(_shortest, examples.parts)))
    window = next(examples.windows())[1]
    return window.subset(window.lengths[:_LOOKED_AT].argmin(keepdims=True))


class Evaluate(Callback):
    """On a fixed subset of the validation examples. It also finds out whether a step is the best so far."""

    def on_start(self, run: Run) -> None:
        job, train, progress = run.job, run.config.train, run.progress
        self._every = train.eval_every or job.recipe.eval_every or job.plan.steps_per_epoch
        if not (val := job.corpus.val):
            return
        trained = self._every * train.batch_size * job.plan.tokens_per_epoch / job.plan.rows_per_epoch
        affordable = int(trained * _TOKENS_PER_TRAINED_TOKEN / max(1.0, val.total_length() / len(val)))
        fewest = (_FEWEST_TO_STOP_BY if train.patience else _FEWEST_EXAMPLES) * len(sources_of(val))
        progress.eval_examples = progress.eval_examples or max(fewest, affordable)  # the same after a resume
        self._examples = val.sample(progress.eval_examples)
        # Try one example now, so that a fault in evaluation shows before the training and not after it.
        one = _shortest(val)
        wanted, scoring = base_name(train.best_metric), run.scoring and replace(run.scoring, wholes=None)
        self._check_given(wanted, evaluate(run.trainer, one, 1, scoring).metrics)
        decodes = wanted != "val_loss" and wanted not in evaluate(run.trainer, one, 1, None).metrics
        self._scoring = scoring if decodes or (scoring and scoring.periodic) else None

    def on_step(self, run: Run) -> None:
        if run.job.corpus.val and run.step < run.steps and run.step % self._every == 0:
            self._evaluate(run)

    def on_end(self, run: Run) -> None:
        # `FinalModel` evaluates all examples anyway. This is for a curve over fewer, or to choose the best weights.
        val, due = run.job.corpus.val, run.progress.evaluated_step < run.step and not run.pruned
        if val and due and (run.config.train.patience or self._examples is not val):
            self._evaluate(run)

    @staticmethod
    def _check_given(name: str, given: dict[str, float]) -> None:
        if name not in given:
            raise InputError(f"train.best_metric: this run gives no {name}, only {', '.join(given)}")

    def _evaluate(self, run: Run) -> None:
        run.log_evaluation(result := run.evaluate(self._examples, self._scoring))
        metrics, name = result.metrics, run.config.train.best_metric
        self._check_given(name, metrics)
        goal = run.job.recipe.goals.get(base_name(name))
        value = metrics[name] * (-1 if goal and goal.mode == "max" and name != "val_loss" else 1)
        run.improved, run.progress.evaluated_step = value if run.progress.is_best(value) else None, run.step
        run.call("on_evaluate", metrics)


class CatchUp(Callback):
    """A finished run that is made longer resumes at its old last step, which had no periodic evaluation."""

    def __init__(self, evaluator: Evaluate) -> None:
        self._evaluator = evaluator

    def on_start(self, run: Run) -> None:
        if run.progress.evaluated_step < run.step:
            self._evaluator.on_step(run)
            run.save()


class Preview(Callback):
    def on_step(self, run: Run) -> None:
        if not (run.ends_epoch or run.step == run.steps):
            return
        run.read_losses()
        if run.is_main or run.trainer.sharded:  # under FSDP all workers hold a part of the model
            with run.trainer.evaluating():
                text = run.job.recipe.preview(run.model)
            if text is not None:
                run.progress.previews.append({"step": run.step, "text": text})
                run.publish(f"sample at step {run.step}:\n{text}")
