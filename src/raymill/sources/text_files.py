"""A corpus as pieces that separate processes can read, and which of their text is validation data."""

import codecs
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from raymill import storage
from raymill.data.files import DataFile
from raymill.formats import tables

SUFFIXES = (".txt", ".text", ".md")
PIECE_BYTES = 4 << 20
_LOOK_AHEAD = 1 << 12
_BEFORE_WORD = re.compile(rb"(?<=[^\x00-\x20]) [!-;=-\x7f\xc3-\xe0\xe4-\xff]")
_BEFORE_CHARACTER = re.compile(rb"[^\n\x80-\xbf]|(?<!\r)\n|\Z")
_BAD_BYTE = re.compile("[\0\udc80-\udcff]")
_GOLDEN = (5**0.5 - 1) / 2


class Text(NamedTuple):
    content: str
    held_out: bool
    opens: bool = True  # it is the beginning of a document
    closes: bool = True


def _is_held_out(number: int, fraction: float) -> bool:
    """Spreads the share evenly, with no period and no need of a count. The second is held out, and the first not."""
    return fraction > 0 and ((number - 1) * _GOLDEN % 1 < fraction if number else fraction == 1)


@dataclass(frozen=True)
class Range:
    """About the bytes from `start` to `stop` of a text file, of whose characters the last `share` is held out."""

    file: DataFile = field(repr=False)  # the cache knows it by its content
    start: int
    stop: int
    share: float
    version: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def location(self) -> str:
        return self.file.location

    def _aligned(self, at: int) -> int:
        """The next place where a word begins, or failing that a character."""
        if at in (0, self.file.size):
            return at
        (ahead,) = storage.read_ranges(self.file.location, [(at - 1, _LOOK_AHEAD)])
        found = _BEFORE_WORD.search(ahead, 1) or _BEFORE_CHARACTER.search(ahead, 1)
        return at - 1 + found.start() if found else at

    def _good_lines(self, content: bytes, at: int, problems: list[str]) -> Iterator[str]:
        for line in content.splitlines(keepends=True):
            if bad := _BAD_BYTE.search(text := line.decode(errors="surrogateescape")):
                offset = len(text[: bad.start()].encode())
                cause = f"byte {line[offset]:#04x} at offset {at + offset:,}, in a line of {len(line):,} bytes"
                problems.append(f"{self.file.location}: not UTF-8 ({cause}); save the file as UTF-8")
            else:
                yield text
            at += len(line)

    def texts(self, problems: list[str]) -> Iterator[Text]:
        start, stop = self._aligned(self.start), self._aligned(self.stop)
        (content,) = storage.read_ranges(self.file.location, [(start, stop - start)])
        if content.count(b"\0") > len(content) // 64 or content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            problems.append(f"{self.file.location}: not UTF-8 text (it has zero bytes or a mark, as UTF-16 does)")
            return
        text = content.decode(errors="replace")
        if "\0" in text or ("\ufffd" in text and text.encode() != content):
            text = "".join(self._good_lines(content, start, problems))
            if self.version == 1:
                return
        text = text.replace(codecs.BOM_UTF8.decode(), "").replace("\r\n", "\n").replace("\r", "\n")
        cut, first, last = int(len(text) * (1 - self.share)), start == 0, stop == self.file.size
        if cut:
            yield Text(text[:cut], False, first, last and cut == len(text))
        if cut < len(text):
            yield Text(text[cut:], True, first and not cut, last)


@dataclass(frozen=True)
class Records:
    """Part of a table. Each record is a document, and is held out whole."""

    piece: tables.Slice
    column: str
    size: int
    fraction: float
    first: int  # the first record's place in the pattern of those held out

    @property
    def location(self) -> str:
        return self.piece.location

    def texts(self, problems: list[str]) -> Iterator[Text]:
        text_of = partial(tables.text_field, column=self.column)
        # A bad record takes a place too, so that mending it moves no other across the split.
        for place, record in enumerate(self.piece.records([self.column]), self.first):
            for _, content in self.piece.parsed([record], text_of, problems):
                yield Text(content, _is_held_out(place, self.fraction))


type Piece = Range | Records


def _ranges(file: DataFile, tail: float, version: int) -> Iterator[Range]:
    count = -(-file.size // PIECE_BYTES)
    for number in range(count):
        share = min(1.0, max(0.0, tail * count - (count - 1 - number)))
        yield Range(file, file.size * number // count, file.size * (number + 1) // count, share, version)


def pieces(
    files: Sequence[DataFile],
    column: str,
    fraction: float,
    version: int,
    sliced: Mapping[DataFile, list[tables.Slice]] | None = None,
) -> list[Piece]:
    """A text file gives its tail to validation, unless it is small enough to be held out whole, or kept whole."""
    found: list[Piece] = []
    small = fraction * sum(file.size for file in files)
    for number, file in enumerate(files):
        if file.name.lower().endswith(tables.SUFFIXES):
            parts = sliced[file] if sliced else list(tables.slices(file.location, file.size, [column]))
            found += [
                Records(part, column, file.size // len(parts), fraction, at)
                for at, part in enumerate(parts, len(found))
            ]
        else:
            found += _ranges(file, _is_held_out(number, fraction) if file.size <= small else fraction, version)
    return found


def grouped(found: Sequence[Piece]) -> Iterator[list[Piece]]:
    """Small pieces together, so that ten thousand files do not make ten thousand tasks."""
    group: list[Piece] = []
    size = 0
    for piece in found:
        if group and size + piece.size > PIECE_BYTES:
            yield group
            group, size = [], 0
        group.append(piece)
        size += piece.size
    if group:
        yield group
