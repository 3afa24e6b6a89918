"""The model's repeated blocks through `torch.compile`: identical blocks and all sizes of batch share one graph."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any

import torch
from torch import nn

from raymill.errors import RaymillError

type Forward = Callable[..., Any]

BACKEND: Any = "inductor"
# Compiling takes about a minute, which a tenth saved repays in ten.
_PAYS_FROM_SECONDS, _PACE_KNOWN_AFTER_SECONDS, _PACE_KNOWN_AFTER_STEPS = 600, 20, 5


def pays(device: torch.device, seconds: float, step: int, steps: int) -> bool:
    """By the pace so far. On CPU it never does, and the clock must not decide a run's bits."""
    known = seconds > _PACE_KNOWN_AFTER_SECONDS and step >= _PACE_KNOWN_AFTER_STEPS
    return device.type == "cuda" and known and seconds / step * (steps - step) > _PAYS_FROM_SECONDS


@contextmanager
def _settings() -> Iterator[None]:
    from torch._functorch import config as autograd
    from torch.fx.experimental import _config as shapes

    tracing = {
        "specialize_float": True,  # or a norm's epsilon would be a tensor on the host
        "skip_nnmodule_hook_guards": False,  # blocks may differ in their hooks alone
        "optimize_ddp": False,  # gradients are already ready block by block
    }
    with (
        torch._dynamo.config.patch(tracing),
        # Sizes that happen to be equal in the first batch must not be tied.
        shapes.patch(use_duck_shape=False),  # type: ignore[attr-defined]
        # A failure must come now, while the pass can still go another way.
        autograd.patch(force_non_lazy_backward_lowering=True),
    ):
        yield


_current: ContextVar["CompiledBlocks | None"] = ContextVar("compiled_blocks", default=None)


def fused[F: Forward](function: F) -> F:
    """A function of tensors whose first dimension varies. It is compiled in the passes whose blocks are."""

    @wraps(function)
    def call(*tensors: torch.Tensor, **options: Any) -> Any:
        if (blocks := _current.get()) is None:
            return function(*tensors, **options)
        for tensor in tensors:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return blocks.call(function, None, *tensors, **options)

    return call  # type: ignore[return-value]


class CompiledBlocks:
    """Only passes inside `used` are compiled, so that evaluation and generation never wait for the compiler."""

    def __init__(self, blocks: Sequence[nn.Module], insist: bool) -> None:
        self.ran = False
        self._insist, self._in_use, self._failed = insist, False, False
        self._compiled: dict[Forward, Forward] = {}
        for block in blocks:
            block.forward = partial(self.call, block.forward, True)

    @contextmanager
    def used(self) -> Iterator[None]:
        """Around a forward pass and its backward pass, which may repeat it."""
        self._in_use, token = True, _current.set(self)
        try:
            yield
        finally:
            self._in_use = False
            _current.reset(token)

    def call(self, forward: Forward, dynamic: bool | None, /, *args: Any, **kwargs: Any) -> Any:
        # After a failure, the blocks that work stay compiled: gradient checkpointing must repeat what they did.
        if not self._in_use or (self._failed and forward not in self._compiled):
            return forward(*args, **kwargs)
        if not (self.ran or self._failed):
            torch.compiler.reset()  # a sweep's earlier trials would count towards the limit of recompilations
        if forward not in self._compiled:
            self._compiled[forward] = torch.compile(forward, dynamic=dynamic, backend=BACKEND)
        try:
            with _settings():
                result = self._compiled[forward](*args, **kwargs)
        except torch._dynamo.exc.TorchDynamoException as error:
            if self._insist:
                raise RaymillError(f"train.compile: {' '.join(str(error).split()):.400}") from error
            self._failed = True  # as on a machine without a C compiler
            del self._compiled[forward]
            return forward(*args, **kwargs)
        self.ran = True
        return result
