"""`raymill prepare distill`: the teacher runs over a corpus in this process, or in a Ray Data actor pool."""

import hashlib
import json
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import joblib
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raymill import storage
from raymill.cluster import uses_ray
from raymill.config import Scale
from raymill.config.distill import MAX_POSITIONS, POSITIONS
from raymill.data import files
from raymill.data.fingerprints import PIECE_BYTES, fingerprint, sampled_fingerprint
from raymill.errors import InputError, blame, notify
from raymill.formats import npz, zips
from raymill.prepare.distill.corpus import read_corpus
from raymill.prepare.distill.labelling import Labeller, shard_name
from raymill.prepare.distill.teacher import TeacherFiles
from raymill.prepare.distill.tokenizer import TeacherTokenizer
from raymill.prepare.distill.wordpiece import parse_replacements
from raymill.prepare.framework import Preparation, map_on_ray, refuse_unless_empty, scale_of
from raymill.process import allowed_threads
from raymill.sources.teacher_vectors.dataset import DESCRIPTION, FORMAT, STARTED
from raymill.sources.teacher_vectors.token_map import ALL, MAP, SEEN, SPECIAL, UNK, TokenMap
from raymill.storage import Location

MANIFEST = "manifest.jsonl"
# Shards are made in groups of about this many batches, so that each text finds others of its length.
_GROUP_BATCHES = 32
# With this many padded tokens, a shard whose vectors have 1,024 float32 values is as large as an npz file may be.
_MAX_SHARD_TOKENS = npz.MAX_BYTES // (1028 * 4)


@dataclass(frozen=True)
class Options:
    """As `raymill prepare distill --help` describes them."""

    layer: int | None = None
    lowercase: bool | None = None
    strip_accents: bool | None = None
    replace: Sequence[str] | None = None
    max_tokens: int = POSITIONS
    max_vocab: int | None = None
    reuse_token_map: Location | None = None
    teacher_dtype: str = "float16"
    shard_size: int = 256
    batch_size: int = 16

    def __post_init__(self) -> None:
        for name, wrong, rule in (
            ("max-tokens", not 3 <= self.max_tokens <= MAX_POSITIONS, f"from 3 to {MAX_POSITIONS:,}"),
            (
                "max-vocab",
                self.max_vocab and self.max_vocab != ALL and self.max_vocab <= len(SPECIAL),
                "-1, 0, or more than the 4 special tokens",
            ),
            ("max-vocab", self.max_vocab and self.reuse_token_map, "left out with --reuse-token-map, which fixes it"),
            ("teacher-dtype", self.teacher_dtype not in ("float16", "float32"), "float16 or float32"),
            ("shard-size", self.shard_size < 1, "at least 1"),
            ("batch-size", self.batch_size < 1, "at least 1"),
        ):
            if wrong:
                raise InputError(f"--{name}: should be {rule}")


def _reused_map(folder: str) -> TokenMap:
    """The token map of a data set, a run or its `model/`."""
    model = storage.join(folder, "model")
    return TokenMap.read(model if storage.exists(storage.join(model, MAP)) else folder)


def _earlier_max_vocab(output: str) -> int:
    """Runs may rest on a data set's token map, so it changes only if that is asked for."""
    with suppress(InputError, OSError, AttributeError, TypeError):
        return int(storage.read_json(storage.join(output, DESCRIPTION)).get("max_vocab", SEEN))
    return ALL


def _identity(teacher: TeacherFiles, options: Options, ids: np.ndarray, lengths: np.ndarray) -> dict[str, Any]:
    """What the shards depend on. The token map is not among it, so it can be changed without running the teacher."""
    weights = [replace(file, name="") for path in teacher.weights() for file in files.list_files(str(path))]
    identity = {"format": FORMAT, "--teacher": sampled_fingerprint(weights), "--layer": options.layer}
    identity |= {"--shard-size": options.shard_size, "--teacher-dtype": options.teacher_dtype}
    if sum(file.size for file in weights) > PIECE_BYTES:
        identity["--teacher's content"] = fingerprint(weights)
    content = hashlib.sha256(ids.data)
    content.update(lengths.astype(np.int64).data)
    return identity | {"corpus or tokenisation": content.hexdigest()[:32]}


class _Distill(Preparation):
    unit = "texts"

    def __init__(self, teacher: TeacherFiles, corpus: Location, output: str, options: Options, scale: Scale) -> None:
        self.teacher, self.output, self.options, self.scale = teacher, output, options, scale
        rules = None if options.replace is None else parse_replacements(options.replace)
        self.tokenizer = tokenizer = TeacherTokenizer.read(
            teacher, lowercase=options.lowercase, strip_accents=options.strip_accents, replacements=rules
        )
        with blame("--corpus"):
            location = storage.stat(storage.resolve(corpus)).location
            self.corpus = read_corpus(location, tokenizer.backend, options.max_tokens)
        self.lengths = lengths = pc.list_value_length(self.corpus.table["ids"]).to_numpy()
        self.total = len(lengths)
        self.shards = [storage.join(output, shard_name(n)) for n in range(-(-self.total // options.shard_size))]
        if min(options.shard_size, self.total) * lengths.max() > _MAX_SHARD_TOKENS:
            raise InputError(f"--shard-size: should be at most {_MAX_SHARD_TOKENS // lengths.max():,} for these texts")
        ids = pc.list_flatten(self.corpus.table["ids"]).to_numpy()
        self.counts = np.bincount(ids, minlength=len(tokenizer.tokens))
        self.max_vocab = _earlier_max_vocab(output) if options.max_vocab is None else options.max_vocab
        self.token_map = TokenMap.build(tokenizer.tokens, tokenizer.special, self.counts, self.max_vocab)
        if options.reuse_token_map:
            with blame("--reuse-token-map"):
                self.token_map = tokenizer.named(_reused_map(storage.resolve(options.reuse_token_map)))
        self.identity = _identity(teacher, options, ids, lengths)

    def check_output(self) -> None:
        if not (storage.is_folder(self.output) and STARTED in storage.list_names(self.output)):
            refuse_unless_empty(self.output)

    def begin(self) -> int:
        present, marker = set(storage.list_names(self.output)), storage.join(self.output, STARTED)
        if any(name.endswith(".npz") and not zips.is_litter(name) for name in present):
            before = storage.read_json(marker)
            for key, value in self.identity.items():
                if not isinstance(before, dict) or before.get(key, value) != value:
                    raise InputError(
                        f"--output: {self.output} holds a data set with another {key}; choose a new folder"
                    )
        else:
            storage.write_json(marker, self.identity)
        notify(f"{self.total:,} texts ({self.lengths.sum():,} tokens): {self.tokenizer.normalisation}")
        size, samples = self.options.shard_size, np.arange(self.total)
        table = pa.table({"sample": samples, "shard": samples // size, "ids": self.corpus.table["ids"]})
        group_size = max(1, _GROUP_BATCHES * self.options.batch_size // size) * size
        groups = (table.slice(at, group_size) for at in range(0, self.total, group_size))
        # A whole group is done again, so that its batches, and with them its rounding, are the same.
        self.pending = [g for g in groups if not present >= set(map(shard_name, g["shard"].unique().to_pylist()))]
        return self.total - sum(map(len, self.pending))

    def make_shards(self) -> Generator[int]:
        scale = self.scale
        labeller = partial(Labeller, self.teacher, self.output, self.options.teacher_dtype, self.options.batch_size)
        if not uses_ray(scale):
            # Two groups at a time, so that the teacher has work while one is being written.
            threads = allowed_threads(joblib.cpu_count())
            with ThreadPoolExecutor(2, "raymill-shards") as groups, closing(labeller(scale.device, threads)) as label:
                yield from groups.map(label, self.pending)
            return
        yield from map_on_ray(labeller, self.pending, scale)

    def finish(self) -> dict[str, Any]:
        options, size, lengths = self.options, self.options.shard_size, self.lengths
        storage.delete(storage.join(self.output, DESCRIPTION))
        self.token_map.write(self.output)
        with storage.open_output(storage.join(self.output, MANIFEST)) as file:
            texts = (text for chunk in self.corpus.table["text"].chunks for text in chunk.to_pylist())
            for sample, (text, tokens) in enumerate(zip(texts, lengths.tolist(), strict=True)):
                record = {"sample": sample, "text": text, "tokens": tokens}
                file.write(json.dumps(record, ensure_ascii=False).encode() + b"\n")
        unknown = 0 if (unk := self.tokenizer.special[UNK]) is None else int(self.counts[unk])
        config = self.teacher.config()
        description = {
            "format": FORMAT,
            "samples": len(lengths),
            "tokens": int(lengths.sum()),
            "vocab_size": self.token_map.size,
            "max_vocab": self.max_vocab,
            "teacher_vocab_size": len(self.token_map.ids),
            "observed_original_tokens": int(np.count_nonzero(self.counts)),
            "replaced_token_occurrences": int(self.counts[self.token_map.ids == UNK].sum()) - unknown,
            "unknown_token_occurrences": unknown,
            "reused_token_map": options.reuse_token_map and storage.resolve(options.reuse_token_map),
            "split_texts": self.corpus.split_texts,
            "empty_texts": self.corpus.empty_texts,
            "normalisation": asdict(self.tokenizer.normalisation),
            "teacher": self.teacher.name,
            "teacher_layer": options.layer,
            "token_types": not config or config.get("type_vocab_size", 0) > 1,
            "teacher_dtype": options.teacher_dtype,
            "teacher_batch_size": options.batch_size,
            "shard_size": size,
            "shards": [
                {"file": shard_name(number), "samples": len(part), "max_tokens": int(part.max())}
                for number, part in enumerate(np.split(lengths, range(size, len(lengths), size)))
            ],
        }
        storage.write_json(storage.join(self.output, DESCRIPTION), description)
        return description


def prepare_distill(
    teacher: Location,
    corpus: Location,
    output: Location,
    *,
    workers: int = 1,
    engine: str = "auto",
    device: str = "auto",
    **options: Any,
) -> dict[str, Any]:
    """Writes, or completes, the data set at `output`. Returns its dataset.json. The options are the command's."""
    scale = scale_of(workers, engine, device)
    chosen = Options(**options)
    return _Distill(TeacherFiles.of(teacher, chosen.layer), corpus, storage.resolve(output), chosen, scale).run()
