"""The keys that all recipes share. A recipe subclasses the sections to add keys and change defaults."""

import os
import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    Tag,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import to_jsonable_python

from raymill import storage
from raymill.errors import InputError


def _resolve(value: Any) -> str:
    if isinstance(value, int) and not isinstance(value, bool):
        value = str(value)
    if not isinstance(value, str | os.PathLike) or not os.fspath(value).strip():
        raise ValueError("should be a path or URI")
    try:
        return storage.resolve(value)
    except InputError as error:
        raise ValueError(str(error)) from error


def listed(value: Any) -> Any:
    """`a` and `a,b` stand for lists."""
    return [item.strip() for item in value.split(",")] if isinstance(value, str) else value


def with_defaults(values: dict[str, Any], **sections: dict[str, Any]) -> dict[str, Any]:
    """A config's keys before validation, with other defaults for some keys of these sections."""
    given = {name: values.get(name, {}) for name in sections}
    return values | {name: sections[name] | keys for name, keys in given.items() if isinstance(keys, dict)}


# Made absolute once, where the user typed it: workers have another working directory.
Location = Annotated[str, BeforeValidator(_resolve)]
VARIES: dict[str, Any] = {"default_varies": True}  # for `json_schema_extra`, so that `raymill init` does not fix it
Fraction = Annotated[float, Field(ge=0, lt=1)]
CHANGEABLE = ("lr", "weight_decay", "clip", "betas")  # by `train.changes`, and so by population-based training


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, coerce_numbers_to_str=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_truth_values_as_numbers(cls, value: Any, info: ValidationInfo) -> Any:
        expected = str(cls.model_fields[info.field_name or ""].annotation)
        if isinstance(value, bool) and "bool" not in expected:
            raise ValueError("cannot be true or false")
        return value


def _defaults(section: Section) -> dict[str, Any]:
    fields = type(section).model_fields
    return {
        name: _defaults(value) if isinstance(value, Section) else to_jsonable_python(fields[name].default)
        for name, value in section
        if isinstance(value, Section) or not fields[name].is_required()
    }


def default_name(path: object) -> str:
    """A source's name: its path's last part that is no pattern, without endings."""
    parts = [part.partition(".")[0] for part in str(path).split("/") if not re.search(r"[*?[]", part)]
    return re.sub(r"[^\w-]+", "_", next(filter(None, reversed(parts)), "data"))


class Source(Section):
    path: Location
    weight: NonNegativeFloat | None = None
    name: Annotated[str, Field(pattern=r"^[\w-]+$")]

    @model_validator(mode="before")
    @classmethod
    def _from_a_path(cls, value: Any) -> Any:
        value = value if isinstance(value, dict | Source) else {"path": value}
        return {"name": default_name(value.get("path"))} | value if isinstance(value, dict) else value


def _check_sources(sources: list[Source]) -> list[Source]:
    names, weights = [source.name for source in sources], [source.weight for source in sources]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"two sources are named {twice[0]}; write one as {{path: ..., name: ...}}")
    if None in weights and set(weights) != {None}:
        raise ValueError(f"{names[weights.index(None)]} has no weight; give one to every source, or to none")
    if set(weights) <= {0}:
        raise ValueError("needs a source whose weight is more than 0")
    return sources


# The tags begin with a colon, by which messages leave them out.
_Paths = Annotated[
    Annotated[Location, Tag(":one")] | Annotated[list[Source], AfterValidator(_check_sources), Tag(":list")],
    Discriminator(lambda value: ":list" if isinstance(value, list | tuple) else ":one"),
]


class Data(Section):
    path: _Paths
    """A file, folder, glob or URI. A list of them, or of `{path, weight, name}`, is a mixture."""
    val_path: Location | None = None
    """Validation data. Without it: the data set's own split, else `val_fraction`."""
    val_fraction: Fraction = 0.05
    """The share held out when there is no other validation data. It does not depend on `seed`."""
    max_train_examples: PositiveInt | None = None
    """Train on a fixed random subset of this size."""
    max_val_examples: PositiveInt | None = None
    """Validate on a fixed random subset of this size."""
    skip_bad: bool = False
    """Leave out bad records that the index finds, and count them in the summary."""
    cache: Location | None = None
    """Where the index is kept; by default `cache/` in the run folder. Runs may share one."""

    @property
    def sources(self) -> list[Source]:
        """A mixture's sources; none for a single path."""
        return self.path if isinstance(self.path, list) else []

    @property
    def locations(self) -> list[str]:
        return [source.path for source in self.sources] or [str(self.path)]


class Model(Section):
    init_from: Location | None = None
    """Start from the weights of an earlier run, of its `model/` or of one of its checkpoints."""


class Train(Section):
    epochs: PositiveInt = 1
    """Passes over the training data."""
    max_steps: PositiveInt | None = None
    """The run's length in optimizer steps, in place of `epochs`."""
    max_steps_per_epoch: PositiveInt | None = None
    """End each epoch after this many steps."""
    batch_size: PositiveInt = 8
    """The examples of an optimizer step, over all workers; where examples are packed, the packs."""
    micro_batch_size: PositiveInt | None = None
    """The most examples or packs in a forward pass; by default as many as fit. Only dropout's masks depend on it."""
    lr: PositiveFloat = 1e-4
    """The peak learning rate."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls to `min_lr` after the warm-up."""
    min_lr: NonNegativeFloat = 0.0
    """The learning rate at which a linear or cosine schedule ends."""
    warmup: NonNegativeFloat = 0.0
    """The length of the warm-up: steps, or below 1 a share of the run."""
    warmup_from: Fraction = 0.0
    """The share of `lr` from which the warm-up rises."""
    optimizer: str = "adamw"
    """`adamw`; `adamw8bit` or `muon` for the layers' matrices, AdamW for the rest; or a class: `torch.optim:SGD`."""
    optimizer_args: dict[str, Any] = Field(default={})
    """Further arguments of such a class."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    """AdamW's decay rates."""
    weight_decay: NonNegativeFloat = 0.01
    """Decoupled weight decay. An optimizer class that has an argument of this name gets it."""
    decay_norms: bool = True
    """Whether weight decay also applies to biases and norms."""
    clip: PositiveFloat | None = 1.0
    """The largest gradient norm; null for no clipping."""
    changes: list[dict[str, Any]] = Field(default=[])
    """New values of `lr`, `weight_decay`, `clip` or `betas` after some steps, as in `[{step: 500, lr: 1e-4}]`."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """Of the arithmetic; trained weights are fp32. `auto`: fp32 on CPU, bf16 on CUDA, fp16 on cards without it."""
    gradient_checkpointing: bool | None = None
    """Recompute each layer in the backward pass, to save memory; by default only where nothing fits without."""
    deterministic: bool = False
    """The same bits from run to run on CUDA too, at the cost of speed."""
    compile: bool | None = None
    """Compile the model's blocks; by default on CUDA, if the run is long enough to repay it."""
    cuda_graphs: bool = True
    """On one GPU, replay steps that are one pass and leave most of its memory free as CUDA graphs."""
    eval_every: PositiveInt | None = None
    """Steps between evaluations; by default the recipe's pace. The end is always evaluated."""
    patience: PositiveInt | None = None
    """Stop after this many evaluations without a better `best_metric`, and keep the best weights."""
    best_metric: str = "val_loss"
    """What early stopping and the best checkpoint go by."""
    checkpoint_every: PositiveInt | None = None
    """Steps between checkpoints; by default as often as 2% of the training time pays for."""
    keep_checkpoints: PositiveInt = 2
    """How many of the latest checkpoints stay. The best one stays too."""
    profile: bool = False
    """Write a torch profiler trace of a few early steps to `profile.json` in the run folder."""
    callbacks: Annotated[list[str], BeforeValidator(listed)] = Field(default=[])
    """Subclasses of `raymill.Callback`, each as `module:Class`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if ":" not in self.optimizer and self.optimizer not in ("adamw", "adamw8bit", "muon"):
            raise ValueError(
                f"optimizer should be adamw, adamw8bit, muon or a class such as torch.optim:SGD, not {self.optimizer!r}"
            )
        if self.optimizer_args and ":" not in self.optimizer:
            raise ValueError("optimizer_args need an optimizer that is a class, such as torch.optim:AdamW")
        if taken := self.optimizer_args.keys() & {"lr", "weight_decay"}:
            raise ValueError(f"optimizer_args.{min(taken)} is set by train.{min(taken)}")
        if self.schedule != "constant" and self.min_lr > self.lr:
            raise ValueError(f"min_lr ({self.min_lr}) is above lr ({self.lr})")
        last = 0
        for change in self.changes:
            if type(step := change.get("step")) is not int or step <= last or change.keys() - {"step", *CHANGEABLE}:
                raise ValueError(
                    f"each of changes has a later `step` than the last, and any of {', '.join(CHANGEABLE)}"
                )
            last = step
        try:
            for change in self.changes:
                self.at(change["step"])
        except ValidationError as error:
            first = error.errors()[0]
            raise ValueError(
                f"changes: at step {change['step']}, {' '.join([*map(str, first['loc']), first['msg']])}"
            ) from None
        return self

    def changes_before(self, step: int) -> list[dict[str, Any]]:
        return [change for change in self.changes if change["step"] < step]

    def at(self, step: int) -> Self:
        """The values that hold once this many steps are done."""
        new = {key: value for change in self.changes_before(step + 1) for key, value in change.items() if key != "step"}
        return self.model_validate(dict(self) | new | {"changes": []})


class Scale(Section):
    engine: Literal["auto", "local", "ray"] = "auto"
    """`auto` is `ray` inside a Ray job, with RAY_ADDRESS set, or with several workers."""
    workers: PositiveInt = 1
    """Training processes, each with one GPU or a share of the CPUs."""
    min_workers: PositiveInt | None = None
    """On a cluster, train with as few workers as this while there is no room for more."""
    strategy: Literal["auto", "ddp", "fsdp"] = "auto"
    """`fsdp` spreads weights, gradients and optimizer state over the workers. `auto` does so if they do not fit one."""
    restarts: Annotated[int, Field(ge=0)] = 3
    """How often in a row, with no new checkpoint between, a run on Ray recovers from a lost worker or node."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """On Ray, `auto` goes by the nodes that the cluster has or can launch."""


class Log(Section):
    trackers: Annotated[list[Literal["tensorboard", "wandb", "mlflow"]], BeforeValidator(listed)] = Field(default=[])
    """Where else the metrics go. Each needs the extra of its name."""
    project: str = "raymill"
    """The project in Weights & Biases, and the experiment in MLflow."""


class Config(Section):
    recipe: str
    """A built-in recipe, or `my_package.module:MyRecipe`."""
    output: Location
    """The run folder: a path or URI."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Decides the initial weights, the order of the data and dropout."""
    data: Data
    model: Model = Model()
    train: Train = Train()
    scale: Scale = Scale()
    log: Log = Log()

    def defaults(self) -> dict[str, Any]:
        """The default of each key that has one, in the sections that this config uses."""
        return _defaults(self)

    @model_validator(mode="after")
    def _check_workers(self) -> Self:
        workers, rows = self.scale.workers, self.train.batch_size
        if workers > rows:
            raise ValueError(
                f"scale.workers ({workers}) is more than train.batch_size ({rows}), the rows of a step over all workers"
            )
        if workers > 1 and self.scale.engine == "local":
            raise ValueError(f"scale.workers is {workers}, but scale.engine: local is one process")
        if (self.scale.min_workers or 1) > workers:
            raise ValueError(f"scale.min_workers ({self.scale.min_workers}) is more than scale.workers ({workers})")
        if self.scale.strategy == "fsdp" and self.train.optimizer == "muon":
            raise ValueError("train.optimizer: muon needs whole matrices, which scale.strategy: fsdp splits; use adamw")
        return self
