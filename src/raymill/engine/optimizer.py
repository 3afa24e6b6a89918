"""The update: unscaling, clipping and skipping a step that is not finite are all done on the device, in one pass."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from raymill.config import Train
from raymill.engine.muon import muon_step
from raymill.engine.sharding import local, shaped_like
from raymill.engine.team import Team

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


class Optimizer:
    """Fused AdamW, and with `train.optimizer: muon` Muon for the matrices inside the blocks."""

    def __init__(
        self,
        weights: Mapping[str, nn.Parameter],
        train: Train,
        rates: Mapping[str, float],
        matrices: Sequence[str],
        team: Team,
        sharded: bool,
    ) -> None:
        self._weights, self._train, self._team, self._sharded = weights, train, team, sharded
        self._groups: dict[tuple[bool, float, float], list[str]] = defaultdict(list)
        self._first = {name: torch.zeros_like(local(weight)) for name, weight in weights.items()}
        self._second: dict[str, Tensor] = {}
        self._updates = torch.zeros(len(weights), device=team.device)
        self._counters = dict(zip(weights, self._updates.unbind(), strict=True))
        for name, weight in weights.items():
            decay = train.weight_decay if train.decay_norms or weight.ndim > 1 else 0.0
            by_muon = train.optimizer == "muon" and name in matrices
            self._groups[by_muon, rates.get(name, train.lr), decay].append(name)
            if not by_muon:
                self._second[name] = torch.zeros_like(self._first[name])

    def state(self) -> dict[str, Tensor]:
        """The live tensors, by their names in a checkpoint."""
        state = {f"updates/{name}": counter for name, counter in self._counters.items()}
        for kind, moments in (("first_moment", self._first), ("second_moment", self._second)):
            state |= {f"{kind}/{name}": shaped_like(moment, self._weights[name]) for name, moment in moments.items()}
        return state

    @torch.no_grad()
    def step(self, rate_factor: Tensor | float, divisor: Tensor, loss: Tensor) -> tuple[Tensor, Tensor]:
        """Applies the gradients divided by `divisor`. Returns their norm, and 1 if the step was skipped."""
        grads = {name: local(weight.grad) for name, weight in self._weights.items() if weight.grad is not None}
        squares = _squared_norm(list(grads.values()))
        norm = (self._team.sum(squares) if self._sharded else squares).sqrt() / divisor
        skipped = (~(norm + loss).isfinite()).float()
        if self._train.clip:
            divisor = divisor * ((norm + 1e-6) / self._train.clip).clamp(min=1)
        for (by_muon, lr, decay), members in self._groups.items():
            if not (names := [name for name in members if name in grads and grads[name].numel()]):
                continue
            weights = [local(self._weights[name]) for name in names]
            first, chosen = [self._first[name] for name in names], [grads[name] for name in names]
            if by_muon:
                finite = [grad.div_(divisor).nan_to_num_(0, 0, 0) for grad in chosen]
                muon_step(weights, finite, first, lr * rate_factor, decay, 1 - skipped)
                continue
            second, counters = [self._second[name] for name in names], [self._counters[name] for name in names]
            beta1, beta2 = self._train.betas
            # Directly, since `torch.optim` would first import the compiler, which takes seconds.
            torch._foreach_add_(counters, 1)
            torch._fused_adamw_(
                *(weights, chosen, first, second, [], counters),
                lr=lr * rate_factor,
                beta1=beta1,
                beta2=beta2,
                weight_decay=decay,
                eps=_EPS,
                amsgrad=False,
                maximize=False,
                grad_scale=divisor,
                found_inf=skipped,
            )
            torch._foreach_sub_(counters, [skipped] * len(counters))
        for weight in self._weights.values():
            weight.grad = None
        return norm, skipped
