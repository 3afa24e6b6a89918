"""Each fast path is tried on the user's own card. One that fails, or disagrees with the plain way, is turned off."""

import datetime
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from raymill.engine import hardware
from raymill.engine.distributed import World
from raymill.errors import RaymillError
from raymill.ops import attention
from raymill.ops.segments import Branches, Segments

_ALL_REDUCE_TIMEOUT = datetime.timedelta(seconds=60)
# How far a step's loss and gradient norm may be off. Replays run the same kernels, and compiling rounds otherwise.
SAME_KERNELS, OTHER_ROUNDING, _OTHER_DROPOUT = (2e-3, 2e-2), (2e-2, 0.25), (0.25, 1.0)


def one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.300}"


def check_gpu(world: World) -> None:
    """Faults that no new start would mend."""
    try:
        ones = torch.ones(8, 8, device=world.device)
        (ones @ ones).sum().item()
    except RuntimeError as error:
        has, card = torch.cuda.get_arch_list(), "sm_{}{}".format(*torch.cuda.get_device_capability(world.device))
        advice = (
            f". It is an {card}, and this torch has kernels for {', '.join(has)}. Cards before sm_75, such as the V100,"
        )
        advice += " need torch's CUDA 12.6 build (cu126)"
        raise RaymillError(
            f"the {hardware.describe(world.device)} fails: {one_line(error)}{advice * (card not in has)}"
        ) from error
    try:
        world.check_all_reduce(_ALL_REDUCE_TIMEOUT)
    except RuntimeError as error:
        raise RaymillError(
            f"the workers cannot exchange tensors: {one_line(error)}. NCCL_DEBUG=INFO says more, and "
            "NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME choose the network interface"
        ) from error


def _attention(device: torch.device, dtype: torch.dtype, window: int | None) -> list[Tensor]:
    """The result and the gradients, for examples of uneven lengths, alone and after a shared prefix."""
    lengths, random = np.array([150, 70, 33, 1]), torch.Generator().manual_seed(0)
    *inputs, grad = (
        torch.randn(lengths.sum(), heads, 64, generator=random).to(device, dtype) for heads in (4, 2, 2, 4)
    )
    query, key, value = (part.requires_grad_() for part in inputs)
    alone, keys = Segments(lengths, device), torch.from_numpy(np.r_[:150, :40, 150:254]).to(device)
    shared = Branches(alone, Segments(lengths + np.array([0, 40, 0, 0]), device), keys)
    results = [attention.attend(query, key, value, layout, causal=True, window=window) for layout in (alone, shared)]
    return [part.float() for result in results for part in (result, *torch.autograd.grad(result, inputs, grad))]


@torch.enable_grad()
def check_flash_attention(device: torch.device, dtype: torch.dtype) -> str | None:
    """Against SDPA on each example. If it fails, flash attention is off in this process, and this says why."""
    if not attention.suits_flash(device, dtype, 64):
        return None
    try:
        tried = [*_attention(device, dtype, None), *_attention(device, dtype, 20)]
        torch.backends.cuda.enable_flash_sdp(False)
        wanted = [*_attention(device, torch.float32, None), *_attention(device, torch.float32, 20)]
        agrees = all((ours - theirs).norm() < 0.05 * theirs.norm() for ours, theirs in zip(tried, wanted, strict=True))
        problem = None if agrees else "its result is wrong"
    except Exception as error:
        problem = one_line(error)
    torch.backends.cuda.enable_flash_sdp(problem is None)
    return problem and f"flash attention is turned off: {problem}"


def disagreement(
    plain: Callable[[int], Tensor], fast: Callable[[int], Tensor], limits: tuple[float, float]
) -> str | None:
    """Both take a seed, run a step without its update, and return its loss and gradient norm."""
    (loss, norm, _), (fast_loss, fast_norm, _) = plain(0).tolist(), fast(0).tolist()

    def within(for_loss: float, for_norm: float) -> bool:
        close_norms = not np.isfinite(norm) or abs(fast_norm - norm) <= for_norm * norm  # fp16 may overflow
        return bool(close_norms and abs(fast_loss - loss) <= for_loss * max(1.0, abs(loss)))

    # A loss that depends on the seed has dropout, whose masks the compiler draws in another way.
    if not np.isfinite(loss) or within(*limits) or (plain(1)[0].item() != loss and within(*_OTHER_DROPOUT)):
        return None
    return f"a step's loss and gradient norm are {fast_loss:.4g} and {fast_norm:.4g}, not {loss:.4g} and {norm:.4g}"
