"""One interface to transformers' codecs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from raymill.data.fingerprints import model_fingerprint
from raymill.errors import InputError, needs_extra
from raymill.models.causal.codecs import mimi
from raymill.models.causal.spec import is_location, loading, readable
from raymill.sources.speech_codec import CodecRecord

NEUCODEC, NEUCODEC_CODES = "neuphonic/neucodec", 65536
MAX_SECONDS = 120  # of one recording: a codec's first layers take about 25 MB for each second
_USUAL_CODEBOOKS = 8
_LEAST_SECONDS = 0.05  # a shorter recording does not fill the windows of every codec, and gets silence after it


@dataclass(frozen=True)
class _Family:
    shape: Callable[[Any], tuple[int, int]]  # from the config: how many codebooks, and the size of each
    # From the model, its inputs and the number of codebooks: at least that many, `[1, codebooks, frames]`.
    encode: Callable[[Any, Any, int], Tensor]
    decode: Callable[[Any, Tensor], Any] = lambda model, codes: model.decode(audio_codes=codes)
    needs_torchaudio: bool = False


_ONE_CODEBOOK = _Family(
    lambda config: (1, math.prod(config.quantization_levels)),
    lambda model, inputs, _: model.encode(**inputs).audio_codes,
    needs_torchaudio=True,
)
_FAMILIES = {
    "neucodec": _ONE_CODEBOOK,
    "xcodec2": _ONE_CODEBOOK,
    "mimi": _Family(
        lambda config: (config.num_quantizers, config.codebook_size),
        lambda model, inputs, count: model.encode(inputs["input_values"], num_quantizers=count).audio_codes,
    ),
    "dac": _Family(
        lambda config: (config.n_codebooks, config.codebook_size),
        lambda model, inputs, count: model.encode(inputs["input_values"], n_quantizers=count).audio_codes,
    ),
    "encodec": _Family(
        lambda config: (config.num_quantizers, config.codebook_size),
        lambda model, inputs, _: model.encode(**inputs, bandwidth=max(model.config.target_bandwidths)).audio_codes[0],
        lambda model, codes: model.decode(codes[None], [None]),
    ),
}


def describe(key: str, name: str, codebooks: int | None = None) -> CodecRecord:
    """The codec as it is now. `key` is the option that names it."""
    with loading(key, name):
        config = transformers.AutoConfig.from_pretrained(readable(name), trust_remote_code=False)
    if config.model_type not in _FAMILIES:
        raise InputError(f"{key}: {name} is a {config.model_type} model; a codec is one of {', '.join(_FAMILIES)}")
    if config.model_type == "encodec" and (config.audio_channels > 1 or config.normalize or config.chunk_length_s):
        raise InputError(f"{key}: {name} needs two channels or scales beside its codes; choose a mono codec")
    most, size = _FAMILIES[config.model_type].shape(config)
    if codebooks is not None and not 1 <= codebooks <= most:
        raise InputError(f"{key}: {name} has {most} codebook{'s' * (most > 1)}, and cannot give {codebooks}")
    if is_location(name):
        pin = model_fingerprint(name)
    else:
        pin = Path(transformers.utils.cached_file(name, "config.json")).parent.name
    return CodecRecord(name, pin, size, codebooks or min(most, _USUAL_CODEBOOKS))


class Codec:
    def __init__(self, key: str, record: CodecRecord, device: torch.device) -> None:
        name, self.codebooks, self.codebook_size = record.name, record.codebooks, record.codebook_size
        options = {"trust_remote_code": False} | ({} if is_location(name) else {"revision": record.pin})
        with loading(key, name):
            self._model, report = transformers.AutoModel.from_pretrained(
                readable(name), dtype=torch.float32, output_loading_info=True, **options
            )
        if missing := report["missing_keys"]:  # transformers would leave them random
            raise InputError(f"{key}: {name} lacks {len(missing):,} of its weights, such as {min(missing)}")
        config = self._model.to(device).config
        self._family = _FAMILIES[config.model_type]
        if self._family.needs_torchaudio:
            with needs_extra("audio"):
                import torchaudio  # noqa: F401
        with loading(key, name):
            self._extractor = transformers.AutoFeatureExtractor.from_pretrained(readable(name), **options)
        self.rate: int = self._extractor.sampling_rate
        self.output_rate: int = getattr(config, "output_sampling_rate", self.rate)
        self.frame_rate: float = getattr(config, "frame_rate", None) or self.output_rate / config.hop_length

    def _encode_alone(self, sound: np.ndarray) -> Tensor:
        inputs = self._extractor(sound, sampling_rate=self.rate, return_tensors="pt").to(self._model.device)
        return self._family.encode(self._model, inputs, self.codebooks)[0, : self.codebooks].cpu()

    @torch.inference_mode()
    def encode(self, sounds: Sequence[np.ndarray]) -> list[np.ndarray]:
        """`[codebooks, frames]` for each recording at `rate`, as the codec gives them for that recording alone."""
        sounds = [np.pad(sound, (0, max(0, int(_LEAST_SECONDS * self.rate) - len(sound)))) for sound in sounds]
        with torch.autocast(self._model.device.type, enabled=False):
            found = mimi.encode(self._model, sounds, self.codebooks) if mimi.suits(self._model) else {}
            return [
                (found[at] if at in found else self._encode_alone(sound)).numpy() for at, sound in enumerate(sounds)
            ]

    @torch.inference_mode()
    def decode(self, codes: np.ndarray) -> np.ndarray:
        """The samples, at `output_rate`, of `[codebooks, frames]`."""
        with torch.autocast(self._model.device.type, enabled=False):
            result = self._family.decode(self._model, torch.from_numpy(codes)[None].to(self._model.device))
        return result.audio_values.flatten().cpu().numpy()
