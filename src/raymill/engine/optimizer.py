"""The learning rate of each step, and the update. Clipping and skipping a step are decided on the device."""

import copy
import inspect
import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from raymill.config import Config, Train
from raymill.config.loading import import_class
from raymill.engine import adamw8bit
from raymill.engine.distributed import World
from raymill.engine.muon import muon_step
from raymill.errors import InputError, blame
from raymill.ops import bnb
from raymill.ops.dtensor import local, shaped_like

_EPS = 1e-8
_NORM_ROW = 1 << 14


def _squared_norm(grads: list[Tensor]) -> Tensor:
    if grads[0].is_cuda:
        return torch.stack(torch._foreach_norm(grads)).square().sum()
    # On CPU one long norm is summed in fp32 by one thread: slow, and wrong in the third digit.
    flat = [grad.view(-1) for grad in grads]
    long = [(grad, len(grad) // _NORM_ROW * _NORM_ROW) for grad in flat if len(grad) > 4 * _NORM_ROW]
    short = [grad for grad in flat if len(grad) <= 4 * _NORM_ROW] + [grad[cut:] for grad, cut in long]
    rows = [torch.linalg.vector_norm(grad[:cut].view(-1, _NORM_ROW), dim=1) for grad, cut in long]
    return torch.cat([torch.stack(torch._foreach_norm(short)), *rows]).square().sum()


def _construct(train: Train, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
    kind = import_class(train.optimizer, torch.optim.Optimizer)
    if "weight_decay" not in inspect.signature(kind).parameters:
        groups = [{key: value for key, value in group.items() if key != "weight_decay"} for group in groups]
    changed = train.betas != Train.model_fields["betas"].default and "betas" in inspect.signature(kind).parameters
    return kind(groups, lr=train.lr, **({"betas": train.betas} if changed else {}) | train.optimizer_args)  # type: ignore[call-arg,arg-type]


def check(config: Config) -> None:
    """Tries an optimizer class on a matrix and a vector."""
    if config.train.optimizer == "adamw8bit":
        bnb.functional()
    if ":" not in config.train.optimizer:
        return
    weights = [nn.Parameter(torch.ones(2, 3)), nn.Parameter(torch.ones(3))]
    with blame("train.optimizer", TypeError, ValueError, RuntimeError):
        optimizer = _construct(config.train, [{"params": weights}])
        for weight in weights:
            weight.grad = torch.ones_like(weight)
        optimizer.step()
        state = optimizer.state[weights[0]].values()
        json.dumps([value for value in state if not torch.is_tensor(value)])
        if config.scale.strategy == "fsdp" and any(getattr(value, "shape", ()) not in ((), (2, 3)) for value in state):
            raise InputError("its state is not shaped as the weights are, so scale.strategy: fsdp cannot split it")


class Optimizer:
    """Fused AdamW, with Muon or 8-bit state for the matrices inside the blocks if asked; or any optimizer class."""

    def __init__(
        self,
        weights: Mapping[str, nn.Parameter],
        train: Train,
        rates: Mapping[str, float],
        matrices: Sequence[str],
        world: World,
        sharded: bool,
    ) -> None:
        self._weights, self._train, self._world, self._sharded = weights, train, world, sharded
        self._groups: dict[tuple[str, float, float], list[str]] = defaultdict(list)
        for name, weight in weights.items():
            decay = train.weight_decay if train.decay_norms or weight.ndim > 1 else 0.0
            special = train.optimizer == "muon" or (train.optimizer == "adamw8bit" and adamw8bit.suits(weight))
            kind = train.optimizer if special and name in matrices else "adamw"
            self._groups[kind, rates.get(name, train.lr), decay].append(name)
        groups = [
            {"params": [weights[n] for n in names], "weight_decay": key[2]} for key, names in self._groups.items()
        ]
        self._other = _construct(train, groups) if ":" in train.optimizer else None
        kinds = {name: kind for (kind, *_), names in self._groups.items() for name in names if not self._other}
        self._first = {name: torch.zeros_like(local(weights[name])) for name in kinds if kinds[name] != "adamw8bit"}
        self._second = {name: torch.zeros_like(local(weights[name])) for name in kinds if kinds[name] == "adamw"}
        self._8bit = {name: adamw8bit.new_state(local(weights[name])) for name in kinds if name not in self._first}
        self._counters = dict(zip(kinds, torch.zeros(len(kinds), device=world.device).unbind(), strict=True))

    def _other_state(self) -> dict[str, dict[str, Any]]:
        known = self._other.state if self._other else {}
        return {name: known[weight] for name, weight in self._weights.items() if weight in known}

    def state(self) -> dict[str, Tensor]:
        """The live tensors, by their names in a checkpoint."""
        state = {f"updates/{name}": counter for name, counter in self._counters.items()}
        for kind, moments in (("first_moment", self._first), ("second_moment", self._second)):
            state |= {f"{kind}/{name}": shaped_like(moment, self._weights[name]) for name, moment in moments.items()}
        for name, parts in self._8bit.items():
            state |= {f"8bit/{key}/{name}": shaped_like(part, self._weights[name]) for key, part in parts.items()}
        for name, values in self._other_state().items():
            state |= {f"optimizer/{key}/{name}": value for key, value in values.items() if torch.is_tensor(value)}
        return state

    def scalars(self) -> dict[str, Any] | None:
        """What an optimizer class keeps besides tensors: for each weight, and in its groups."""
        if not self._other:
            return None
        scalars = {
            "weights": {
                name: {k: v for k, v in values.items() if not torch.is_tensor(v)}
                for name, values in self._other_state().items()
            },
            "groups": [
                {k: v for k, v in group.items() if isinstance(v, int | float)} for group in self._other.param_groups
            ],
        }
        return copy.deepcopy(scalars)

    def restore(self, scalars: dict[str, Any] | None) -> None:
        """Before a checkpoint's tensors are loaded. An optimizer class makes its state in its first step."""
        if not (self._other and scalars):
            return
        for name in scalars["weights"]:
            self._weights[name].grad = torch.zeros_like(self._weights[name])
        self._other.step()
        self._other.zero_grad()
        for name, values in self._other_state().items():
            values.update(scalars["weights"][name])
        for group, values in zip(self._other.param_groups, scalars["groups"], strict=True):
            group.update({k: v for k, v in values.items() if k != "weight_decay"})  # `train.changes` may change it

    @torch.no_grad()
    def step(self, lr_factor: Tensor | float, divisor: Tensor, loss: Tensor) -> tuple[Tensor, Tensor]:
        """Applies the gradients divided by `divisor`. Returns their norm, and 1 if the step was skipped.

        A negative `lr_factor` skips it too, so that a recorded step can be tried out.
        """
        grads = {name: local(weight.grad) for name, weight in self._weights.items() if weight.grad is not None}
        squares = _squared_norm(list(grads.values()))
        norm = (self._world.sum(squares) if self._sharded else squares).sqrt() / divisor
        skipped = (~(norm + loss).isfinite() | (lr_factor < 0)).float()
        if self._train.clip:
            divisor = divisor * ((norm + 1e-6) / self._train.clip).clamp(min=1)
        if not self._other:
            self._fused_step(grads, lr_factor, divisor, skipped)
        elif not skipped:  # which waits for the device
            torch._foreach_div_(list(grads.values()), divisor)
            for group, (_, lr, _) in zip(self._other.param_groups, self._groups, strict=True):
                group["lr"] = lr * float(lr_factor)
            self._other.step()
        for weight in self._weights.values():
            weight.grad = None
        return norm, skipped

    def _fused_step(self, grads: dict[str, Tensor], factor: Tensor | float, divisor: Tensor, skipped: Tensor) -> None:
        for (kind, lr, decay), members in self._groups.items():
            if not (names := [name for name in members if name in grads]):
                continue
            settings: dict[str, Any] = dict(zip(("beta1", "beta2"), self._train.betas, strict=True))
            settings |= {"lr": lr * factor, "weight_decay": decay, "eps": _EPS}
            if kind == "adamw8bit":
                self._8bit_step(names, grads, divisor, skipped, settings)
                continue
            if not (names := [name for name in names if grads[name].numel()]):
                continue
            weights = [local(self._weights[name]) for name in names]
            first, chosen = [self._first[name] for name in names], [grads[name] for name in names]
            if kind == "muon":
                finite = [grad.div_(divisor).nan_to_num_(0, 0, 0) for grad in chosen]
                muon_step(weights, finite, first, lr * factor, decay, 1 - skipped)
                continue
            second, counters = [self._second[name] for name in names], [self._counters[name] for name in names]
            settings |= {"amsgrad": False, "maximize": False, "grad_scale": divisor, "found_inf": skipped}
            adamw(weights, chosen, first, second, [], counters, fused=True, **settings)

    def _8bit_step(
        self, names: list[str], grads: dict[str, Tensor], divisor: Tensor, skipped: Tensor, settings: dict[str, Any]
    ) -> None:
        if skipped:  # the kernel takes its numbers from the host, so this step waits for the device
            return
        torch._foreach_add_(counters := [self._counters[name] for name in names], 1)
        scale, settings = 1 / float(divisor), settings | {"lr": float(settings["lr"])}
        for name, count in zip(names, torch.stack(counters).tolist(), strict=True):
            if grads[name].numel():
                adamw8bit.step(local(self._weights[name]), grads[name], self._8bit[name], int(count), scale, settings)


def lr_factor(train: Train, step: int, steps: int) -> float:
    """The share of the peak learning rate that a step uses. Steps count from 0, and none of them has rate 0."""
    warmup = round(train.warmup * steps if train.warmup < 1 else train.warmup)
    if step < warmup:
        risen = step / warmup if train.warmup_from else (step + 1) / (warmup + 1)
        return train.warmup_from + (1 - train.warmup_from) * risen
    if train.schedule == "constant":
        return 1.0
    done = (step - warmup) / (steps - warmup)
    left = 1 - done if train.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
    floor = train.min_lr / train.lr
    return floor + (1 - floor) * left
