"""Joins any source of tokens to a causal model: it indexes the files by the model's tokenizer, and may extend that."""

from collections.abc import Sequence
from dataclasses import asdict, replace

import numpy as np

from raymill.config.causal import Data
from raymill.data import splits
from raymill.data.examples import Examples, split
from raymill.data.files import DataFile
from raymill.data.index import Indexer
from raymill.errors import InputError
from raymill.models.causal import composing, event_tokens
from raymill.models.causal.spec import ModelSpec
from raymill.sources import (
    discovery,
    labels_v2,
    preferences,
    pretokenized,
    song_blocks,
    songs,
    speech,
    speech_corpus,
    text,
)
from raymill.sources.encoding import Encoder, plain_backend
from raymill.sources.shapes import Columns, first_record
from raymill.sources.templates import Template
from raymill.sources.windows import Stream, StreamSettings, Windows, index_streams


class TokenData:
    def __init__(self, indexer: Indexer, data: Data, preferred: discovery.Kind, paired: bool = False) -> None:
        self.indexer, self.data, self._preferred = indexer, data, preferred
        self._paired = paired  # the records are preferences
        self._found: dict[str, discovery.Found] = {}

    def _find(self, key: str, location: str) -> tuple[splits.Files, splits.Files]:
        # A JSON or CSV file beside others is known to be data by its answers.
        data = self.data.model_copy(update={"completion_column": "chosen"}) if self._paired else self.data
        with self.indexer.naming_originals():
            found = self._found[key] = discovery.find(self.indexer, key, location, data, self._preferred)
        if not (found.train or (found.val and key != "data.path")):
            genres = f" of data.genres ({', '.join(self.data.genres)})" if self.data.genres else ""
            raise InputError(
                f"{key}: {location} holds no {'training data' if key == 'data.path' else 'examples'}{genres}"
            )
        if self._paired and found.kind != "records":
            raise InputError(f"{key}: {location} holds no records with `chosen` and `rejected`")
        return found.train, found.val

    def choose(self) -> discovery.Found:
        train, val = splits.choose(self.indexer, self.data, self._find)
        return replace(self._found["data.path"], train=train, val=val)

    def examples(self, found: discovery.Found, spec: ModelSpec) -> tuple[Examples, Examples | None]:
        """For training and validation. `spec` gets the tokens that the data adds, and notes on that data."""
        data, val_kind = self.data, self._found.get("data.val_path", found).kind
        if data.extend_tokenizer:
            self._add_events(found if val_kind == "songs" else replace(found, val=[]), spec)
        spec.notes.pop("speech", None)
        spec.notes["songs"] = found.kind == "songs"
        fraction, val = 0.0 if found.val else data.val_fraction, None
        if found.kind == "stream":
            spec.notes["chat"] = False
            train, val = self._windows(found.train, fraction, spec)
        else:
            train, groups = self._examples(found.kind, found.train, spec)
            if isinstance(train, speech.Utterances):
                spec.notes["longest_transcript"] = int(train.transcripts.size.max(initial=0)) // 4
            if found.kind == "songs" and len(train):
                first = spec.tokenizer.decode(train.read(np.array([0]), 0)[0][:-1], skip_special_tokens=True)
                spec.notes["first_events"] = composing.header(first.split())
            train, val = split(train, fraction, groups)
        return train, self._validation(val_kind, found.val, spec) if found.val else val

    def validation(self, location: str, spec: ModelSpec) -> Examples:
        files = splits.validation_files(self.indexer, self._find, "--data", location)
        return self._validation(self._found["--data"].kind, files, spec)

    def _validation(self, kind: discovery.Kind, files: Sequence[DataFile], spec: ModelSpec) -> Examples:
        if (kind == "speech") != ("speech" in spec.notes):
            raise InputError(f"{files[0].location} and the training data should both be speech or both be text")
        if kind == "stream":
            return Windows(self._streams(files, 0.0, spec)[0], self.data.max_length, ring=False)
        return self._examples(kind, files, spec)[0]

    def _examples(
        self, kind: discovery.Kind, files: Sequence[DataFile], spec: ModelSpec
    ) -> tuple[Examples, np.ndarray]:
        """And each one's document, song or recording, which a split keeps on one side."""
        data, indexer, context = self.data, self.indexer, spec.context
        length = min(data.max_length, context or data.max_length)
        if kind == "ids":
            settings = pretokenized.IdSettings(len(spec.tokenizer), length, context, indexer.version)
            return pretokenized.index_ids(indexer, files, settings)
        prompt_format = self._add_speech_tokens(spec) if kind == "speech" else None
        tokenizer = indexer.share(spec.write_tokenizer)
        if prompt_format:
            options = speech_corpus.SpeechSettings(
                tokenizer, data.path_column, data.transcript_column, prompt_format, context
            )
            utterances = speech_corpus.index_speech(indexer, speech_corpus.groups(files), options, data.max_length)
            return utterances, utterances.entries.file << 44 | utterances.entries.offset
        if kind == "songs":
            encoder = Encoder.of(spec.tokenizer)
            marks = encoder.opening or [encoder.eos], encoder.eos
            return song_blocks.index_songs(
                indexer, files, song_blocks.BlockSettings(tokenizer, data.text_column, length, *marks)
            )
        chat = self._preferred == "chats" and bool(spec.tokenizer.chat_template) if data.chat is None else data.chat
        columns, today = Columns.of(data, chat), spec.notes.get("today")
        index = preferences.index_preferences if self._paired else text.index_text
        examples, documents, shapes = index(
            indexer, files, text.TextSettings(tokenizer, columns, today, length, context, indexer.version)
        )
        if shapes:
            first = first_record(files, [*columns.names, *preferences.COLUMNS * self._paired])
            keys = preferences.unread(first, columns) if self._paired else columns.unread(first)
            unread = ", ".join(f"`{key}`" for key in keys)
            indexer.notices.append(f"records hold {'; '.join(shapes)}" + f"; not read: {unread:.200}" * bool(unread))
        if any(shapes.values()):
            stops = Template(Encoder.of(spec.tokenizer)).stop_ids
            spec.notes["stop_tokens"] = sorted({*spec.notes.get("stop_tokens", ()), *stops})
        spec.notes.setdefault("chat", any(shapes.values()) if indexer.version > 2 else labels_v2.holds_chats(files))
        if not self._paired:
            examples.pack_length = data.max_length
            if indexer.version > 2 and any(shapes.values()):  # a chat's examples share its history
                examples.groups = documents
        return examples, documents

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
            raise InputError(
                f"data.path: {self.data.path} is shorter than one window: it gives {len(train):,} tokens to train on, "
                f"and data.max_length is {length:,}"
            )
        return Windows(train, length, ring=True), Windows(val, length, ring=False) if len(val) > 1 else None

    def _add_events(self, found: discovery.Found, spec: ModelSpec) -> None:
        if found.kind != "songs":
            raise InputError(f"data.extend_tokenizer: needs songs of events, and {self.data.path} holds none")
        listed = [event for file in found.event_lists for event in songs.listed_events(file)]
        if found.event_lists:
            self.indexer.depend_on(found.event_lists)  # they decide the ids, so a resumed run must have the same
        event_tokens.extend(
            spec, song_blocks.spellings(self.indexer, found.train + found.val, self.data.text_column, listed)
        )

    def _add_speech_tokens(self, spec: ModelSpec) -> speech.PromptFormat:
        """Unless the model has them."""
        data, tokens = self.data, speech.speech_tokens(self.data.speech_vocab)
        if plain_backend(spec.tokenizer).token_to_id(speech.START) is None:
            spec.add_tokens(tokens, special=True)
        backend = plain_backend(spec.tokenizer)
        start = backend.token_to_id(speech.START)
        assert start is not None
        if any(backend.token_to_id(token) != number for number, token in enumerate(tokens, start)):
            raise InputError(f"data.speech_vocab: the model has speech tokens, but not {data.speech_vocab:,} in order")
        probe = backend.encode(f"{speech.START}{' ' * data.spaced}{speech.END}\n", add_special_tokens=False).ids
        end = probe.index(start + 1)
        prompt_format = speech.PromptFormat(start, data.speech_vocab, probe[1:end], probe[end + 1 :])
        spec.notes["speech"] = asdict(prompt_format)
        return prompt_format
