"""Asynchronous successive halving (ASHA): at set shares of its run, a trial goes on only if it is among the better.

Results are kept in the sweep's folder and not in Ray Tune's scheduler, whose state is a pickle and whose verdict
would reach a trial after it had gone on.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from raymill import storage
from raymill.errors import InputError


@dataclass(frozen=True)
class Rungs:
    folder: str
    trial: str
    shares: tuple[float, ...]
    keep: float
    metric: str
    mode: str

    def at_steps(self, steps: int) -> dict[int, float]:
        return {step: share for share in sorted(self.shares) if (step := max(1, round(share * steps))) < steps}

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
