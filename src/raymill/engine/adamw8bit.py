"""AdamW's moments of one matrix in 8 bits, updated by bitsandbytes' kernel."""

from functools import cache

import torch
from torch import Tensor, nn

from raymill.ops import bnb

_BLOCK = 256  # values that share a scale


def suits(weight: Tensor) -> bool:
    """Rows are filled up to whole blocks, so that the state splits as the weight does. Thin ones would gain nothing."""
    return weight.ndim > 1 and weight.shape[1:].numel() >= _BLOCK // 2


def new_state(rows: Tensor) -> dict[str, Tensor]:
    blocks = -(-rows.shape[1:].numel() // _BLOCK)
    moments = {name: rows.new_zeros(len(rows), blocks * _BLOCK, dtype=torch.uint8) for name in ("first", "second")}
    return moments | {f"{name}_scales": rows.new_zeros(len(rows), blocks) for name in moments}


@cache
def _codes(device: torch.device) -> list[Tensor]:
    """The number that each byte stands for, in the first and in the second moment."""
    return [bnb.functional().create_dynamic_map(signed).to(device) for signed in (True, False)]


def step(
    rows: Tensor, grad: Tensor, state: dict[str, Tensor], count: int, scale: float, settings: dict[str, float]
) -> None:
    """Updates in place, with the gradient times `scale`. `count` says which update this is, from 1."""
    rows, grad = rows.flatten(1), grad.flatten(1).contiguous()
    missing = state["first"].shape[1] - rows.shape[1]
    padded, grad = (nn.functional.pad(matrix, (0, missing)) if missing else matrix for matrix in (rows, grad))
    bnb.functional().optimizer_update_8bit_blockwise(
        *("adam", grad, padded, state["first"], state["second"], settings["beta1"], settings["beta2"], 0.0, 0.0),
        *(settings["eps"], count, settings["lr"], *_codes(rows.device)),
        *(state["first_scales"].view(-1), state["second_scales"].view(-1), settings["weight_decay"], scale),
    )
    if missing:
        rows.copy_(padded[:, :-missing])
