"""Plans the shards, has them made in this process or on Ray, and writes the tables of transcripts."""

import os
import re
import zlib
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from raymill import storage
from raymill.cluster import uses_ray
from raymill.config import Scale
from raymill.config.causal import hub_name_or_location
from raymill.data.fingerprints import digest
from raymill.errors import InputError, needs_extra, notify, refuse_newer
from raymill.models.causal.codecs.codec import NEUCODEC, describe
from raymill.prepare.framework import Preparation, map_on_ray, refuse_problems, refuse_unless_empty, scale_of
from raymill.prepare.multipack import transcripts as transcript_tables
from raymill.prepare.multipack.encoding import DESCRIPTION, ShardWriter, stored
from raymill.prepare.multipack.transcripts import Utterance
from raymill.sources import speech_codec
from raymill.sources.speech_codec import CodecRecord
from raymill.storage import Location

FORMAT = 1
_SPLITS = ("train", "dev", "test")
_MAX_SHARD_BYTES = 64 << 20  # of recordings, which a worker holds at once


def _groups(utterances: Sequence[Utterance], size: int) -> Iterator[list[Utterance]]:
    """A group ends by the name of its last recording, so one that is added or removed changes only its own group."""
    group, held = list[Utterance](), 0
    for utterance in utterances:
        group.append(utterance)
        held += utterance.sound.size
        chosen = zlib.crc32(digest(utterance.sound.name).encode()) % size == 0
        if chosen or len(group) == 3 * size or held > _MAX_SHARD_BYTES or utterance is utterances[-1]:
            yield group
            group, held = [], 0


class _Multipack(Preparation):
    unit = "recordings"

    def __init__(
        self, audio: str, tables: Sequence[str], output: str, codec: CodecRecord, scale: Scale, **options: Any
    ) -> None:
        self.output, self.codec, self.scale = output, codec, scale
        self.locale, self.skip_bad = options["locale"], options["skip_bad"]
        files = transcript_tables.find_tables(tables, output)
        self.utterances, self.problems = transcript_tables.read(audio, files)
        refuse_problems(self.problems, skip=bool(self.utterances))  # the others are listed with the unreadable files
        self.identity = {"--codec": codec.pin, "--codebooks": codec.codebooks, "--locale": self.locale}
        self.tables = [file.location for file in files]
        self.members: dict[str, list[Utterance]] = {}
        for split in _SPLITS:
            for group in _groups([each for each in self.utterances if each.split == split], options["shard_size"]):
                # A shard is named after its recordings, so one that has its name is up to date.
                mark = digest([(each.sound.name, each.sound.size, each.sound.modified_ns) for each in group])
                self.members[storage.join(output, "neucodec", f"{self.locale}-{split}-{mark[:16]}.zip")] = group
        self.shards, self.total = list(self.members), len(self.utterances)
        self.unreadable: dict[str, str] = {}

    def _entry(self, utterance: Utterance) -> str:
        return f"neucodec/{self.locale}/{utterance.split}/{utterance.sound.name}.pt"

    def _table(self, split: str) -> str:
        return storage.join(self.output, "data", f"{self.locale}-{split}.parquet")

    def check_output(self) -> None:
        names = storage.list_names(self.output) if storage.is_folder(self.output) else []
        before = storage.read_json(storage.join(self.output, DESCRIPTION)) if DESCRIPTION in names else None
        if not (isinstance(before, dict) and "--codec" in before):
            refuse_unless_empty(self.output)
            return
        refuse_newer(self.output, before.get("format", FORMAT), FORMAT)
        if not storage.exists(storage.join(self.output, "neucodec")):
            return
        changed = [key for key, value in self.identity.items() if before[key] != value]
        changed += ["--transcripts"] * (not self._extends(before["--transcripts"]))
        if changed:
            raise InputError(f"--output: {self.output} holds a corpus with another {changed[0]}; choose a new folder")

    def _extends(self, earlier: Sequence[str]) -> bool:
        """More tables extend a corpus, and other ones would replace it. Tables that were moved give the same shards."""

        def is_among(table: str) -> bool:  # by its location, or the end of that
            return any(own == table or own.endswith(f"/{table}") for own in self.tables)

        folder = storage.join(self.output, "neucodec")
        shards = [storage.join(folder, name) for name in storage.list_names(folder) if name.endswith(".zip")]
        moved = all(is_among(storage.name(table)) for table in earlier) and set(shards) <= set(self.shards)
        return moved or all(map(is_among, earlier))

    def _describe(self, **more: Any) -> dict[str, Any]:
        description = {"format": FORMAT, **self.identity, "--transcripts": self.tables}
        description |= {"codec": asdict(self.codec), **more}
        storage.write_json(storage.join(self.output, DESCRIPTION), description)
        return description

    def begin(self) -> int:
        self._describe()
        if self.problems:
            notify(f"{len(self.problems):,} rows are bad, and will be listed at the end; the first: {self.problems[0]}")
        counts = list(storage.in_threads(lambda shard: sum(1 for _ in stored(shard)), self.shards))
        self.pending = [
            pa.Table.from_pylist([{"shard": shard, "entry": self._entry(u), "sound": u.sound.location} for u in group])
            for (shard, group), count in zip(self.members.items(), counts, strict=True)
            if count < len(group)
        ]
        if not all(counts):
            self._withdraw()
        return sum(counts)

    def _withdraw(self) -> None:
        """Deletes the tables. A corpus cannot be trained on without them, so it is never read half updated."""
        for split in _SPLITS:
            storage.delete(self._table(split))

    def make_shards(self) -> Generator[int]:
        make = partial(ShardWriter, self.codec, self.output)
        on_ray = uses_ray(self.scale)
        for tried in (
            map_on_ray(make, self.pending, self.scale) if on_ray else map(make(self.scale.device), self.pending)
        ):
            self.unreadable |= {entry: problem for entry, problem in tried.items() if problem}
            yield len(tried)

    def finish(self) -> dict[str, Any]:
        made = [each for each in self.utterances if self._entry(each) not in self.unreadable]
        problems = [*self.problems, *sorted(self.unreadable.values())]
        refuse_problems(problems, skip=self.skip_bad and bool(made))
        for problem in problems:
            notify(f"left out: {problem}")
        counts = Counter(each.split for each in made)
        self._withdraw()
        ours = re.compile(rf"{self.locale}-({'|'.join(_SPLITS)})-[0-9a-f]{{16}}\.zip")
        for name in filter(ours.fullmatch, storage.list_names(folder := storage.join(self.output, "neucodec"))):
            if not (group := self.members.get(storage.join(folder, name))) or not counts[group[0].split]:
                storage.delete(storage.join(folder, name))
        for split in counts:
            rows = [each for each in made if each.split == split]
            columns = {
                "neucodec_path": list(map(self._entry, rows)),
                "sentence": [each.text for each in rows],
                "file_name": [each.sound.name for each in rows],
                speech_codec.COLUMN: pa.repeat(self.codec.as_json(), len(rows)),
            }
            with storage.open_output(self._table(split)) as file:
                pq.write_table(pa.table(columns), file)
        return self._describe(splits={split: counts[split] for split in _SPLITS if counts[split]}, left_out=problems)


def prepare_multipack(
    audio: Location,
    transcripts: Location | Sequence[Location],
    output: Location,
    codec: Location = NEUCODEC,
    *,
    codebooks: int | None = None,
    locale: str = "und",
    shard_size: int = 128,
    skip_bad: bool = False,
    workers: int = 1,
    engine: str = "auto",
    device: str = "auto",
) -> dict[str, Any]:
    """Writes, completes or updates the corpus at `output`. Returns its prepare.json. The options are the command's."""
    with needs_extra("audio"):
        import soundfile  # noqa: F401
    scale = scale_of(workers, engine, device)
    if not re.fullmatch(r"[a-z\d_]+", locale := locale.lower().replace("-", "_")):
        raise InputError(f"--locale: should be letters, digits and underscores, such as en_us, not {locale!r}")
    if shard_size < 1:
        raise InputError("--shard-size: should be at least 1")
    record = describe("--codec", hub_name_or_location(os.fspath(codec)), codebooks)
    tables = list(map(storage.resolve, [transcripts] if isinstance(transcripts, str | os.PathLike) else transcripts))
    options = {"locale": locale, "shard_size": shard_size, "skip_bad": skip_bad}
    return _Multipack(storage.resolve(audio), tables, storage.resolve(output), record, scale, **options).run()
