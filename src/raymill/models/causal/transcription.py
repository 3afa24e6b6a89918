"""Speech codes to text, and how far the text is from a reference."""

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import batched, islice

import numpy as np
from rapidfuzz.distance import Levenshtein

from raymill import storage
from raymill.config.causal import Generate
from raymill.data.files import DataFile, find_files, with_suffix
from raymill.engine.recipe import Scores
from raymill.errors import InputError, blame, notify
from raymill.formats import zips
from raymill.models.causal import sampling, speech_tokens
from raymill.models.causal.codecs.codec import MAX_SECONDS, Codec
from raymill.models.causal.model import CausalLM
from raymill.sources import pauses
from raymill.sources.frames import audio
from raymill.sources.speech import PromptFormat, interleaved, read_codes
from raymill.sources.text import too_long

GROUP = 16
_CODE_FILES = (".pt", ".pth")
_UNKNOWN_SECONDS = 20  # a piece, for a model that did not note the lengths of its utterances


def transcribe(model: CausalLM, prompts: Sequence[np.ndarray]) -> list[tuple[str, bool]]:
    """Each transcript as it is when made alone, and whether the model ended it."""
    rooms = [model.context - len(prompt) + 1 if model.context else sys.maxsize for prompt in prompts]
    # Room for any real transcript, and an end for a model that has not learnt to stop.
    most = 2 * model.notes.get("longest_transcript", 0)
    limits = [min(room, max(len(prompt), most)) for prompt, room in zip(prompts, rooms, strict=True)]
    found: dict[int, list[int]] = {}
    while waiting := [at for at in range(len(prompts)) if at not in found]:
        # Padding would change the result of a model that cannot be packed.
        batch = waiting if model.packed else waiting[:1]
        # A batch stops when its longest prompt reaches the context's end. Unfinished ones are then decoded again.
        length = min(max(limits[at] for at in batch), *(rooms[at] for at in batch))
        completions = sampling.complete(model, [prompts[at].tolist() for at in batch], length)
        for at, tokens in zip(batch, completions, strict=True):
            if tokens[-1] in model.end_tokens or len(tokens) >= limits[at]:
                found[at] = tokens[: limits[at]]
    ordered = [tokens for _, tokens in sorted(found.items())]
    texts = model.encoder.backend.decode_batch(ordered)
    return [(text.strip(), tokens[-1] in model.end_tokens) for text, tokens in zip(texts, ordered, strict=True)]


def score(model: CausalLM, examples: list[np.ndarray]) -> Scores:
    """Edits between the model's transcripts and the labels. Case and punctuation count; runs of spaces do not."""
    results = [text for text, _ in transcribe(model, [~example[example < 0] for example in examples])]
    references = model.encoder.backend.decode_batch([example[example >= 0].tolist() for example in examples])
    sums: Counter[str] = Counter()
    for result, reference in zip(results, references, strict=True):
        heard, said = result.split(), reference.split()
        sums.update(word_errors=Levenshtein.distance(heard, said), words=len(said), characters=len(" ".join(said)))
        sums.update(character_errors=Levenshtein.distance(" ".join(heard), " ".join(said)))
    return Scores(
        dict(sums), [{"reference": said, "transcript": heard} for said, heard in zip(references, results, strict=True)]
    )


def _prompt(file: DataFile, prompt_format: PromptFormat, context: int | None) -> np.ndarray:
    with blame(file.location):
        if file.size > zips.MAX_ENTRY_BYTES:
            raise InputError(f"has {file.size:,} bytes, and a code file may have {zips.MAX_ENTRY_BYTES:,}")
        prompt = prompt_format.prompt(read_codes(storage.read_bytes(file.location), prompt_format.vocab))
        if context and len(prompt) >= context:
            raise InputError(too_long(len(prompt), context))
        return prompt


def _pieces(model: CausalLM, codec: Codec, file: DataFile) -> list[np.ndarray]:
    """A recording whole or, if it is longer than any that the model has heard, in pieces of a usual length."""
    samples, notes = audio.read_sound(file.location, codec.rate, if_cut_short=notify), model.notes
    tokens_a_second = codec.frame_rate * codec.codebooks * (1 + len(notes["speech"]["separator"]))
    unknown = min(_UNKNOWN_SECONDS * tokens_a_second, (model.context or sys.maxsize) * 3 // 4)
    longest, usual = (
        min(notes.get(name, unknown) / tokens_a_second, MAX_SECONDS) for name in ("longest_speech", "usual_speech")
    )
    whole = len(samples) <= longest * codec.rate
    return [samples] if whole else [samples[start:stop] for start, stop in pauses.spans(samples, codec.rate, usual)]


def transcribe_files(model: CausalLM, inputs: Sequence[str], settings: Generate) -> Iterator[str]:
    if not inputs:
        raise InputError("name the recordings or code files (.pt) to transcribe")
    prompt_format = PromptFormat(**model.notes["speech"])
    found = (find_files(storage.resolve(path), (*_CODE_FILES, *audio.SUFFIXES)) for path in inputs)
    # Recordings beside code files are what those were made from.
    files = [file for listed in found for file in with_suffix(listed, _CODE_FILES) or listed]
    ready = {file: [_prompt(file, prompt_format, model.context)] for file in with_suffix(files, _CODE_FILES)}
    if recordings := [file for file in files if file not in ready]:
        codec = speech_tokens.codec_of(model, settings)
        for group in batched(recordings, GROUP, strict=False):
            pieces = {file: _pieces(model, codec, file) for file in group}
            codes = iter(codec.encode([piece for own in pieces.values() for piece in own]))
            for file, own in pieces.items():
                ready[file] = [prompt_format.prompt(interleaved(next(codes), codec.codebook_size)) for _ in own]
    groups = batched((prompt for file in files for prompt in ready[file]), GROUP, strict=False)
    results = (result for group in groups for result in transcribe(model, group))
    for file in files:
        parts = list(islice(results, len(ready[file])))
        if not all(ended for _, ended in parts):
            notify(f"{file.location}: the transcript is cut off: the model had not ended it within its limit")
        transcript = " ".join(text for text, _ in parts if text)
        yield f"{file.name}\t{' '.join(transcript.split())}" if len(files) > 1 else transcript
