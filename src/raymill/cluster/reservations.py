"""Room for workers, requested one at a time, so that a run can take what there is and notice when there is more.

Ray Train's own elastic policy would tear the workers down without a checkpoint in order to grow.
"""

import time

import ray
from ray.util import placement_group, remove_placement_group

from raymill.cluster.resources import Placement


class Reservation:
    """Pending requests are also what makes an autoscaler launch nodes."""

    def __init__(self, placement: Placement, count: int) -> None:
        self._groups = [placement_group([placement.request]) for _ in range(count)]
        self._ready = [group.ready() for group in self._groups]
        self._first_at: float | None = None

    def granted(self, fewest: int, patience: float) -> int:
        """How many workers may start: all, or at least `fewest` after `patience` seconds of waiting for more, or 0."""
        count = len(ray.wait(self._ready, num_returns=len(self._ready), timeout=0)[0]) if self._ready else 0
        if count < fewest:
            return 0
        self._first_at = self._first_at or time.monotonic()
        return count if count == len(self._ready) or time.monotonic() > self._first_at + patience else 0

    def close(self) -> None:
        for group in self._groups:
            remove_placement_group(group)
