"""The sft recipe: fine-tuning on chats."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, override

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from raymill.config import causal
from raymill.config.schema import VARIES, Fraction, Location, with_defaults
from raymill.data.examples import Corpus
from raymill.data.index import Indexer
from raymill.demos.sft import write as write_demo
from raymill.recipes.causal import CausalRecipe

_STEPS_PER_EPOCH = 32
_OF_SPEECH_AND_SONGS = (
    "locales",
    "path_column",
    "transcript_column",
    "speech_vocab",
    "codebooks",
    "direction",
    "spaced",
    "genres",
    "extend_tokenizer",
)


class Data(causal.Data):
    max_length: Annotated[int, Field(ge=2)] = 2048
    """The most tokens of a pack; fewer if an epoch would have under 32 steps. A longer chat gets a pack to itself."""


class Lora(causal.Lora):
    r: PositiveInt = 16
    dropout: Fraction = 0.0
    targets: Annotated[list[str], Field(min_length=1)] | None = Field(default=["all-linear"])


class Model(causal.Pretrained):
    name: str = "Qwen/Qwen3-0.6B"
    lora: Lora | None = None


class Train(causal.Train):
    epochs: PositiveInt = 3
    lr: PositiveFloat = Field(default=1e-4, json_schema_extra=VARIES)
    """The peak learning rate. With an adapter, the default is 5e-4."""
    schedule: Literal["constant", "linear", "cosine"] = "linear"
    warmup: NonNegativeFloat = 0.05
    decay_norms: bool = False


class Generate(causal.Generate):
    temperature: NonNegativeFloat = 0.0


class Config(causal.Config):
    not_in_starter: ClassVar = [f"data.{name}" for name in _OF_SPEECH_AND_SONGS]
    adapter_lr: ClassVar = 5e-4

    output: Location = Field(default="runs/sft", validate_default=True)
    data: Data
    model: Model = Model()
    train: Train = Train()
    generate: Generate = Generate()

    @model_validator(mode="before")
    @classmethod
    def _lr_of_an_adapter(cls, values: Any) -> Any:
        match values:
            case {"model": {"lora": lora}} if lora is not None:
                return with_defaults(values, train={"lr": cls.adapter_lr})
        return values


class Sft(CausalRecipe[Config]):
    schema, prefers = Config, "chats"
    demo = staticmethod(write_demo)

    @override
    def index(self, indexer: Indexer) -> Corpus:
        corpus = super().index(indexer)
        train = corpus.train.sample(self.config.data.max_train_examples)
        # In full packs, a small data set would be a single step.
        room = train.total_length() // (_STEPS_PER_EPOCH * self.config.train.batch_size)
        for _, window in train.windows():
            window.pack_length = window.pack_length and max(1, min(window.pack_length, room))
        return replace(corpus, train=train)
