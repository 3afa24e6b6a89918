"""A token for each speech code, and the notes by which a model finds its codec again."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, replace

import numpy as np

from raymill.config.causal import Data, Generate
from raymill.data.files import DataFile
from raymill.data.fingerprints import model_fingerprint
from raymill.errors import InputError, notify
from raymill.models.causal.codecs.codec import NEUCODEC, NEUCODEC_CODES, Codec, describe
from raymill.models.causal.model import CausalLM
from raymill.models.causal.spec import ModelSpec, is_location
from raymill.sources import speech, speech_codec
from raymill.sources.encoding import plain_backend
from raymill.sources.speech_codec import CodecRecord

_KEY = "generate.codec"


def _vocab(spec: ModelSpec, data: Data, files: Sequence[DataFile]) -> int:
    """How many codes there are. The training data decides it, and its codec is noted."""
    record = speech_codec.recorded(files)
    if "speech" in spec.notes:
        if record and (own := CodecRecord(**spec.notes.get("codec") or asdict(record))) != record:
            raise InputError(f"{files[0].location} has the codes of {record.name}, and the model takes {own.name}'s")
        return int(spec.notes["speech"]["vocab"])
    spec.notes.pop("codec", None)
    if (data.codebooks or 1) > (stored := record.codebooks if record else 1):
        raise InputError(f"data.codebooks: is {data.codebooks}, and the corpus has {stored}")
    if not record:
        return data.speech_vocab
    spec.notes["codec"] = asdict(record := replace(record, codebooks=data.codebooks or stored))
    return record.codebooks * record.codebook_size


def add(spec: ModelSpec, data: Data, files: Sequence[DataFile]) -> speech.PromptFormat:
    """The tokens of the corpus in these files, unless the model has them."""
    tokens = speech.speech_tokens(vocab := _vocab(spec, data, files))
    if plain_backend(spec.tokenizer).token_to_id(speech.START) is None:
        spec.add_tokens(tokens, special=True)
    backend = plain_backend(spec.tokenizer)
    start = backend.token_to_id(speech.START)
    assert start is not None
    if any(backend.token_to_id(token) != number for number, token in enumerate(tokens, start)):
        key = "data.codebooks" if "codec" in spec.notes else "data.speech_vocab"
        raise InputError(f"{key}: the model has speech tokens, but not {vocab:,} in order")
    probe = backend.encode(f"{speech.START}{' ' * data.spaced}{speech.END}\n", add_special_tokens=False).ids
    end, speaks = probe.index(start + 1), data.direction == "text_to_speech"
    prompt_format = speech.PromptFormat(start, vocab, probe[1:end], probe[end + 1 :], speaks)
    spec.notes["speech"] = asdict(prompt_format)
    return prompt_format


def notes_on(transcripts: Counter[int], spoken: Counter[int]) -> dict[str, int]:
    """From how many examples have each number of tokens. Inputs that are longer than any of them are split."""
    return {
        f"{name}_{part}": int(np.quantile(list(counts), share, weights=list(counts.values()), method="inverted_cdf"))
        for part, counts in {"transcript": transcripts, "speech": spoken}.items()
        for name, share in {"longest": 1.0, "usual": 0.9}.items()
        if counts
    }


def codec_of(model: CausalLM, settings: Generate) -> Codec:
    vocab, noted = model.notes["speech"]["vocab"], model.notes.get("codec")
    if noted and not settings.codec:
        record = CodecRecord(**noted)
        if is_location(record.name) and model_fingerprint(record.name) != record.pin:
            raise InputError(f"the model's codec, {record.name}, was moved or changed; name it as {_KEY}")
        return Codec(_KEY, record, model.lm.device)
    if not settings.codec:
        if vocab != NEUCODEC_CODES:
            raise InputError(f"the model's corpus did not record its codec; name it as {_KEY}")
        notify(f"the model's corpus did not record its codec, so it is taken for {NEUCODEC}; {_KEY} names another")
    record = describe(_KEY, name := settings.codec or NEUCODEC)
    if vocab % (size := record.codebook_size) or (noted and noted["codebook_size"] != size):
        raise InputError(f"{_KEY}: {name} has codebooks of {size:,} codes, which are not those of the model")
    return Codec(_KEY, describe(_KEY, name, vocab // size), model.lm.device)
