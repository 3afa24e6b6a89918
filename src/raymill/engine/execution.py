"""How a worker runs its share of a step. None of it changes what is learnt, so raymill may choose it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from raymill.config import Config
from raymill.errors import RaymillError


def may_shard(config: Config) -> bool:
    splits = config.train.optimizer in ("adamw", "adamw8bit")
    return config.scale.strategy == "fsdp" or (config.scale.strategy == "auto" and splits)


@dataclass(frozen=True)
class Execution:
    micro_batch_size: int
    gradient_checkpointing: bool = False
    sharded: bool = False
    compile: bool = False
    cuda_graphs: bool = False
    flash_attention: bool = True

    @classmethod
    def asked(cls, config: Config, workers: int) -> "Execution":
        """With the largest pass, and nothing switched on that the config leaves open."""
        train, share = config.train, -(-config.train.batch_size // workers)
        size, sharded = min(share, train.micro_batch_size or share), config.scale.strategy == "fsdp" and workers > 1
        return cls(size, bool(train.gradient_checkpointing), sharded, bool(train.compile), train.cuda_graphs)

    def thriftier(self, config: Config, workers: int) -> Iterator["Execution"]:
        """What may be done for memory when the smallest pass is too large, the cheapest first."""
        recomputing = [replace(self, gradient_checkpointing=True)] * (
            config.train.gradient_checkpointing is None and not self.gradient_checkpointing
        )
        yield from recomputing
        if may_shard(config) and workers > 1 and not self.sharded:
            yield from (replace(each, sharded=True) for each in (self, *recomputing))

    def after_out_of_memory(self, config: Config, workers: int) -> "Execution | None":
        if self.micro_batch_size > 1:
            return replace(self, micro_batch_size=-(-self.micro_batch_size // 2))
        return next(self.thriftier(config, workers), None)

    def __str__(self) -> str:
        size = f"a micro-batch of {self.micro_batch_size}"
        return ", ".join([size, *["gradient checkpointing"] * self.gradient_checkpointing, *["FSDP"] * self.sharded])


class Fallback(RaymillError):
    """A step has failed and changed nothing. It can be repeated in this other way."""

    def __init__(self, reason: str, execution: Execution, together: bool = False) -> None:
        super().__init__(reason, execution, together)
        self.reason, self.execution = reason, execution
        self.together = together  # all workers have come to this, and none is left waiting in a collective

    def __str__(self) -> str:
        return self.reason
