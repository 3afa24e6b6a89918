"""From a teacher and a corpus to a data set. Each shard appears whole, so a stopped build goes on where it was."""

import hashlib
import json
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raymill import storage
from raymill.config.distill import MAX_POSITIONS, POSITIONS
from raymill.data import files
from raymill.data.fingerprints import PIECE_BYTES, fingerprint, sampled_fingerprint
from raymill.errors import InputError, blame
from raymill.formats import npz, zips
from raymill.prepare.distill import corpus
from raymill.prepare.distill.labelling import Labeller, Labelling, shard_name
from raymill.prepare.distill.teacher import TeacherFiles
from raymill.prepare.distill.wordpiece import WordPiece, parse_replacements
from raymill.sources.teacher_vectors.dataset import DESCRIPTION, FORMAT, STARTED
from raymill.sources.teacher_vectors.token_map import MAP, SPECIAL, UNK, TokenMap
from raymill.storage import Location

MANIFEST = "manifest.jsonl"
# Shards are made in groups of about this many batches, so that each row finds others of its length.
_GROUP_BATCHES = 32
# The tokens of a shard, padded: with vectors of 1,024 float32 values it is as large as a file may be.
_MAX_SHARD_TOKENS = npz.MAX_BYTES // (1028 * 4)
type Counts = Generator[int]


@dataclass(frozen=True)
class Options:
    """As `raymill prepare distill --help` describes them."""

    layer: int | None = None
    lowercase: bool | None = None
    strip_accents: bool | None = None
    replace: Sequence[str] | None = None
    max_tokens: int = POSITIONS
    max_vocab: int = 0
    reuse_token_map: Location | None = None
    teacher_dtype: str = "float16"
    shard_size: int = 256
    batch_size: int = 16

    def __post_init__(self) -> None:
        for name, wrong, rule in (
            ("max-tokens", not 3 <= self.max_tokens <= MAX_POSITIONS, f"from 3 to {MAX_POSITIONS:,}"),
            (
                "max-vocab",
                self.max_vocab != 0 and self.max_vocab <= len(SPECIAL),
                "0, or more than the 4 special tokens",
            ),
            ("max-vocab", self.max_vocab and self.reuse_token_map, "left out with --reuse-token-map, which fixes it"),
            ("teacher-dtype", self.teacher_dtype not in ("float16", "float32"), "float16 or float32"),
            ("shard-size", self.shard_size < 1, "at least 1"),
            ("batch-size", self.batch_size < 1, "at least 1"),
        ):
            if wrong:
                raise InputError(f"--{name}: should be {rule}")


def _wordpiece(source: TeacherFiles, options: Options) -> WordPiece:
    found = WordPiece.read(source.name, source.files()[1])
    rules = None if options.replace is None else parse_replacements(options.replace)
    given: dict[str, Any] = {
        "lowercase": options.lowercase,
        "strip_accents": options.strip_accents,
        "replacements": rules,
    }
    chosen = {name: value for name, value in given.items() if value is not None}
    return replace(found, normalisation=replace(found.normalisation, **chosen))


def _reused_map(folder: str, wordpiece: WordPiece) -> TokenMap:
    """Of a data set, a run or its `model/`, if it was made for this teacher's vocabulary."""
    model = storage.join(folder, "model")
    found = TokenMap.read(model if storage.exists(storage.join(model, MAP)) else folder)
    if len(found.ids) != len(wordpiece.tokens):
        raise InputError(f"{found.location} maps {len(found.ids):,} ids, and the teacher has {len(wordpiece.tokens):,}")
    tokens = [*SPECIAL, *[SPECIAL[UNK]] * (found.size - len(SPECIAL))]
    for token, number in zip(wordpiece.tokens, found.ids.tolist(), strict=True):
        if number >= len(SPECIAL):
            tokens[number] = token
    if found.ids[wordpiece.special].tolist() != list(range(len(SPECIAL))) or found.tokens not in (None, tokens):
        raise InputError(f"{found.location} was made for a teacher with another vocabulary")
    return replace(found, tokens=tokens)


def _claim(output: str, identity: dict[str, Any]) -> None:
    """Marks the folder as this build's, unless it holds other files or the shards of another build."""
    marker, is_folder = storage.join(output, STARTED), storage.is_folder(output)
    names = [name for name in storage.list_names(output) if not zips.is_litter(name)] if is_folder else []
    if (storage.exists(output) and not is_folder) or (names and STARTED not in names):
        raise InputError(f"--output: {output} exists and is not an empty folder")
    if any(name.endswith(".npz") for name in names):
        before = storage.read_json(marker)
        if changed := [
            key for key in identity if not isinstance(before, dict) or before.get(key, identity[key]) != identity[key]
        ]:
            raise InputError(f"--output: {output} holds a data set with another {changed[0]}; choose a new folder")
    else:
        storage.write_json(marker, identity)


def _digest(*parts: Any) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:32]


class Build:
    """Everything but the teacher's pass: `pending` goes to a `Labeller`, and then `finish` completes the data set."""

    def __init__(self, teacher: Location, text: Location, output: Location, options: Options) -> None:
        self.options, self.output, source = options, storage.resolve(output), TeacherFiles.of(teacher, options.layer)
        self.work = Labelling(source, self.output, options.teacher_dtype, options.batch_size)
        self.wordpiece = _wordpiece(source, options)
        with blame("--corpus"):
            self.rows = corpus.read(storage.stat(storage.resolve(text)).location, self.wordpiece, options.max_tokens)
        self.lengths = pc.list_value_length(self.rows.table["ids"]).to_numpy()
        if min(options.shard_size, len(self.lengths)) * self.lengths.max() > _MAX_SHARD_TOKENS:
            raise InputError(
                f"--shard-size: should be at most {_MAX_SHARD_TOKENS // self.lengths.max():,} for these texts"
            )
        ids = pc.list_flatten(self.rows.table["ids"]).to_numpy()
        self.counts = np.bincount(ids, minlength=len(self.wordpiece.tokens))
        self.token_map = TokenMap.build(self.wordpiece.tokens, self.wordpiece.special, self.counts, options.max_vocab)
        if options.reuse_token_map:
            with blame("--reuse-token-map"):
                self.token_map = _reused_map(storage.resolve(options.reuse_token_map), self.wordpiece)
        # What the shards depend on. The token map is not among it, so it can be changed without the teacher.
        weights = [replace(file, name="") for path in source.weights() for file in files.list_files(str(path))]
        identity = {"format": FORMAT, "--teacher": sampled_fingerprint(weights), "--layer": options.layer}
        identity |= {"--shard-size": options.shard_size, "--teacher-dtype": options.teacher_dtype}
        if sum(file.size for file in weights) > PIECE_BYTES:
            identity["--teacher's content"] = fingerprint(weights)
        _claim(self.output, identity | {"corpus or tokenisation": _digest(ids, self.lengths.astype(np.int64))})

    def pending(self) -> list[pa.Table]:
        """The rows of the shards that are not there yet, in groups."""
        size, present = self.options.shard_size, set(storage.list_names(self.output))
        samples = np.arange(len(self.lengths))
        table = pa.table({"sample": samples, "shard": samples // size, "ids": self.rows.table["ids"]})
        rows = max(1, _GROUP_BATCHES * self.options.batch_size // size) * size
        # A whole group is done again, so that its batches, and with them its rounding, are the same.
        groups = (table.slice(at, rows) for at in range(0, len(table), rows))
        return [group for group in groups if not present >= set(map(shard_name, group["shard"].unique().to_pylist()))]

    def finish(self) -> dict[str, Any]:
        options, size, lengths = self.options, self.options.shard_size, self.lengths
        storage.delete(storage.join(self.output, DESCRIPTION))
        self.token_map.write(self.output)
        with storage.open_output(storage.join(self.output, MANIFEST)) as file:
            texts = (text for chunk in self.rows.table["text"].chunks for text in chunk.to_pylist())
            for sample, (text, tokens) in enumerate(zip(texts, lengths.tolist(), strict=True)):
                file.write(
                    json.dumps({"sample": sample, "text": text, "tokens": tokens}, ensure_ascii=False).encode() + b"\n"
                )
        unknown = int(self.counts[self.wordpiece.special[UNK]])
        description = {
            "format": FORMAT,
            "samples": len(lengths),
            "tokens": int(lengths.sum()),
            "vocab_size": self.token_map.size,
            "teacher_vocab_size": len(self.token_map.ids),
            "observed_original_tokens": int(np.count_nonzero(self.counts)),
            "replaced_token_occurrences": int(self.counts[self.token_map.ids == UNK].sum()) - unknown,
            "unknown_token_occurrences": unknown,
            "reused_token_map": options.reuse_token_map and storage.resolve(options.reuse_token_map),
            "split_texts": self.rows.split_texts,
            "empty_texts": self.rows.empty_texts,
            "normalisation": asdict(self.wordpiece.normalisation),
            "teacher": self.work.source.name,
            "teacher_layer": options.layer,
            "teacher_dtype": options.teacher_dtype,
            "teacher_batch_size": options.batch_size,
            "shard_size": size,
            "shards": [
                {"file": shard_name(number), "samples": len(part), "max_tokens": int(part.max())}
                for number, part in enumerate(np.split(lengths, range(size, len(lengths), size)))
            ],
        }
        storage.write_json(storage.join(self.output, DESCRIPTION), description)
        for name in storage.list_names(self.output):
            if name.startswith(".") and name.endswith(".partial"):  # what a killed build was writing
                storage.delete(storage.join(self.output, name))
        return description


def label_here(make: Callable[[], Labeller], tables: Sequence[pa.Table]) -> Counts:
    """Two groups at a time, so that the teacher has work while one is being written."""
    with ThreadPoolExecutor(2, "raymill-shards") as groups, closing(make()) as labeller:
        yield from groups.map(labeller, tables)
