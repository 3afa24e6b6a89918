"""What a recipe gives the engine."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
from torch import Tensor, nn

from raymill.config import Config
from raymill.data.examples import Arrays, Corpus, Examples
from raymill.data.files import list_files
from raymill.data.fingerprints import sampled_fingerprint
from raymill.data.index import Indexer
from raymill.errors import InputError
from raymill.ops.segments import AttentionLayout, Bounds, Branches, Grid, Segments

# A model's forward pass returns sums over its batch: `loss`, and the `count` by which it is to be divided. An optional
# `penalty` is trained on like the loss but not reported. All others go to `Recipe.metrics` after an evaluation.
type Sums = Mapping[str, Tensor | float]


class Batch:
    """Collated arrays. `batch[name]` is on the device; `batch.host[name]` can be read without waiting for it."""

    def __init__(self, host: Arrays, device: torch.device, static_shapes: bool = False) -> None:
        self.host, self.device = host, device
        self.static_shapes = static_shapes  # it comes from `Recipe.steady`
        self.moved: dict[str, Tensor] = {}
        self._staged: dict[str, Tensor] = {}

    def staged(self, name: str) -> Tensor:
        """A host tensor, pinned for a GPU. It is a copy, since an array in Ray's object store is read-only."""
        if name not in self._staged:
            array = self.host[name]
            dtype = torch.from_numpy(np.empty(0, array.dtype)).dtype
            self._staged[name] = torch.empty(array.shape, dtype=dtype, pin_memory=self.device.type == "cuda")
            self._staged[name].numpy()[...] = array
        return self._staged[name]

    def stage(self) -> "Batch":
        for name, array in self.host.items():
            if array.dtype.kind in "biuf":
                self.staged(name)
        return self

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.moved:
            self.moved[name] = self.staged(name).to(self.device, non_blocking=True)
        return self.moved[name]

    def layout(self, lengths: str = "lengths") -> AttentionLayout:
        if not self.static_shapes:
            return Segments(self.host[lengths], self.device)
        if "bounds" in self.host:
            return Bounds(self["bounds"], len(self.host["longest"]))
        return Grid(self["slots"], [self[name] for name in self.host if name.startswith("real_keys")])

    def branches(self) -> Branches:
        """The layout of a batch with shared prefixes."""
        if self.static_shapes:
            longest = len(self.host["longest"])
            return Branches(Bounds(self["bounds"], longest), Bounds(self["key_bounds"], longest), self["keys"])
        queries, keys = (Segments(self.host[name], self.device) for name in ("lengths", "key_lengths"))
        return Branches(queries, keys, self["keys"])

    @property
    def real(self) -> Tensor | None:
        """Which labels of a static batch are no fillers. Other batches have none."""
        return self["real"] if self.static_shapes else None

    @property
    def labels(self) -> Tensor | int:
        """How many of the `targets` are real."""
        return self["real"].sum() if self.static_shapes else len(self.host["targets"])


@dataclass(frozen=True)
class Scores:
    """What decoding some validation examples gave: sums for `Recipe.metrics`, and results to show, as JSON values."""

    sums: dict[str, float]
    # The report has a column for each key. A `plot` is drawn: {"x": name, "y": name, "series": {name: [[x, y], ...]}}.
    samples: list[dict[str, Any]] = field(default_factory=list)


@dataclass(frozen=True)
class Scoring:
    limit: int  # validation examples that are decoded, at most
    group: int  # examples per call of `Recipe.score`; fixed, so that the workers do not change the result
    periodic: bool = False  # at each evaluation, and not only at the end
    # Joins validation examples into wholes, such as recordings. At the end, `Recipe.score` gets each of them too.
    wholes: Callable[[Examples], Examples] | None = None


@dataclass(frozen=True)
class Goal:
    """How a sweep reads a metric."""

    mode: Literal["min", "max"]
    upset_by: tuple[str, ...] = ()  # keys that change its unit, so that it does not compare across their values


class Recipe[C: Config, M: nn.Module](ABC):
    """One kind of model and its data. An instance is pickled to the workers, so it should hold little."""

    schema: ClassVar[type[Config]] = Config
    eval_every: ClassVar[int | None] = None
    """The default pace of evaluation in steps; None for each epoch's end."""
    needs_reference: ClassVar[bool] = False
    mixes: ClassVar[bool] = False
    """Whether `index` takes a list in `data.path`. If not, it is called for each source, whose assets must agree."""
    goals: ClassVar[Mapping[str, Goal]] = {"val_loss": Goal("min")}
    """The metrics that a sweep may rank by."""
    validation_keys: ClassVar[tuple[str, ...]] = (
        *("data.val_path", "data.val_fraction", "data.max_val_examples", "data.skip_bad", "generate.max_examples"),
    )
    """Keys that decide what is validated on, which a sweep must not vary."""

    def __init__(self, config: C, start: str | None = None) -> None:
        self.config = config
        # A folder that `save` wrote, or whatever else `model.init_from` names. `index` takes the assets from it and
        # `build` the weights. It is also how a finished model is opened for `eval`, `generate` and `export`.
        self.start = start
        self.keeps_precision = False  # `save` is only opening a checkpoint, and must not round its weights
        self.computes_loss = True  # if not, `build` may leave out what only the loss needs, such as a teacher

    @property
    def first_weights(self) -> str | None:
        """Where they are, unless they are random."""
        return self.start

    def without_loss(self) -> Self:
        """For saving a model, or generating with it."""
        (other := copy.copy(self)).computes_loss = False
        return other

    @abstractmethod
    def index(self, indexer: Indexer) -> Corpus:
        """Finds and checks the data. It runs once, before any worker starts."""

    def validation(self, indexer: Indexer, location: str) -> Examples | None:
        """The data at `location` as validation examples for the model at `start`."""
        data = self.config.data.model_copy(update={"path": location, "val_path": location})
        return type(self)(self.config.model_copy(update={"data": data}), self.start).index(indexer).val

    @abstractmethod
    def build(self, assets: Path, frozen: torch.dtype) -> M:
        """A module on the CPU whose forward pass takes a `Batch` and returns `Sums`.

        `assets` is the corpus's folder, or one that `save` wrote. Weights that are not trained may have type `frozen`.
        With `meta` as the default device it need not read weights: so it is called to plan a GPU's memory, and
        under FSDP by all workers but the first.
        """

    @abstractmethod
    def save(self, model: M, folder: Path) -> dict[str, Any] | None:
        """Writes `model/`, assets included. What it returns goes into the summary."""

    def try_saving(self, model: M, assets: Path, folder: Path) -> None:
        """Before the first step, fails as `save` would after the last. It must leave `model` as it is."""
        self.save(self.build(assets, torch.float32).eval(), folder)

    def verify(self, model: M) -> str | None:
        """Checks the model on its device before it is used. Raises `InputError`, or may return a line for the user."""
        return None

    def saved_dtype(self, model: M) -> torch.dtype:
        """The type to which `save` rounds the trained weights. The final evaluation is of the rounded ones."""
        return torch.float32

    def origin(self, assets: str) -> object:
        """What must stay the same for a run to resume, besides its data. A checkpoint holds no frozen weights."""
        return self.start and sampled_fingerprint(list_files(self.start))

    def blocks(self, model: M) -> list[nn.Module]:
        """The repeated layers: the units of gradient checkpointing and of FSDP."""
        lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
        inner = {id(module) for outer in lists for block in outer for module in block.modules()}
        return [block for outer in lists if id(outer) not in inner for block in outer]

    def steady(self, model: M, arrays: Arrays, device: torch.device, dtype: torch.dtype) -> Arrays | None:
        """A training batch filled up to one of few shapes, with the same sums and gradients; None if there is none.

        Only such batches run through compiled blocks and CUDA graphs. On them, the forward pass must read no value
        on the host, and move none to the device except through the `Batch`.
        """
        return None

    def share_prefixes(self, model: M, passes: list[Arrays], training: bool) -> list[Arrays] | None:
        """The examples of these passes in others that have fewer `lengths` and the same sums; one pass stays one."""
        return None

    def reference(self, model: M, arrays: Arrays, device: torch.device) -> Tensor:
        """With `needs_reference`: a row for each example from the untrained model. Batches get it as `reference`."""
        raise NotImplementedError

    def rates(self, model: M) -> dict[nn.Parameter, float]:
        """Peak learning rates of the parameters that do not use `train.lr`."""
        return {}

    def metrics(self, sums: Mapping[str, float]) -> dict[str, float]:
        """Validation metrics besides the loss, named without `val_`. The sums of `score` are there if it ran."""
        return {}

    def scoring(self, assets: Path) -> Scoring | None:
        """Whether and how much `score` is called."""
        return None

    def score(self, model: M, examples: list[Any]) -> Scores:
        """Decodes validation examples, as `Examples.read` gives them."""
        raise NotImplementedError

    def show(self, assets: Path, example: Any) -> str:
        """One example of `Examples.read` for `raymill check`, with the part that is learnt in ⟦ ⟧."""
        return repr(example)

    def preview(self, model: M) -> str | None:
        """Something that the model makes, logged after each epoch."""
        return None

    def generate(self, model: M, inputs: Sequence[str], output: str | None) -> Iterator[str]:
        """What `raymill generate` prints for its arguments. A recipe that makes files writes them to `output`."""
        raise InputError(f"the {self.config.recipe} recipe has nothing to generate")

    @property
    def prompt_columns(self) -> list[str]:
        """Those of a record that `prompt` may read. A recipe that has some answers records in bulk."""
        return []

    def prompt(self, model: M, record: dict[str, Any]) -> Any:
        """What a record asks, for `answer`. As a string, it is shown to the user."""
        raise InputError(f"the {self.config.recipe} recipe answers no records")

    def answer(self, model: M, prompts: Mapping[int, Any]) -> Iterator[tuple[int, str]]:
        """Each prompt's number and its answer, in any order."""
        raise NotImplementedError

    def among(self, examples: Examples) -> Callable[[Any], bool]:
        """What says whether one of these examples is the answer to a prompt."""
        return lambda prompt: False

    def export(self, model: M, folder: Path) -> None:
        """Writes the model in the form in which it is deployed."""
        self.save(model, folder)

    @classmethod
    def demo(cls, folder: Path) -> dict[str, Any]:
        """Writes small data into `folder`, and returns a config for it that lacks only `recipe` and `output`."""
        raise InputError("this recipe has no demo")
