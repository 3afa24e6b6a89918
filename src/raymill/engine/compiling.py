"""The model's repeated blocks through `torch.compile`: identical blocks and all sizes of batch share one graph."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any

import torch
from torch import nn

type Forward = Callable[..., Any]

BACKEND: Any = "inductor"


def is_its_error(error: Exception) -> bool:
    return isinstance(error, torch._dynamo.exc.TorchDynamoException)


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
        # Or the backward pass would be compiled later, without these settings.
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

    def __init__(self, blocks: Sequence[nn.Module]) -> None:
        self._in_use = False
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
        if not self._in_use:
            return forward(*args, **kwargs)
        if not self._compiled:
            torch.compiler.reset()  # a sweep's earlier trials would count towards the limit of recompilations
        if forward not in self._compiled:
            self._compiled[forward] = torch.compile(forward, dynamic=dynamic, backend=BACKEND)
        with _settings():
            return self._compiled[forward](*args, **kwargs)

    @property
    def ran(self) -> bool:
        return bool(self._compiled)
