"""gpt's keys and defaults."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator, model_validator

from raymill import config
from raymill.config import causal
from raymill.config.schema import Fraction


class Data(causal.Data):
    max_length: Annotated[int, Field(ge=2)] = 64
    """The tokens of a window, and the model's context."""
    merges: Annotated[int, Field(ge=0, le=1 << 20)] = 200
    """The merges of the BPE tokenizer that is trained on the data; 0 reads bytes."""
    tokenizer: str | None = None
    """An existing tokenizer to use instead: a hub name or a folder."""

    @field_validator("tokenizer")
    @classmethod
    def _resolve(cls, name: str | None) -> str | None:
        return name and causal.hub_name_or_location(name)


class Model(causal.Model):
    arch: Literal["llama", "gpt"] = "llama"
    """`llama` has RMSNorm, rotary positions and SwiGLU; `gpt` has LayerNorm, learned positions and GELU."""
    hidden: PositiveInt = 48
    """The width."""
    heads: PositiveInt = 4
    """Attention heads."""
    layers: PositiveInt = 6
    """Transformer blocks."""
    feed_forward: PositiveInt | None = None
    """The feed-forward's width; by default twice `hidden`."""
    dropout: Fraction = 0.0
    """Dropout on the embeddings, the attention weights and what each sublayer adds."""
    experts: Annotated[int, Field(ge=2)] | None = None
    """Make llama's feed-forward a mixture of this many, of which each token takes one."""
    balance: NonNegativeFloat = 0.01
    """The weight of the loss that spreads tokens over the experts."""

    @model_validator(mode="after")
    def _check_shape(self) -> Self:
        if self.init_from:
            return self
        if self.hidden % self.heads:
            raise ValueError(f"hidden ({self.hidden}) is no multiple of heads ({self.heads})")
        if self.arch == "llama" and self.hidden // self.heads % 2:
            raise ValueError(f"rotary positions need an even hidden / heads, not {self.hidden} / {self.heads}")
        if self.arch == "gpt" and self.experts:
            raise ValueError("experts need arch: llama")
        return self


class Train(config.Train):
    epochs: PositiveInt = 25
    batch_size: PositiveInt = 24
    optimizer: str = "muon"
    lr: PositiveFloat = 1e-2
    schedule: Literal["constant", "linear", "cosine"] = "linear"
    betas: tuple[Fraction, Fraction] = (0.9, 0.99)
    weight_decay: NonNegativeFloat = 0.1
    decay_norms: bool = False


class Config(causal.Config):
    data: Data
    model: Model = Model()
    train: Train = Train()

    @model_validator(mode="after")
    def _check_tokenizer(self) -> Self:
        if self.data.tokenizer and self.model.init_from:
            raise ValueError("data.tokenizer and model.init_from exclude each other: a model keeps its tokenizer")
        return self
