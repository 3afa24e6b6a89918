"""CUDA graphs: a whole step, update included, is recorded once for each shape of batch, and then is one launch."""

import gc
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache

import torch
from torch import Tensor

from raymill.data.examples import Arrays
from raymill.engine import hardware
from raymill.engine.recipe import Batch

# Takes the micro-batches, the share of the peak learning rate and the step's tokens.
type Work = Callable[[list[Batch], Tensor | float, Tensor | float], Tensor]

_MOST_GRAPHS = 64
# A step that fills the card keeps it busy anyway, and graphs hold their memory apart from evaluation's.
_MOST_OF_FREE_MEMORY = 1 / 3
_STEPS_AHEAD = 4


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all of a sweep's trials, as cuBLAS keeps memory for each."""
    return torch.cuda.Stream(device)


class Recorder:
    """All that graphs need of CUDA."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream, self._pool = device, _side_stream(device), torch.cuda.graph_pool_handle()
        self._queued: deque[torch.cuda.Event] = deque()

    @staticmethod
    def suits(device: torch.device) -> bool:
        return device.type == "cuda"

    @contextmanager
    def step(self) -> Iterator[None]:
        """Autograd remembers streams from step to step, so all steps take the one on which recording is allowed."""
        outer = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(outer)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            outer.wait_stream(self._stream)
        # The host could queue hundreds of replays, each with a pinned batch, and a stop would wait for them all.
        self._queued.append(self._stream.record_event())
        if len(self._queued) > _STEPS_AHEAD:
            self._queued.popleft().synchronize()

    def release(self) -> None:
        """Before all graphs are dropped, which ends their pool of memory."""
        self._stream.synchronize()
        self._pool = torch.cuda.graph_pool_handle()

    def has_room(self) -> bool:
        needed = torch.cuda.max_memory_allocated(self._device) - torch.cuda.memory_allocated(self._device)
        return needed < _MOST_OF_FREE_MEMORY * hardware.free_gpu_bytes(self._device)

    def record(self, call: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
        """What runs the call's kernels, which have not run yet, and the tensor that then holds its result."""
        graph = torch.cuda.CUDAGraph()
        try:
            # Another thread pins batches meanwhile. The outer stream is put back even if the capture cannot end.
            with torch.cuda.stream(self._stream), torch.cuda.graph(graph, self._pool, self._stream, "thread_local"):
                result = call()
        except Exception:
            self._recover()
            raise
        return graph.replay, result

    def _recover(self) -> None:
        """A broken capture leaves the allocator and the random generator in capture mode. A whole one ends that."""
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(self._device.index, self._pool)
        with torch.cuda.graph(torch.cuda.CUDAGraph(), None, self._stream, "thread_local"):
            torch.zeros(1, device=self._device)


class Graphs:
    def __init__(self, device: torch.device) -> None:
        self._device, self.recorder = device, Recorder(device)
        self._numbers = torch.zeros(2, device=device).unbind()
        self._inputs: dict[object, Tensor] = {}
        self._seen: dict[object, Arrays | None] = {}
        self._graphs: dict[object, tuple[Callable[[], None], Tensor]] = {}
        self._full = False
        self.checked = False  # a replay has been compared with a plain step

    def forget(self) -> None:
        """For when steps come to run other kernels, or are over."""
        self.recorder.release()
        self._graphs.clear()
        self._seen.clear()
        self._full = False

    def replayer(self, work: Work, batches: list[Batch]) -> Work | None:
        """What does the work by a replay, if there is a graph for these batches or it is time to record one."""
        shapes = tuple((name, array.shape) for name, array in batches[0].host.items())
        if len(batches) > 1 or not batches[0].static_shapes or not self._replays(shapes, batches[0]):
            return None
        if shapes not in self._graphs:
            # The first graph is recorded on an earlier batch, so that its check would show a value that it has kept.
            held = self._hold(Batch(self._seen[shapes] or batches[0].host, self._device), 0.0, 1.0)
            self._graphs[shapes] = self.recorder.record(lambda: work([held], *self._numbers))
        replay, result = self._graphs[shapes]

        def replayed(batches: list[Batch], lr_factor: Tensor | float, tokens: Tensor | float) -> Tensor:
            self._hold(batches[0], lr_factor, tokens)
            replay()
            return result.clone()

        return replayed

    def _replays(self, shapes: object, batch: Batch) -> bool:
        """The first step of a shape runs as it is: it compiles, and sets up what a recording cannot."""
        if shapes in self._graphs:
            return True
        if shapes in self._seen:
            self._full = self._full or len(self._graphs) == _MOST_GRAPHS or not self.recorder.has_room()
            return not self._full
        if not self._seen:
            gc.collect()  # what is left of earlier passes belongs to another stream
        self._seen[shapes] = None if self.checked or len(self._seen) > _MOST_GRAPHS else batch.host
        return False

    def _hold(self, batch: Batch, *numbers: Tensor | float) -> Batch:
        """Copies a step's inputs to where the graphs read them."""
        held = Batch(batch.host, self._device, static_shapes=True)
        for name, array in batch.host.items():
            staged, key = batch.staged(name), (name, array.shape)
            if key not in self._inputs:
                self._inputs[key] = torch.empty(staged.shape, dtype=staged.dtype, device=self._device)
            held.moved[name] = self._inputs[key].copy_(staged, non_blocking=True)
        for place, number in zip(self._numbers, numbers, strict=True):
            place.fill_(number)
        return held
