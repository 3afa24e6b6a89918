"""CUDA graphs: a whole step, update included, is recorded once for each shape of batch, and then is one launch."""

import gc
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor, nn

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
        with torch.cuda.stream(self._stream):
            yield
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
        # Another thread pins batches meanwhile.
        with torch.cuda.graph(graph, self._pool, self._stream, "thread_local"):
            result = call()
        return graph.replay, result


class Graphs:
    def __init__(self, device: torch.device, model: nn.Module) -> None:
        self._device, self._model, self._recorder = device, model, Recorder(device)
        self._numbers = torch.zeros(2, device=device).unbind()
        self._inputs: dict[object, Tensor] = {}
        self._seen: set[object] = set()
        self._graphs: dict[object, tuple[Callable[[], None], Tensor]] = {}
        self._full = False
        self.ran = False

    def forget(self) -> None:
        """For when steps come to run other kernels, or are over."""
        self._recorder.release()
        self._graphs.clear()
        self._seen.clear()
        self._full = False

    def run(self, work: Work, batches: list[Batch], lr_factor: float, tokens: int) -> Tensor:
        with self._recorder.step():
            shapes = tuple((name, array.shape) for name, array in batches[0].host.items())
            if len(batches) > 1 or not batches[0].static_shapes or not self._replays(shapes):
                return work(batches, lr_factor, tokens)
            held = self._hold(batches[0], lr_factor, tokens)
            if shapes not in self._graphs and not self._record(shapes, lambda: work([held], *self._numbers)):
                return work(batches, lr_factor, tokens)
            replay, result = self._graphs[shapes]
            replay()
            self.ran = True
            return result.clone()

    def _replays(self, shapes: object) -> bool:
        """The first step of a shape runs as it is: it compiles, and sets up what a recording cannot."""
        if shapes in self._graphs:
            return True
        if shapes in self._seen:
            self._full = self._full or len(self._graphs) == _MOST_GRAPHS or not self._recorder.has_room()
            return not self._full
        if not self._seen:
            gc.collect()  # what is left of earlier passes belongs to another stream
        self._seen.add(shapes)
        return False

    def _record(self, shapes: object, call: Callable[[], Tensor]) -> bool:
        try:
            self._graphs[shapes] = self._recorder.record(call)
        except torch.OutOfMemoryError:
            self._full = True
            self._model.zero_grad()  # no kernel has filled them
        except RuntimeError as error:  # it may leave CUDA unfit for use, so the process must not go on
            error.add_note("This happened while recording a CUDA graph; train.cuda_graphs=false does without them.")
            raise
        return not self._full

    def _hold(self, batch: Batch, *numbers: float) -> Batch:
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
