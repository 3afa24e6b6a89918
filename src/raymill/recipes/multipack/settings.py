"""multipack's keys and defaults."""

from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from raymill.config.schema import listed
from raymill.recipes.causal import settings as causal


class Data(causal.Data):
    max_length: Annotated[int, Field(ge=2)] = 1536
    """The tokens of a pack. A longer example gets a pack to itself, and longer plain text is split."""
    locales: Annotated[list[str], Field(min_length=1)] | None = None
    """The locales of a speech corpus to use; by default all."""
    path_column: str = "neucodec_path"
    """The column that names an utterance's entry in the zip files."""
    transcript_column: str = "sentence"
    """The column that holds its transcript."""
    speech_vocab: Annotated[int, Field(ge=1, le=1 << 20)] = 65536
    """How many values a speech code can have."""
    spaced: bool = False
    """Put a space between speech tokens, for models that were trained so. It doubles the length."""

    _one_is_a_list = field_validator("locales", mode="before")(listed)


class Model(causal.Pretrained):
    name: str = "Qwen/Qwen3-0.6B"


class Train(causal.Train):
    batch_size: PositiveInt = 1
    lr: PositiveFloat = 1e-5
    clip: PositiveFloat | None = None


class Generate(causal.Generate):
    max_examples: NonNegativeInt = 256
    """How many validation utterances are transcribed for `val_wer` and `val_cer`."""


class Config(causal.Config):
    data: Data
    model: Model = Model()
    train: Train = Train()
    generate: Generate = Generate()
