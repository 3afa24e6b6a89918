"""Where a trial of Ray Tune gives a result, and waits for its scheduler's decision."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import cast

from raymill.engine.callback import Callback, Order
from raymill.engine.run_state import Run
from raymill.errors import InputError, Interrupted

_EXAMPLES = 512


def _decision(run: Run, result: dict[str, float]) -> Order:
    run.publish()
    while (order := run.world.gather(run.is_main and run.host.ask(result))[0]) == "save":
        run.save_and_wait()
    if order == "leave":  # without writing anything, as Tune may have started this trial elsewhere
        raise Interrupted(f"stopped by its scheduler at step {run.step}")
    return cast("Order", order)


class AtEvaluations(Callback):
    def on_step(self, run: Run) -> None:
        if run.progress.evaluated_step == run.step:
            _decision(run, {})


@dataclass(frozen=True)
class AtRungs(Callback):
    """At shares of the run, so that trials of different lengths compare, and on the same examples in each."""

    shares: tuple[float, ...]
    metric: str
    pauses: bool = False  # as in PBT, whose winner's metrics.csv is then that of a plain run

    def on_step(self, run: Run) -> None:
        shares = {max(1, round(share * run.steps)): share for share in sorted(self.shares)}
        # A trial that has stopped by itself is not judged.
        if not (share := shares.get(run.step)) or run.step == run.steps or run.world.maximum(run.stopping)[0]:
            return
        assert run.job.corpus.val
        result = run.evaluate(examples := run.job.corpus.val.sample(_EXAMPLES), None)
        if self.metric not in result.metrics:  # decoding is slow, and only some metrics need it
            result = run.evaluate(examples, run.scoring)
        if self.metric not in result.metrics:
            raise missing_metric(self.metric, result.metrics)
        if self.pauses:
            run.save_and_wait()
        else:
            run.log_evaluation(result, "rung_")
        if _decision(run, metrics := result.metrics | {"rung": share}) == "prune":
            run.pruned, run.stopping = replace(result, metrics=metrics), True

    on_start = on_step  # a resumed trial may have been saved at a rung


def missing_metric(metric: str, given: Iterable[str]) -> InputError:
    others = ", ".join(name for name in given if name.startswith("val_"))
    return InputError(f"sweep.metric: these runs give no {metric}, only {others}")
