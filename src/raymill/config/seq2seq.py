"""seq2seq's keys and defaults."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from raymill import config
from raymill.config.schema import Fraction

MAX_FRAMES = 4096
MAX_BINS = 1 << 14
MAX_LABELS = 2 * MAX_FRAMES

Features = Literal["mel_power", "log_mel", "cqt", "log_cqt", "plain"]


class Data(config.Data):
    frames: Annotated[int, Field(ge=1, le=MAX_FRAMES)] | None = None
    """Frames in a record: by default what `prepare` wrote, or else 127."""
    bins: Annotated[int, Field(ge=1, le=MAX_BINS)] | None = None
    """Values in a frame; by default as many as the records' size implies."""
    features: Features | None = None
    """What the frames hold: by default what `prepare` wrote, or else `cqt` for 264 bins and `mel_power` for others."""
    inputs_feature: str = "inputs_embeds"
    """The feature that holds the frames, as raw float32 bytes or as a list of floats."""
    labels_feature: str = "labels"
    """The feature that holds the tokens, of which the last is 0."""
    recording_feature: str = "recording"
    """The feature, if there is one, that names a record's recording. Whole recordings are held out for validation."""
    vocab_size: Annotated[int, Field(ge=3, le=1 << 20)] | None = None
    """For tokens that are not piano notes: how many there are. 0 ends a sequence, and the last is for padding."""


class Model(config.Model):
    hidden: PositiveInt = 512
    """The model's width."""
    heads: PositiveInt = 8
    """Attention heads."""
    head_size: PositiveInt = 64
    """The width of each head."""
    feed_forward: PositiveInt = 1024
    """The width of the ReLU layers."""
    layers: PositiveInt = 8
    """Layers of the encoder, and of the decoder."""
    dropout: Fraction = 0.1
    """Wherever T5 has it, attention included."""
    relative_buckets: Annotated[int, Field(ge=4, le=128)] = 32
    """The classes of distance for which attention learns a bias."""
    projection: bool | None = None
    """A linear layer from a frame to the model's width; by default there is one when the two differ."""
    positions: bool = True
    """A learned vector for each place in the segment, added to its frame."""


class Train(config.Train):
    epochs: PositiveInt = 40
    batch_size: PositiveInt = 128
    lr: PositiveFloat = 1e-4
    weight_decay: NonNegativeFloat = 0.0
    keep_checkpoints: PositiveInt = 10
    label_smoothing: Fraction = 0.0
    """The share of each label's probability that is spread over the vocabulary in training. `val_loss` has none."""


class Generate(config.Section):
    beams: Annotated[int, Field(ge=1, le=1024)] = 32
    """The width of the beam search."""
    max_tokens: Annotated[int, Field(ge=1, le=MAX_LABELS)] | None = None
    """The most tokens for one segment; by default twice its frames, and 176 more for whole notes."""
    max_examples: NonNegativeInt = 512
    """How many validation segments are decoded for `val_note_f1`."""
    max_recordings: NonNegativeInt | None = None
    """How many whole validation recordings are transcribed and scored at the end; by default all."""
    sample_rate: Annotated[int, Field(ge=1000, le=192_000)] | None = None
    """For audio, with a model of records that `prepare` did not write: the rate at which their frames were computed."""
    hop_length: Annotated[int, Field(ge=16, le=1 << 16)] | None = None
    """Likewise, the samples from one frame to the next."""
    n_fft: Annotated[int, Field(ge=16, le=1 << 16)] | None = None
    """Likewise, the size of the FFT of a mel spectrogram."""
    note_seconds: Annotated[float, Field(ge=0.01, le=60)] = 0.25
    """The length of each note, for a model of onsets alone."""
    velocity: Annotated[int, Field(ge=1, le=127)] = 80
    """Likewise, the velocity of each note."""


class Config(config.Config):
    data: Data
    model: Model = Model()
    train: Train = Train()
    generate: Generate = Generate()
