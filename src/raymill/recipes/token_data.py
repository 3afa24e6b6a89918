"""Joins any source of tokens to a causal model: it indexes the files by the model's tokenizer, and may extend that."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, override

import numpy as np

from raymill.config.causal import Data
from raymill.data import splits
from raymill.data.examples import Examples
from raymill.data.files import DataFile
from raymill.data.index import Indexer
from raymill.data.index_windows import Indexed
from raymill.data.mixture import Mixture, each_source, mixed
from raymill.errors import InputError
from raymill.models.causal import composing, event_tokens, speech_tokens
from raymill.models.causal.spec import ModelSpec
from raymill.sources import (
    discovery,
    labels_v2,
    preferences,
    pretokenized,
    song_blocks,
    songs,
    speech_corpus,
    text,
)
from raymill.sources.encoding import Encoder
from raymill.sources.shapes import Columns, first_record
from raymill.sources.templates import Template
from raymill.sources.windows import Stream, StreamSettings, Windows, index_streams


class TokenData:
    def __init__(self, indexer: Indexer, data: Data, preferred: discovery.Kind) -> None:
        self.indexer, self.data, self._preferred = indexer, data, preferred
        self._found: dict[str, discovery.Found] = {}
        self._chats: list[bool] = []  # whether each set of records that was indexed holds any
        self._songs: dict[str, Any] = {}  # notes on the first song
        self._speech = Counter[int](), Counter[int]()  # as `speech_corpus.sizes`, of all sources

    def _discover(self, key: str, location: str, data: Data) -> discovery.Found:
        with self.indexer.naming_originals():
            found = discovery.find(self.indexer, key, location, data, self._preferred)
        if not (found.train or (found.val and key != "data.path")):
            genres = f" of data.genres ({', '.join(self.data.genres)})" if self.data.genres else ""
            raise InputError(
                f"{key}: {location} holds no {'training data' if key == 'data.path' else 'examples'}{genres}"
            )
        return found

    def _find(self, key: str, location: str) -> tuple[splits.Files, splits.Files]:
        found = self._found[key] = self._discover(key, location, self.data)
        return found.train, found.val

    def choose(self) -> list[discovery.Found]:
        """The kind of each source, and its training and validation files."""
        chosen = []
        for data in each_source(self.data):
            train, val = splits.choose(self.indexer, data, self._find)
            chosen.append(replace(self._found["data.path"], train=train, val=val))
        return chosen

    def examples(self, sources: list[discovery.Found], spec: ModelSpec) -> tuple[Examples, Examples | None]:
        """The training and validation examples. `spec` gets the tokens that the data adds, and notes on that data."""
        data, named = self.data, self._found.get("data.val_path")
        if data.direction == "text_to_speech" and all(found.kind != "speech" for found in sources):
            raise InputError("data.direction: text_to_speech needs a speech corpus, and data.path holds none")
        if data.extend_tokenizer:
            self._add_events(
                [replace(each, val=[]) if (named or each).kind != "songs" else each for each in sources], spec
            )
        spec.notes.pop("speech", None)
        spec.notes["songs"] = all(found.kind == "songs" for found in sources)
        if spoken := [file for found in sources if found.kind == "speech" for file in found.train]:
            speech_tokens.add(spec, data, spoken)  # first, so that all sources have one tokenizer
        train, val = mixed(data, [self._source(found, (named or found).kind, spec) for found in sources])
        spec.notes |= speech_tokens.notes_on(*self._speech) | self._songs
        if all(found.kind == "stream" for found in sources):
            spec.notes["chat"] = False
        elif self._chats:
            spec.notes.setdefault("chat", any(self._chats[: None if data.sources else 1]))
        if isinstance(val, Mixture):
            val.scored = [
                source.name for source, found in zip(data.sources, sources, strict=True) if found.kind == "speech"
            ]
        return train, val

    def _source(
        self, found: discovery.Found, val_kind: discovery.Kind, spec: ModelSpec
    ) -> tuple[Examples, Examples | None]:
        fraction = 0.0 if found.val else self.data.val_fraction
        if found.kind == "stream":
            train, val = self._windows(found.train, fraction, spec)
        else:
            indexed = self._indexed(found.kind, found.train, spec)
            if found.kind == "speech":
                for counts, more in zip(self._speech, speech_corpus.sizes(indexed.index), strict=True):
                    counts.update(more)
            if found.kind == "songs" and len(indexed.index) and not self._songs:
                (first,) = indexed.examples(indexed.index.some([0])).read(np.array([0]), 0)
                self._songs = composing.notes_on(spec.tokenizer.decode(first[:-1], skip_special_tokens=True).split())
            train, val = indexed.split(self.indexer, fraction)
        if found.val and self.data.val_path:
            self._refuse_unlike(val_kind, found.val, spec)
        return train, self._validation(val_kind, found.val, spec) if found.val else val

    def validation(self, location: str, spec: ModelSpec) -> Examples:
        files = splits.validation_files(self.indexer, self._find, "--data", location)
        self._refuse_unlike(kind := self._found["--data"].kind, files, spec)
        return self._validation(kind, files, spec)

    def _refuse_unlike(self, kind: discovery.Kind, files: Sequence[DataFile], spec: ModelSpec) -> None:
        if (kind == "speech") != ("speech" in spec.notes):
            raise InputError(f"{files[0].location} and the training data should both be speech or both be text")

    def _validation(self, kind: discovery.Kind, files: Sequence[DataFile], spec: ModelSpec) -> Examples:
        if kind == "stream":
            return Windows(self._streams(files, 0.0, spec)[0], self.data.max_length, ring=False)
        return self._indexed(kind, files, spec).split(self.indexer, 0)[0]

    def _indexed(self, kind: discovery.Kind, files: Sequence[DataFile], spec: ModelSpec) -> Indexed:
        data, indexer, context = self.data, self.indexer, spec.context
        length = min(data.max_length, context or data.max_length)
        if kind == "ids":
            settings = pretokenized.IdSettings(len(spec.tokenizer), length, context, indexer.version)
            return pretokenized.index_ids(indexer, files, settings)
        prompt_format = speech_tokens.add(spec, data, files) if kind == "speech" else None
        tokenizer = indexer.share(spec.write_tokenizer)
        if prompt_format:
            options = speech_corpus.SpeechSettings(
                tokenizer, data.path_column, data.transcript_column, prompt_format, context
            )
            return speech_corpus.index_speech(indexer, speech_corpus.groups(files), options, data.max_length)
        if kind == "songs":
            encoder = Encoder.of(spec.tokenizer)
            marks = encoder.opening or [encoder.eos], encoder.eos
            return song_blocks.index_songs(
                indexer, files, song_blocks.BlockSettings(tokenizer, data.text_column, length, *marks)
            )
        chat = self._preferred == "chats" and bool(spec.tokenizer.chat_template) if data.chat is None else data.chat
        columns = Columns.of(data, chat)
        reading = text.TextSettings(tokenizer, columns, spec.notes.get("today"), length, context, indexer.version)
        indexed = self._index_records(files, reading)
        if shapes := text.shapes_of(indexed.index):
            unread = ", ".join(f"`{key}`" for key in self._unread(files, columns))
            indexer.notices.append(f"records hold {'; '.join(shapes)}" + f"; not read: {unread:.200}" * bool(unread))
        if any(shapes.values()):
            stops = Template(Encoder.of(spec.tokenizer)).stop_ids
            spec.notes["stop_tokens"] = sorted({*spec.notes.get("stop_tokens", ()), *stops})
        self._chats.append(any(shapes.values()) if indexer.version > 2 else labels_v2.holds_chats(files))
        return indexed

    def _index_records(self, files: Sequence[DataFile], settings: text.TextSettings) -> Indexed:
        return text.index_text(self.indexer, files, settings, self.data.max_length)

    def _unread(self, files: Sequence[DataFile], columns: Columns) -> list[str]:
        """The keys of the first record that are not trained on."""
        return columns.unread(first_record(files, columns.names))

    def _streams(self, files: Sequence[DataFile], fraction: float, spec: ModelSpec) -> list[Stream]:
        data, tokenizer = self.data, spec.tokenizer
        if spec.context and spec.context < data.max_length:
            raise InputError(f"data.max_length is {data.max_length:,}, and the model's context is {spec.context:,}")
        opening = "".join(tokenizer.convert_ids_to_tokens(Encoder.of(tokenizer).opening))
        dtype, folder = "<u2" if len(tokenizer) <= 1 << 16 else "<i4", self.indexer.share(spec.write_tokenizer)
        settings = StreamSettings(
            folder, data.text_column, fraction, opening, tokenizer.eos_token, dtype, self.indexer.version
        )
        return index_streams(self.indexer, files, settings)

    def _windows(self, files: Sequence[DataFile], fraction: float, spec: ModelSpec) -> tuple[Examples, Examples | None]:
        (train, val), length = self._streams(files, fraction, spec), self.data.max_length
        if len(train) <= length:
            source = files[0].location if self.data.sources else self.data.path
            raise InputError(
                f"data.path: {source} is shorter than one window: it gives {len(train):,} tokens to train on, "
                f"and data.max_length is {length:,}"
            )
        return Windows(train, length, ring=True), Windows(val, length, ring=False) if len(val) > 1 else None

    def _add_events(self, sources: list[discovery.Found], spec: ModelSpec) -> None:
        if (found := discovery.pooled(sources, "songs")).kind != "songs":
            raise InputError(
                f"data.extend_tokenizer: needs songs of events, and {', '.join(self.data.locations)} holds none"
            )
        listed = [event for file in found.event_lists for event in songs.listed_events(file)]
        if found.event_lists:
            self.indexer.depend_on(found.event_lists)  # they decide the ids, so a resumed run must have the same
        event_tokens.extend(
            spec, song_blocks.spellings(self.indexer, found.train + found.val, self.data.text_column, listed)
        )


class PreferenceData(TokenData):
    """Records with a chosen and a rejected answer."""

    @override
    def _discover(self, key: str, location: str, data: Data) -> discovery.Found:
        # A JSON or CSV file beside others is known to be data by its answers.
        found = super()._discover(key, location, data.model_copy(update={"completion_column": "chosen"}))
        if found.kind != "records":
            raise InputError(f"{key}: {location} holds no records with `chosen` and `rejected`")
        return found

    @override
    def _index_records(self, files: Sequence[DataFile], settings: text.TextSettings) -> Indexed:
        return preferences.index_preferences(self.indexer, files, settings)

    @override
    def _unread(self, files: Sequence[DataFile], columns: Columns) -> list[str]:
        return preferences.unread(first_record(files, [*columns.names, *preferences.COLUMNS]), columns)
