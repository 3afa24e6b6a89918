"""Trains a byte-level BPE tokenizer, which has a token for every byte and so for any text."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import tokenizers

from raymill import storage
from raymill.data.files import DataFile
from raymill.data.index import Indexer, Part
from raymill.models.causal.spec import END_OF_TEXT, byte_level, wrap
from raymill.sources import text_files

# Of a larger corpus, this many characters of the training split are read, from places spread over it.
_FEWEST_CHARACTERS, _CHARACTERS_PER_MERGE = 1 << 22, 1 << 11
_PLACES = 32
# The trainer is quadratic in a word's length, and holds all that it is given at once.
_SNIPPET = re.compile(r"(?:\s{0,64}\S{1,64}){1,4}|\s{1,64}")


class BpeSettings(NamedTuple):
    column: str
    fraction: float
    merges: int
    joins_lines: bool  # as the events of a song are joined
    version: int


def _sample(groups: Sequence[list[text_files.Piece]], characters: int) -> Iterator[str]:
    chosen = groups[:: -(-len(groups) // max(_PLACES, 2 * characters // text_files.PIECE_BYTES)) or 1]
    for group in chosen:
        left = characters // len(chosen)
        # Bad records are reported when the corpus is tokenized.
        for text in (text for piece in group for text in piece.texts([]) if not text.held_out):
            for document in text.content[:left].split(END_OF_TEXT):
                yield from _SNIPPET.findall(document)
            if (left := left - len(text.content)) <= 0:
                break


def _train(files: Sequence[DataFile], settings: BpeSettings, target: str) -> Part:
    column, fraction, merges, joins_lines, version = settings
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=len(alphabet) + 1 + merges,
        initial_alphabet=alphabet,
        special_tokens=[END_OF_TEXT],
        show_progress=False,
    )
    groups = list(text_files.grouped(text_files.pieces(files, column, fraction, version))) if merges else []
    backend = byte_level(tokenizers.models.BPE())
    sample = _sample(groups, max(_FEWEST_CHARACTERS, _CHARACTERS_PER_MERGE * merges))
    backend.train_from_iterator((text.replace("\n", " ") if joins_lines else text for text in sample), trainer)
    storage.write_bytes(target, backend.to_str().encode())
    return Part({})


def train(indexer: Indexer, files: Sequence[DataFile], settings: BpeSettings) -> Any:
    (written,) = indexer.scan(files, settings, lambda: [partial(_train, files, settings)]).written
    return wrap(tokenizers.Tokenizer.from_str(storage.read_bytes(written).decode()))
