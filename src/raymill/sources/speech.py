"""Utterances: speech codes in zip entries, and how they become tokens."""

from dataclasses import dataclass

import numpy as np

from raymill.data.examples import Arrays, Examples
from raymill.data.spans import Spans
from raymill.errors import InputError, blame
from raymill.formats import tensors, zips
from raymill.sources import tokens

START, END = "<speech_start>", "<speech_end>"


def speech_tokens(vocab: int) -> list[str]:
    return [START, END, *(f"<speech_{code}>" for code in range(vocab))]


def interleaved(codes: np.ndarray, codebook_size: int) -> np.ndarray:
    """`[codebooks, frames]` as one sequence, frame by frame. Each codebook has a range of values of its own."""
    return (codes.T + codebook_size * np.arange(len(codes))).ravel()


def _first_codebooks(codes: np.ndarray, size: object, vocab: int) -> np.ndarray:
    if (
        not isinstance(size, int)
        or not codes.size
        or codes.shape[:-2] != (1,)
        or codes.min() < 0
        or codes.max() >= size
    ):
        raise InputError("the codes should have the shape [1, codebooks, frames], and be below `codebook_size`")
    if vocab % size or vocab // size > codes.shape[1]:
        raise InputError(f"has {codes.shape[1]} codebooks of {size:,} codes, and data.speech_vocab is {vocab:,}")
    return interleaved(codes[0, : vocab // size], size)


def read_codes(content: bytes, vocab: int) -> np.ndarray:
    """The codes in a file that torch saved: a dict with `codes` and perhaps `codebook_size`, or a bare tensor."""
    value = tensors.load(content)
    if isinstance(value, dict) and "codes" not in value:
        raise InputError("has no `codes`")
    codes = value["codes"] if isinstance(value, dict) else value
    if not isinstance(codes, np.ndarray) or codes.dtype.kind not in "iu":
        raise InputError("the codes should be a tensor of integers")
    if isinstance(value, dict) and "codebook_size" in value:
        return _first_codebooks(codes, value["codebook_size"], vocab)
    if not codes.size or codes.size != max(codes.shape, default=1):
        raise InputError(f"the codes should be one sequence that is not empty, not of shape {list(codes.shape)}")
    if (lowest := codes.min()) < 0 or codes.max() >= vocab:
        raise InputError(
            f"the code {lowest if lowest < 0 else codes.max()} is outside 0 to {vocab - 1} (data.speech_vocab)"
        )
    return codes.ravel()


@dataclass(frozen=True)
class PromptFormat:
    """`<speech_start>`, the codes and `<speech_end>` with `separator` between them all, and then `newline`."""

    start: int  # the id of `<speech_start>`; `<speech_end>` and the codes follow it
    vocab: int
    separator: list[int]
    newline: list[int]
    speaks: bool = False  # the text comes first, and the codes are the labels

    def length(self, codes: int) -> int:
        return codes + 2 + (codes + 1) * len(self.separator) + len(self.newline)

    def prompt(self, codes: np.ndarray) -> np.ndarray:
        cells = np.empty((len(codes) + 2, 1 + len(self.separator)), np.int32)
        cells[0, 0], cells[1:-1, 0], cells[-1, 0], cells[:, 1:] = 0, codes, 1, self.separator
        cells[1:-1, 0] += 2
        cells[:, 0] += self.start
        return np.concatenate([cells.ravel()[: cells.size - len(self.separator)], np.array(self.newline, np.int32)])

    def example(self, codes: np.ndarray, transcript: np.ndarray) -> np.ndarray:
        """`transcript` ends with the EOS. Either direction has the same tokens, and so the same length."""
        prompt = self.prompt(codes)
        if not self.speaks:
            return np.concatenate([~prompt, transcript])
        spoken, newline = np.split(prompt, [len(prompt) - len(self.newline)])
        return np.concatenate([~transcript[:-1], ~newline, ~spoken[:1], spoken[1:], transcript[-1:]])


@dataclass
class Utterances(Examples):
    """Codes are read from the zip files at each use. Transcripts were tokenized by the index."""

    entries: Spans
    checks: np.ndarray  # each entry's stored size, size and CRC
    transcripts: Spans
    format: PromptFormat
    lengths: np.ndarray
    pack_length: int | None

    def read(self, ids: np.ndarray, salt: int) -> list[np.ndarray]:
        examples = []
        contents = zip(ids, self.entries.read(ids), self.transcripts.read(ids), strict=True)
        for number, raw, transcript in contents:
            try:
                codes = read_codes(zips.unpack(raw, *self.checks[number].tolist()), self.format.vocab)
            except InputError:
                archive = self.entries.locations[self.entries.file[number]]
                with blame(f"{archive}: the entry at byte {self.entries.offset[number]} has changed since indexing"):
                    raise
            examples.append(self.format.example(codes, np.frombuffer(transcript, np.int32)))
        return examples

    def fetch(self, ids: np.ndarray) -> None:
        self.entries.fetch(ids)
        self.transcripts.fetch(ids)

    def collate(self, examples: list[np.ndarray]) -> Arrays:
        return tokens.collate(examples)
