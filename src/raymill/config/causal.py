"""The keys that the causal recipes share."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from raymill import config, storage
from raymill.config.schema import Fraction, listed

Instrument = Literal[
    "bass", "clean", "clean0", "clean1", "distorted", "distorted0", "distorted1", "distorted2", "drums", "leads", "pads"
]


def hub_name_or_location(name: str) -> str:
    """A folder is made absolute, as a `Location` is; a hub name stays."""
    location = storage.resolve(name)
    is_path = name.startswith((".", "/", "~")) or storage.is_remote(name) or storage.exists(location)
    return location if is_path else name


HubNameOrLocation = Annotated[str, AfterValidator(hub_name_or_location)]


class Lora(config.Section):
    r: PositiveInt = 8
    """The adapter's rank."""
    alpha: PositiveFloat = 32
    """The adapter's output is scaled by `alpha / r`."""
    dropout: Fraction = 0.1
    """Dropout on the adapter's input."""
    targets: Annotated[list[str], Field(min_length=1)] | None = None
    """Names of the layers to adapt, or `all-linear`; by default peft's choice for the architecture, else all."""

    _one_is_a_list = field_validator("targets", mode="before")(listed)


class Model(config.Model):
    overrides: dict[str, Any] = Field(default={})
    """Fields of the transformers config."""
    chat_template: HubNameOrLocation | None = None
    """A Jinja file, or a model to take the chat template from. It is saved with the result."""
    teacher: HubNameOrLocation | None = None
    """A causal model with the same tokenizer. Its next-token distribution is learnt in place of the labels."""


class Pretrained(Model):
    name: str
    """A hub name or a folder. `arch:TYPE`, such as `arch:qwen3`, is a new model of that type that reads bytes."""
    from_scratch: bool = False
    """Keep the architecture and the tokenizer, and start from random weights."""
    lora: Lora | None = None
    """Train a LoRA adapter; null trains all weights."""
    quantize: Literal["nf4"] | None = None
    """`nf4` keeps the frozen linear layers under an adapter in 4 bits (QLoRA). It needs the `bitsandbytes` extra."""

    _resolve_name = field_validator("name")(hub_name_or_location)

    @model_validator(mode="before")
    @classmethod
    def _no_default_adapter_on_random_weights(cls, values: Any) -> Any:
        if isinstance(values, dict) and (values.get("from_scratch") or str(values.get("name")).startswith("arch:")):
            return {"lora": None} | values
        return values

    @model_validator(mode="after")
    def _check_start(self) -> Self:
        if self.from_scratch and self.init_from:
            raise ValueError("from_scratch and init_from exclude each other")
        if self.quantize and not self.lora:
            raise ValueError("quantize is for the frozen weights under an adapter; set model.lora too")
        if self.lora and (self.from_scratch or (self.name.startswith("arch:") and not self.init_from)):
            raise ValueError("an adapter on frozen random weights cannot learn much; set model.lora to null")
        return self


class Data(config.Data):
    max_length: Annotated[int, Field(ge=2)]
    """The tokens of one pack of examples, or of one window of text."""
    text_column: str = "text"
    """The column that holds plain text."""
    prompt_column: str = "prompt"
    """The column that holds the prompt of a pair."""
    completion_column: str = "completion"
    """The column that holds its completion."""
    chat: bool | None = None
    """Whether a pair of strings goes through the chat template; by default in sft and dpo, if there is one."""
    locales: Annotated[Annotated[list[str], Field(min_length=1)] | None, BeforeValidator(listed)] = None
    """The locales of a speech corpus to use; by default all."""
    path_column: str = "neucodec_path"
    """The column that names an utterance's entry in the zip files."""
    transcript_column: str = "sentence"
    """The column that holds its transcript."""
    speech_vocab: Annotated[int, Field(ge=1, le=1 << 20)] = 65536
    """How many values a speech code can have, unless the corpus records its codec."""
    codebooks: PositiveInt | None = None
    """Use only this many of the codebooks that `prepare` stored; by default all."""
    direction: Literal["speech_to_text", "text_to_speech"] = "speech_to_text"
    """Whether a speech corpus teaches the model to transcribe or to speak."""
    spaced: bool = False
    """Put a space between speech tokens, for models that were trained so. It doubles the length."""
    genres: Annotated[Annotated[list[str], Field(min_length=1)] | None, BeforeValidator(listed)] = None
    """Use the songs that have any of these genres, such as `rock`; by default all."""
    extend_tokenizer: bool = False
    """Make each event one token."""


class Train(config.Train):
    added_lr: PositiveFloat | None = None
    """The peak learning rate of added tokens' embeddings; by default `lr`, and if pretrained at least 1e-3."""


class Generate(config.Section):
    prompt: str = ""
    """The text to continue, when the command gives none."""
    chat: bool | None = None
    """Whether the prompt is a user's message to answer; by default, whether the model was trained on chats."""
    system: str | None = None
    """A system prompt for the chats that have none."""
    length: PositiveInt = 256
    """The most tokens to add. Tablature gets the few more that end the song, and speech as many as it needs."""
    temperature: NonNegativeFloat = 1.0
    """0 takes the likeliest token."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 0.6
    """Draw from the likeliest tokens that together have this probability."""
    top_k: NonNegativeInt = 10
    """Draw from this many of the likeliest tokens; 0 for all."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Decides the draws."""
    takes: Annotated[int, Field(ge=1, le=10_000)] = 1
    """How many songs or recordings to draw for each input, with `seed` and the seeds after it."""
    codec: HubNameOrLocation | None = None
    """The audio codec of a speech model; by default the one that its corpus recorded."""
    max_examples: NonNegativeInt = 256
    """How many validation utterances are transcribed for `val_wer` and `val_cer`."""
    ban: Annotated[list[Instrument], BeforeValidator(listed)] = Field(default=[])
    """Instruments that get no events; `clean` and `distorted` stand for all such guitars."""


class Export(config.Section):
    dtype: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The type of whole weights in `model/` and in an export. `auto` is the base model's, and fp32 without one."""


class Config(config.Config):
    data: Data
    model: Model = Model()
    generate: Generate = Generate()
    export: Export = Export()
