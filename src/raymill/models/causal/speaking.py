"""Text to speech."""

import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from raymill import storage
from raymill.config.causal import Generate
from raymill.errors import InputError, needs_extra, notify
from raymill.models.causal import prompts, sampling, speech_tokens
from raymill.models.causal.batching import Constraint, Tokens
from raymill.models.causal.model import CausalLM
from raymill.sources.shapes import Columns
from raymill.sources.speech import PromptFormat

# Where a long text is split: between sentences if that is enough, and else between clauses, words or characters.
_BREAKS = tuple(map(re.compile, (r"(?<=[.!?…]\s)|(?<=[。！？])", r"(?<=[,;:]\s)|(?<=[，、；])", r"(?<=\s)", r"")))


@dataclass(frozen=True)
class _Frames:
    """Allows whole frames, with a code of each codebook in turn, and then the end."""

    format: PromptFormat
    codebook_size: int
    eos: int

    def allowed(self, answer: Sequence[int]) -> Tokens:
        end, separator, size = self.format.start + 1, self.format.separator, self.codebook_size
        if answer and answer[-1] == end:
            return [self.eos]
        codes, place = divmod(len(answer), len(separator) + 1)
        if place < len(separator):
            return [separator[place]]
        first = end + 1 + codes * size % self.format.vocab
        return np.arange(first - (codes > 0 and first == end + 1), first + size)  # the end comes just before the codes

    def codes(self, answer: Sequence[int]) -> np.ndarray:
        """`[codebooks, frames]`."""
        values, codebooks = np.array(answer) - self.format.start - 2, self.format.vocab // self.codebook_size
        values = values[values >= 0]
        return values[: len(values) - len(values) % codebooks].reshape(-1, codebooks).T % self.codebook_size


def _pieces(model: CausalLM, text: str, breaks: Sequence[re.Pattern[str]] = _BREAKS) -> Iterator[list[int]]:
    """The tokens of a text whole or, if it is longer than any that the model has spoken, in pieces."""

    def tokens(part: str) -> list[int]:
        return model.encoder.literal_ids([part.strip()])[0]

    if len(whole := tokens(text)) < model.notes["longest_transcript"] or not breaks:
        yield from filter(None, [whole])
        return
    piece = ""
    for part in breaks[0].split(text):
        # A sentence is spoken alone, as in a corpus.
        if len(breaks) == len(_BREAKS) or len(tokens(piece + part)) >= model.notes["usual_transcript"]:
            yield from _pieces(model, piece, breaks[1:])
            piece = ""
        piece += part
    yield from _pieces(model, piece, breaks[1:])


def speak(model: CausalLM, inputs: Sequence[str], output: str | None, settings: Generate) -> Iterator[str]:
    """Writes a WAV file for each take of each text, and yields where."""
    with needs_extra("audio"):
        import soundfile
    if not (output and output.lower().endswith(".wav")):
        raise InputError("--output: this model speaks; name a .wav file")
    texts = prompts.read(inputs, Columns()) or [settings.prompt]
    if not all(isinstance(text, str) and text.strip() for text in texts):
        raise InputError("give the text to speak, or a .txt file with one on each line")
    files, codec = prompts.output_files(output, len(texts) * settings.takes), speech_tokens.codec_of(model, settings)
    frames = _Frames(form := PromptFormat(**model.notes["speech"]), codec.codebook_size, model.encoder.eos)
    takes = [(list(_pieces(model, str(text))), settings.seed + n) for text in texts for n in range(settings.takes)]
    asked = [[*piece, *form.newline, form.start] for pieces, _ in takes for piece in pieces]
    constraints = [Constraint(frames.allowed, seed) for pieces, seed in takes for _ in pieces]
    # Room for any real utterance, and an end for a model that has not learnt to stop.
    longest = model.notes["longest_speech"]
    length = max(longest, min(2 * longest, (model.context or 1 << 62) + 1 - max(map(len, asked))))
    answers = iter(sampling.constrained(model, asked, constraints, settings.model_copy(update={"length": length})))
    for file, (pieces, _) in zip(files, takes, strict=True):
        parts, content = [next(answers) for _ in pieces], io.BytesIO()
        if any(part[-1] != form.start + 1 for part in parts):
            notify(f"{file}: the speech is cut off: the model had not ended it within its limit")
        samples = np.concatenate([codec.decode(frames.codes(part)) for part in parts])
        soundfile.write(content, samples.clip(-1, 1), codec.output_rate, "PCM_16", format="WAV")
        storage.write_bytes(file, content.getvalue())
        yield file
