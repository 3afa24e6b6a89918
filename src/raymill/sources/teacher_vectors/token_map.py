"""The map from the teacher's token ids to the student's, with the student's vocabulary."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from raymill import storage
from raymill.errors import InputError, blame
from raymill.formats import npz

MAP, VOCAB = "token_id_map.npy", "vocab.txt"
SPECIAL = ("[PAD]", "[UNK]", "[CLS]", "[SEP]")
UNK = 1
ALL, SEEN = -1, 0  # as sizes of a vocabulary


def read_vocab(location: str) -> list[str]:
    """A line's number is its token's id, so only blank lines at the end are dropped.

    Unicode's other line separators are tokens in some vocabularies.
    """
    content = storage.read_bytes(location)
    with blame(f"{location}: not UTF-8", UnicodeDecodeError):
        text = content.decode("utf-8-sig").rstrip("\r\n \t")
    if not text:
        raise InputError(f"{location} is empty")
    return [line.rstrip("\r \t") for line in text.split("\n" if "\n" in text else "\r")]


@dataclass(frozen=True, eq=False)
class TokenMap:
    ids: np.ndarray  # the student's id for each of the teacher's
    tokens: list[str] | None  # the student's, if they are known
    location: str = ""

    @property
    def size(self) -> int:
        """The size of the student's vocabulary."""
        return int(self.ids.max()) + 1

    @property
    def is_whole(self) -> bool:
        """Whether each of the teacher's tokens has an id of its own."""
        return int(np.count_nonzero(self.ids == UNK)) <= 1

    @classmethod
    def build(cls, teacher: Sequence[str], special: Sequence[int | None], counts: np.ndarray, most: int) -> "TokenMap":
        """Keeps `ALL` of the teacher's tokens, those `SEEN`, or the `most` frequent, the special ones included."""
        own = {token: number for number, token in enumerate(special) if token is not None}
        kept = np.setdiff1d(np.flatnonzero(counts + (most == ALL)), list(own))
        if most not in (ALL, SEEN):
            kept = np.sort(kept[np.argsort(-counts[kept], kind="stable")][: most - len(SPECIAL)])
        ids = np.full(len(teacher), UNK, np.int64)
        ids[[*own, *kept]] = [*own.values(), *range(len(SPECIAL), len(SPECIAL) + len(kept))]
        return cls(ids, [*SPECIAL, *(teacher[token] for token in kept.tolist())])

    @classmethod
    def of(cls, ids: np.ndarray, location: str, tokens: list[str] | None = None) -> "TokenMap":
        if ids.ndim != 1 or ids.dtype.kind not in "iu" or not len(ids):
            raise InputError(f"{location}: should be a list of integers, not {ids.dtype} of shape {ids.shape}")
        if ids.min() < 0 or not UNK <= ids.max() < len(ids) + len(SPECIAL):
            raise InputError(f"{location}: maps {len(ids):,} teacher ids to ids from {ids.min()} to {ids.max()}")
        found = cls(ids.astype(np.int64), tokens, location)
        if tokens is not None and len(tokens) != found.size:
            raise InputError(
                f"{location}: maps to {found.size:,} tokens, but the {VOCAB} beside it has {len(tokens):,}"
            )
        return found

    @classmethod
    def read(cls, folder: str) -> "TokenMap":
        location, vocab = storage.join(folder, MAP), storage.join(folder, VOCAB)
        return cls.of(npz.read_npy(location), location, read_vocab(vocab) if storage.exists(vocab) else None)

    def write(self, folder: str) -> None:
        with storage.open_output(storage.join(folder, MAP)) as file:
            np.save(file, self.ids)
        if self.tokens:
            storage.write_bytes(storage.join(folder, VOCAB), "".join(f"{token}\n" for token in self.tokens).encode())

    def spell(self, ids: np.ndarray) -> str:
        """The student's ids as text, or as numbers if its tokens are not known."""
        tokens = [self.tokens[token] if self.tokens else str(token) for token in ids.tolist()]
        if any(token.startswith(("Ġ", "▁")) for token in tokens):  # as BPE and SentencePiece write a space
            return "".join(tokens).replace("Ġ", " ").replace("▁", " ")
        return " ".join(tokens).replace(" ##", "")

    def check_same(self, other: "TokenMap") -> None:
        """An id means another token under another map, even one of the same size."""
        named = self.tokens and other.tokens
        if not np.array_equal(self.ids, other.ids) or (named and self.tokens != other.tokens):
            raise InputError(
                f"{other.location} is another token map than {self.location}; "
                "`raymill prepare distill --reuse-token-map` makes data with an earlier one"
            )
