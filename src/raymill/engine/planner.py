"""Chooses how a run fits its GPUs before anything is allocated: the largest pass, then recomputation, then sharding."""

from dataclasses import dataclass, replace

from raymill import storage
from raymill.engine import memory
from raymill.engine.execution import Execution
from raymill.engine.job import Job
from raymill.engine.tracing import FakeTrainStep, Trace
from raymill.errors import InputError

GIB = 1 << 30
CONTEXT_BYTES = 3 * GIB // 4  # what CUDA and its libraries take of a card
_USABLE = 0.94  # the rest is left to fragmentation and workspaces
# Compiling takes about a minute. It saves about half of the memory traffic, or of the time to launch the kernels.
_COMPILE_SECONDS, _BYTES_A_SECOND, _LAUNCH_SECONDS = 60, 2e12, 1e-5


@dataclass(frozen=True)
class MemoryPlan:
    execution: Execution
    peak: int
    traced: bool  # if not, the peak has no activations in it

    def __str__(self) -> str:
        if not self.traced:
            return f"over {self.peak / GIB:.1f} GiB; this model's pass cannot be traced, so its size is found by trying"
        return f"{self.execution}; about {self.peak / GIB:.1f} GiB at the peak"


class Planner:
    def __init__(self, job: Job, workers: int) -> None:
        self._job, self._workers, self._share = job, workers, -(-job.config.train.batch_size // workers)
        self.trainer = FakeTrainStep(job.recipe, storage.local_folder(job.corpus.assets), workers)
        self._row = job.corpus.train.read(memory.heaviest_row(job.corpus.train), 0)
        self._traced = True

    def trace(self, execution: Execution) -> Trace:
        """Of a pass in which each row is the heaviest that the data has."""
        rows = execution.micro_batch_size
        if self._traced:
            arrays = self._job.corpus.train.collate([example for example in self._row for _ in range(rows)])
            try:
                return self.trainer.trace(arrays, execution, accumulates=rows < self._share)
            except Exception:  # a model may read values, which fake tensors lack
                self._traced = False
        return Trace(self.trainer.least(execution.sharded))

    def _largest(self, execution: Execution, budget: float) -> tuple[Execution, Trace]:
        """The largest pass that fits, or else one row."""
        most = execution.micro_batch_size
        if self.trainer.least(execution.sharded) - self.trainer.gradients > budget:
            most, execution = 1, replace(execution, micro_batch_size=1)
        if (whole := self.trace(execution)).peak <= budget or most == 1:
            return execution, whole
        if (one := self.trace(single := replace(execution, micro_batch_size=1))).peak > budget:
            return single, one
        # The peak is convex in the rows, so it lies under this line. A single pass starts without gradients.
        slope = (whole.peak + self.trainer.gradients * (most == self._share) - one.peak) / (most - 1)
        passes = -(-self._share // min(most - 1, 1 + int((budget - one.peak) / max(slope, 1))))
        chosen = replace(execution, micro_batch_size=-(-self._share // passes))
        return chosen, one if chosen == single else self.trace(chosen)

    def plan(self, free_bytes: int) -> MemoryPlan:
        config, tried = self._job.config, []
        asked = Execution.asked(config, self._workers)
        for each in (asked, *asked.thriftier(config, self._workers)):
            tried.append(self._largest(each, _USABLE * free_bytes))
            if tried[-1][1].peak <= _USABLE * free_bytes:
                break
        execution, trace = min(tried, key=lambda found: found[1].peak)
        if trace.peak > free_bytes:
            raise InputError(
                f"this run needs {trace.peak / GIB:.1f} GiB with {execution}, and the GPU has {free_bytes / GIB:.1f} "
                f"for it: {memory.remedies(config)}"
            )
        if config.train.compile is None:
            seconds = max(trace.traffic / _BYTES_A_SECOND, trace.operations * _LAUNCH_SECONDS)
            passes = self._job.steps * -(-self._share // execution.micro_batch_size)
            execution = replace(execution, compile=passes * seconds / 2 > _COMPILE_SECONDS)
        return MemoryPlan(execution, trace.peak, self._traced)
