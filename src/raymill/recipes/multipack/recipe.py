"""The multipack recipe."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, override

import numpy as np

from raymill import storage
from raymill.data.examples import Corpus, Examples
from raymill.data.files import DataFile, find_files, with_suffix
from raymill.data.index import Indexer
from raymill.data.splits import split_files, validation_files
from raymill.engine.recipe import Goal, Scores, Scoring
from raymill.errors import InputError, blame
from raymill.formats import tables, zips
from raymill.recipes.causal.encoding import plain_backend
from raymill.recipes.causal.model import CausalLM
from raymill.recipes.causal.recipe import CausalRecipe
from raymill.recipes.causal.source import Source, read_notes
from raymill.recipes.causal.text import first_record, too_long
from raymill.recipes.multipack import corpus, demo, speech, transcription
from raymill.recipes.multipack.settings import Config
from raymill.recipes.multipack.speech import PromptFormat, Utterances

_SUFFIXES = (*tables.SUFFIXES, ".zip")
_UNREAD_SUFFIXES = (".json", ".gz", ".zst", ".csv", ".tsv", ".txt", ".arrow", ".tar")


class Multipack(CausalRecipe[Config]):
    schema = Config
    eval_every = 25
    goals: ClassVar[Mapping[str, Goal]] = {**CausalRecipe.goals, "val_wer": Goal("min"), "val_cer": Goal("min")}

    @override
    def index(self, indexer: Indexer) -> Corpus:
        files, source = self._find(indexer, "data.path", self.config.data.path), self.open_source()
        if not self._is_speech(files):
            source.notes.pop("speech", None)
            files, val_files = split_files(indexer, files, self.config.data.val_path, partial(self._find, indexer))
            texts, documents = self.index_text(indexer, files, source)
            if not val_files:
                return self.corpus(indexer, source, texts, documents)
            return Corpus(texts, self.index_text(indexer, val_files, source)[0], indexer.share(source.write))
        groups = self._groups("data.path", files)
        if not (training := [group for group in groups if group.split == "train"]):
            raise InputError(f"data.path: {self.config.data.path} holds no {{locale}}-train.parquet")
        train = self._utterances(indexer, training, source)
        dev = [group for group in groups if group.split == "dev" and not self.config.data.val_path]
        val = self._utterances(indexer, dev, source) if dev else None
        source.notes["longest_transcript"] = int(train.transcripts.size.max(initial=0)) // 4
        if dev:
            return Corpus(train, val, indexer.share(source.write))
        # Transcripts of one recording stay on one side of a split.
        return self.corpus(indexer, source, train, train.entries.file << 44 | train.entries.offset)

    @override
    def examples_at(self, indexer: Indexer, key: str, location: str, source: Source) -> Examples:
        files = self._find(indexer, key, location)
        if self._is_speech(files) != ("speech" in source.notes):
            raise InputError(f"{key}: {location} and the training data should both be speech or both be text")
        if not self._is_speech(files):
            return self.index_text(indexer, validation_files(indexer, files), source)[0]
        groups = self._groups(key, files)
        split = next(name for name in ("dev", "test", "train") if any(group.split == name for group in groups))
        chosen = [group for group in groups if group.split == split]
        indexer.notices.append(f"{key}: validating on the {split} split of {len(chosen)} of its locales")
        return self._utterances(indexer, chosen, source)

    def _find(self, indexer: Indexer, key: str, location: str) -> list[DataFile]:
        """The files to read. The user is told of others that look like data."""
        files = indexer.find(key, location, _SUFFIXES)
        files = corpus.shards(files) or files if self._is_speech(files) else with_suffix(files, tables.SUFFIXES)
        if unread := set(indexer.find(key, location, (*_SUFFIXES, *_UNREAD_SUFFIXES))) - set(files):
            first = min(file.name for file in unread)
            indexer.notices.append(
                f"{key}: {len(unread):,} of its files are not read, by their names; the first: {first}"
            )
        return files

    def _is_speech(self, files: Sequence[DataFile]) -> bool:
        """By the first record, so that a speech corpus without its zips is not read as text."""
        column = self.config.data.path_column
        records = with_suffix(files, tables.SUFFIXES)
        return (
            not records
            or bool(with_suffix(corpus.shards(files), (".zip",)))
            or column in first_record(records, [column])
        )

    def _groups(self, key: str, files: Sequence[DataFile]) -> list[corpus.Group]:
        groups, wanted = corpus.groups(files), self.config.data.locales
        if not groups:
            raise InputError(f"{key}: a speech corpus has {{locale}}-train.parquet and {{locale}}-train*.zip files")
        found = sorted({group.locale for group in groups})
        if missing := [locale for locale in wanted or () if locale.lower() not in found and key == "data.path"]:
            raise InputError(f"data.locales: the corpus has no {missing[0]}; it has {', '.join(found)}")
        chosen = [group for group in groups if not wanted or group.locale in map(str.lower, wanted)]
        if not chosen:
            raise InputError(f"{key}: holds none of data.locales; it has {', '.join(found)}")
        return chosen

    def _prompt_format(self, source: Source) -> PromptFormat:
        """Adds the speech tokens, unless the model has them."""
        data, tokens = self.config.data, speech.speech_tokens(self.config.data.speech_vocab)
        if plain_backend(source.tokenizer).token_to_id(speech.START) is None:
            source.add_tokens(tokens, special=True)
        backend = plain_backend(source.tokenizer)
        start = backend.token_to_id(speech.START)
        assert start is not None
        if any(backend.token_to_id(token) != number for number, token in enumerate(tokens, start)):
            raise InputError(f"data.speech_vocab: the model has speech tokens, but not {data.speech_vocab:,} in order")
        probe = backend.encode(f"{speech.START}{' ' * data.spaced}{speech.END}\n", add_special_tokens=False).ids
        end = probe.index(start + 1)
        return PromptFormat(start, data.speech_vocab, probe[1:end], probe[end + 1 :])

    def _utterances(self, indexer: Indexer, groups: Sequence[corpus.Group], source: Source) -> Utterances:
        data, prompt_format = self.config.data, self._prompt_format(source)
        source.notes["speech"] = asdict(prompt_format)
        tokenizer = indexer.share(source.write_tokenizer)
        options = corpus.SpeechSettings(
            tokenizer, data.path_column, data.transcript_column, prompt_format, source.context
        )
        return corpus.index_speech(indexer, groups, options, data.max_length)

    @override
    def scoring(self, assets: Path) -> Scoring | None:
        is_speech = "speech" in read_notes(assets)
        return Scoring(self.config.generate.max_examples, transcription.GROUP) if is_speech else None

    @override
    def score(self, model: CausalLM, examples: list[np.ndarray]) -> Scores:
        return transcription.score(model, examples)

    @override
    def metrics(self, sums: Mapping[str, float]) -> dict[str, float]:
        if not sums.get("words"):
            return super().metrics(sums)
        rates = {"wer": sums["word_errors"] / sums["words"], "cer": sums["character_errors"] / sums["characters"]}
        return super().metrics(sums) | rates

    @override
    def generate(self, model: CausalLM, inputs: Sequence[str], output: str | None) -> Iterator[str]:
        if output or "speech" not in model.notes:
            yield from super().generate(model, inputs, output)
            return
        if not inputs:
            raise InputError("name the code files (.pt) to transcribe")
        prompt_format = PromptFormat(**model.notes["speech"])
        files = [file for path in inputs for file in find_files(storage.resolve(path), (".pt", ".pth"))]
        prompts = [_prompt(file, prompt_format, model.context) for file in files]
        for at in range(0, len(files), transcription.GROUP):
            transcripts = transcription.transcribe(model, prompts[at : at + transcription.GROUP])
            for file, transcript in zip(files[at:], transcripts, strict=False):
                yield f"{file.name}\t{' '.join(transcript.split())}" if len(files) > 1 else transcript

    @classmethod
    @override
    def demo(cls, folder: Path) -> dict[str, Any]:
        return demo.write(folder)


def _prompt(file: DataFile, prompt_format: PromptFormat, context: int | None) -> np.ndarray:
    with blame(file.location):
        if file.size > zips.MAX_ENTRY_BYTES:
            raise InputError(f"has {file.size:,} bytes, and a code file may have {zips.MAX_ENTRY_BYTES:,}")
        prompt = prompt_format.prompt(speech.read_codes(storage.read_bytes(file.location), prompt_format.vocab))
        if context and len(prompt) >= context:
            raise InputError(too_long(len(prompt), context))
        return prompt
