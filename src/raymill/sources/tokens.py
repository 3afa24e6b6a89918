"""Examples of tokens. An example is one int32 array, in which a token that is not a label is stored as `~id`."""

from dataclasses import dataclass

import numpy as np

from raymill.data.examples import Arrays, Examples
from raymill.data.spans import Spans


def token_ids(example: np.ndarray) -> np.ndarray:
    return np.maximum(example, ~example)


def collate(examples: list[np.ndarray]) -> Arrays:
    """One flat run of tokens. `rows` are the positions that predict a label, and `targets` those labels."""
    # An example's last token is only ever a target.
    lengths = np.array([len(example) - 1 for example in examples])
    following = np.concatenate([example[1:] for example in examples])
    rows = np.flatnonzero(following >= 0)
    return {
        "input_ids": token_ids(np.concatenate([example[:-1] for example in examples])).astype(np.int64),
        "positions": np.arange(len(following)) - np.repeat(np.cumsum(lengths) - lengths, lengths),
        "lengths": lengths,
        "rows": rows,
        "targets": following[rows].astype(np.int64),
    }


@dataclass
class StoredTokens(Examples):
    """Examples that the index has tokenized and written to the cache."""

    spans: Spans
    lengths: np.ndarray
    pack_length: int | None

    def read(self, ids: np.ndarray, salt: int) -> list[np.ndarray]:
        return [np.frombuffer(content, np.int32) for content in self.spans.read(ids)]

    def fetch(self, ids: np.ndarray) -> None:
        self.spans.fetch(ids)

    def collate(self, examples: list[np.ndarray]) -> Arrays:
        return collate(examples)
