"""From a file with a text on each line to the teacher's token ids."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched, pairwise

import pyarrow as pa
import tokenizers

from raymill import storage
from raymill.errors import InputError
from raymill.prepare.distill.tokenizer import frame
from raymill.prepare.distill.wordpiece import CONTINUATION

MAX_LINE = 1 << 22  # characters
_LINES_AT_ONCE = 8192
_SENTENCE_ENDS = frozenset(".!?…。")
_SCHEMA = pa.schema({"text": pa.large_string(), "ids": pa.large_list(pa.int32())})


@dataclass(frozen=True)
class TokenizedCorpus:
    table: pa.Table  # `text`, and `ids` from [CLS] to [SEP]
    split_texts: int  # lines that were too long, and became several texts
    empty_texts: int  # lines of which the normalisation leaves no token


def _lines(location: str) -> Iterator[str]:
    with storage.open_input(location) as raw:
        file = io.TextIOWrapper(io.BufferedReader(raw, 1 << 20), "utf-8", "surrogateescape")
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
            if len(line) > MAX_LINE:
                raise InputError(f"{location}: line {number}: a line may have {MAX_LINE:,} characters")
            # Bytes that are not UTF-8 have become surrogates, which do not encode. UTF-16 has zero bytes.
            if "\0" in line or not (line.isascii() or line.encode(errors="ignore").decode() == line):
                raise InputError(f"{location}: line {number}: not UTF-8 text; save the file as UTF-8")
            # Files joined with `cat` have a BOM in the middle too.
            if text := line.removeprefix("\ufeff").strip():
                yield text


def cuts(tokens: Sequence[str], room: int) -> list[int]:
    """Where pieces of at most `room` tokens begin: after a sentence in a piece's second half, else at a word."""
    starts = [0]
    while (last := starts[-1] + room) < len(tokens):
        words = [at for at in range(last, starts[-1], -1) if not tokens[at].startswith(CONTINUATION)]
        sentences = [at for at in words if at > last - room // 2 and tokens[at - 1][-1:] in _SENTENCE_ENDS]
        starts.append((sentences or words or [last])[0])
    return starts


def _pieces(text: str, tokenizer: tokenizers.Tokenizer, room: int) -> Iterator[tuple[str, list[int]]]:
    encoding = tokenizer.encode(text, add_special_tokens=False)
    # Other tokenizers mark the start of a word, where WordPiece marks the rest.
    inside = [False, *(word == before for before, word in pairwise(encoding.word_ids))]
    tokens = [CONTINUATION * marked + token for marked, token in zip(inside, encoding.tokens, strict=True)]
    ids, offsets, starts = encoding.ids, encoding.offsets, cuts(tokens, room)
    places = [0, *(offsets[start][0] for start in starts[1:]), len(text)]
    for number, (start, stop) in enumerate(zip(starts, [*starts[1:], len(ids)], strict=True)):
        yield text[places[number] : places[number + 1]].strip(), ids[start:stop]


def read_corpus(location: str, tokenizer: tokenizers.Tokenizer, max_tokens: int) -> TokenizedCorpus:
    first, last = frame(tokenizer)
    if (room := max_tokens - len(first) - len(last)) < 1:
        raise InputError(f"--max-tokens: the teacher's own marks take up {max_tokens - room}")
    lines, tables, split_texts, empty_texts = _lines(location), [], 0, 0
    for texts in batched(lines, _LINES_AT_ONCE):
        found: list[tuple[str, list[int]]] = []
        for text, encoding in zip(texts, tokenizer.encode_batch_fast(texts, add_special_tokens=False), strict=True):
            if len(encoding) > room:
                found += _pieces(text, tokenizer, room)
            elif len(encoding):
                found.append((text, encoding.ids))
            split_texts += len(encoding) > room
            empty_texts += not len(encoding)
        tables.append(pa.table([[text for text, _ in found], [first + ids + last for _, ids in found]], schema=_SCHEMA))
    if not any(map(len, tables)):
        raise InputError(f"{location} holds no text")
    return TokenizedCorpus(pa.concat_tables(tables), split_texts, empty_texts)
