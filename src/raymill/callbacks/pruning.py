"""Asynchronous successive halving (ASHA): at set shares of its run, a trial goes on only if it is among the better.

Results are kept in the sweep's folder and not in Ray Tune's scheduler, whose state is a pickle and whose verdict
would reach a trial after it had gone on.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from raymill import storage
from raymill.engine.callback import Callback
from raymill.engine.run_state import Run
from raymill.errors import InputError

_EXAMPLES = 512


@dataclass(frozen=True)
class Rungs(Callback):
    folder: str
    trial: str
    shares: tuple[float, ...]
    keep: float
    metric: str
    mode: str

    def at_steps(self, steps: int) -> dict[int, float]:
        return {step: share for share in sorted(self.shares) if (step := max(1, round(share * steps))) < steps}

    def on_step(self, run: Run) -> None:
        # A trial that has stopped by itself is not judged.
        if not (share := self.at_steps(run.steps).get(run.step)) or run.world.maximum(run.stopping)[0]:
            return
        assert run.job.corpus.val
        result = run.evaluate(examples := run.job.corpus.val.sample(_EXAMPLES), None)
        if self.metric not in result.metrics:  # decoding is slow, and only some metrics need it
            result = run.evaluate(examples, run.scoring)
        if self.metric not in result.metrics:
            raise missing_metric(self.metric, result.metrics)
        run.log_evaluation(result, "rung_")
        if not run.world.gather(run.is_main and self.passes(share, result.metrics[self.metric]))[0]:
            run.pruned, run.stopping = replace(result, metrics=result.metrics | {"rung": share}), True

    on_start = on_step  # a resumed trial may have been saved at a rung

    def passes(self, share: float, value: float) -> bool:
        """Records a result, and compares it with those that reached the rung before it."""
        if not math.isfinite(value):
            return False
        # The value is in the file's name, so that one listing reads them all.
        rung, sign = storage.join(self.folder, repr(share)), 1 if self.mode == "min" else -1
        others = dict(name.split("=") for name in storage.list_names(rung) if "=" in name and name[0] != ".")
        if others.pop(self.trial, None) is None:
            storage.write_bytes(storage.join(rung, f"{self.trial}={float(value)!r}"), b"")
        return not others or bool(sign * value <= np.quantile([sign * float(v) for v in others.values()], self.keep))


def missing_metric(metric: str, given: Iterable[str]) -> InputError:
    others = ", ".join(name for name in given if name.startswith("val_"))
    return InputError(f"sweep.metric: these runs give no {metric}, only {others}")
