"""What a CPU can do in place of CUDA's graphs and flash attention, to check how they are used."""

from contextlib import contextmanager, nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from raymill.ops import attention

HOST_READS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "is_nonzero", "_unique2", "bincount"}


class Listener(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        self.calls.append((operation, args, kwargs or {}, result))
        return result

    def count(self, names):
        return sum(call[0].overloadpacket.__name__ in names for call in self.calls)


class Recorder:
    """As a CUDA graph does, it repeats the same kernels on the same memory, and no Python."""

    state = None  # gives the tensors that a step changes, since recording must not

    def __init__(self, device):
        self.step, self.release, self.has_room = nullcontext, lambda: None, lambda: True

    @staticmethod
    def suits(device):
        return True

    def record(self, call):
        before = [(tensor, tensor.detach().clone()) for tensor in self.state().values()]
        with Listener() as heard:
            result = call()
        assert not heard.count({*HOST_READS, "lift_fresh"}), "a graph can neither read on the host nor copy from it"
        for tensor, saved in before:
            tensor.detach().copy_(saved)

        def replay():
            with torch._C._AutoDispatchBelowADInplaceOrView():
                for operation, args, kwargs, outputs in heard.calls:
                    if not operation.is_view:
                        pairs = zip(tree_leaves(outputs), tree_leaves(operation(*args, **kwargs)), strict=True)
                        for held, fresh in pairs:
                            if torch.is_tensor(held) and held is not fresh:
                                held.copy_(fresh)

        return replay, result


def _attend(query, key, value, bounds, key_bounds, longest, causal, scale, left, right):
    for ends, tokens in ((bounds, query), (key_bounds, key)):
        assert ends.dtype == torch.int32 and ends[-1] == len(tokens) and ends.diff().max() <= max(longest)
    places, key_places = torch.arange(len(query)), torch.arange(len(key))
    example = torch.searchsorted(bounds, places, right=True)
    behind = (places + (key_bounds - bounds)[example])[:, None] - key_places  # an example's ends are lined up
    seen = example[:, None] == torch.searchsorted(key_bounds, key_places, right=True)
    seen &= (behind <= left) | (left < 0)
    seen &= (behind >= 0) | (not causal and right != 0)
    key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], 1) for part in (key, value))
    weights = (torch.einsum("qhd,khd->hqk", query, key) * scale).masked_fill(~seen, -torch.inf).softmax(-1)
    return weights, key, value


def _forward(
    query, key, value, bounds, key_bounds, longest, most_keys, rate, causal, return_debug_mask, *, scale, **more
):
    reach = more["window_size_left"], more["window_size_right"]
    weights, _, value = _attend(query, key, value, bounds, key_bounds, (longest, most_keys), causal, scale, *reach)
    result = torch.empty_like(query).copy_(torch.einsum("hqk,khd->qhd", weights, value))
    return result, torch.zeros(query.shape[1], len(query)), *torch.zeros(3, 1)


def _backward(
    grad, query, key, value, result, _, bounds, key_bounds, longest, most_keys, rate, causal, *unused, scale, **more
):
    reach = more["window_size_left"], more["window_size_right"]
    weights, keys, values = _attend(query, key, value, bounds, key_bounds, (longest, most_keys), causal, scale, *reach)
    scores = weights * (torch.einsum("qhd,khd->hqk", grad, values) - (grad * result).sum(2).T[:, :, None]) * scale
    shared = torch.einsum("hqk,qhd->khd", scores, query), torch.einsum("hqk,qhd->khd", weights, grad)
    grads = (
        torch.einsum("hqk,khd->qhd", scores, keys),
        *(each.unflatten(1, (key.shape[1], -1)).sum(2) for each in shared),
    )
    return tuple(torch.empty_like(like).copy_(each) for like, each in zip((query, key, value), grads, strict=True))


@contextmanager
def flash_attention(monkeypatch):
    """torch's `varlen_attn` runs, in fp32, with a dense mask in place of its kernels."""
    monkeypatch.setattr(attention, "has_flash", lambda device, dtype: True)
    with torch.library._scoped_library("aten", "IMPL") as kernels:
        kernels.impl("_flash_attention_forward", _forward, "CPU")
        kernels.impl("_flash_attention_backward", _backward, "CPU")
        yield
