"""The multipack recipe."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, override

import numpy as np

from raymill import storage
from raymill.data import splits
from raymill.data.examples import Corpus, Examples
from raymill.data.files import DataFile, find_files, with_suffix
from raymill.data.index import Indexer
from raymill.engine.recipe import Goal, Scores, Scoring
from raymill.errors import InputError, blame, notify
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


class Multipack(CausalRecipe[Config]):
    schema = Config
    eval_every = 25
    goals: ClassVar[Mapping[str, Goal]] = {**CausalRecipe.goals, "val_wer": Goal("min"), "val_cer": Goal("min")}

    @override
    def index(self, indexer: Indexer) -> Corpus:
        files, val_files = splits.choose(indexer, self.config.data, partial(self._find, indexer))
        source = self.source_to_train(indexer)
        if not self._is_speech(files):
            source.notes.pop("speech", None)
            train, groups = self.index_text(indexer, files, source)
        else:
            train = utterances = self._utterances(indexer, files, source)
            source.notes["longest_transcript"] = int(utterances.transcripts.size.max(initial=0)) // 4
            groups = (
                utterances.entries.file << 44 | utterances.entries.offset
            )  # a recording's transcripts stay together
        val = self._validation(indexer, val_files, source) if val_files else None
        return self.corpus(indexer, source, train, groups, val)

    @override
    def validation(self, indexer: Indexer, location: str) -> Examples:
        files = splits.validation_files(indexer, partial(self._find, indexer), "--data", location)
        return self._validation(indexer, files, self.open_source(indexer))

    def _validation(self, indexer: Indexer, files: Sequence[DataFile], source: Source) -> Examples:
        if (is_speech := self._is_speech(files)) != ("speech" in source.notes):
            raise InputError(f"{files[0].location} and the training data should both be speech or both be text")
        return self._utterances(indexer, files, source) if is_speech else self.index_text(indexer, files, source)[0]

    def _find(self, indexer: Indexer, key: str, location: str) -> tuple[splits.Files, splits.Files]:
        files = indexer.find(key, location, _SUFFIXES)
        if not self._is_speech(files):
            return splits.by_name(indexer, with_suffix(files, tables.SUFFIXES))
        groups = self._groups(key, files)
        train, dev, test = (
            [file for group in groups if group.split == split for file in (*group.tables, *group.archives)]
            for split in ("train", "dev", "test")
        )
        if key == "data.path" and not train:
            raise InputError(f"data.path: {location} holds no {{locale}}-train.parquet")
        return train, dev if key == "data.path" else dev or test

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

    def _utterances(self, indexer: Indexer, files: Sequence[DataFile], source: Source) -> Utterances:
        data, prompt_format = self.config.data, self._prompt_format(source)
        source.notes["speech"] = asdict(prompt_format)
        tokenizer = indexer.share(source.write_tokenizer)
        options = corpus.SpeechSettings(
            tokenizer, data.path_column, data.transcript_column, prompt_format, source.context
        )
        return corpus.index_speech(indexer, corpus.groups(files), options, data.max_length)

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
            for file, (transcript, ended) in zip(files[at:], transcripts, strict=False):
                if not ended:
                    notify(f"{file.location}: the transcript is cut off: the model had not ended it within its limit")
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
