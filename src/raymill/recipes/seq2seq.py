"""The seq2seq recipe."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, override

import numpy as np
import torch
from rapidfuzz.distance import Levenshtein

from raymill import storage
from raymill.config.seq2seq import Config
from raymill.data.examples import Arrays, Corpus, Examples
from raymill.data.files import list_files, with_suffix
from raymill.data.index import Indexer
from raymill.data.mixture import each_source, mixed
from raymill.demos.seq2seq import write as write_demo
from raymill.engine.recipe import Goal, Recipe, Scores, Scoring
from raymill.errors import InputError, blame
from raymill.formats.tfrecord import has_record_name
from raymill.models.t5 import decoding, generation, weights
from raymill.models.t5.model import Transcriber, has_projection
from raymill.ops.segments import on_grid
from raymill.sources.frames import audio, corpus, notes, recordings, segments
from raymill.sources.frames.layout import Segment


class Seq2Seq(Recipe[Config, Transcriber]):
    schema, mixes = Config, True
    demo = staticmethod(write_demo)
    goals: ClassVar[Mapping[str, Goal]] = {
        "val_loss": Goal("min", ("data.frames", "data.vocab_size")),
        "val_token_error_rate": Goal("min"),
        **{f"val_{name}": Goal("max") for name in ("accuracy", "note_f1", "precision", "recall")},
    }
    validation_keys = (*Recipe.validation_keys, "generate.max_recordings")

    @override
    def index(self, indexer: Indexer) -> Corpus:
        known, scaling = None, None
        if self.start:
            with blame("model.init_from"):
                known, scaling = weights.read_features(self.start)
                weights.check_same_shape(self.config.model, known, self.start)
        data, layout, found, prepared = self.config.data, known, list[Any](), True
        for source in each_source(data):  # the first decides the layout
            train, val, layout, by_prepare = corpus.index(indexer, source, layout)
            found, prepared = [*found, (train, val)], prepared and by_prepare
        assert layout
        train, val = mixed(data, found)
        if not len(train):
            raise InputError(f"data.path: no record is usable; the first: {indexer.skipped[0]}")
        has_projection(self.config.model, layout)
        # Weights that go on training keep the scale that they know.
        scaling = scaling or indexer.remembered(("scaling", data, layout), partial(segments.scaling, train))
        sound = audio.PREPARED if prepared else generation.sound_settings(None, layout, self.config.generate)
        return Corpus(train, val, indexer.share(partial(weights.write_features, layout, scaling, sound)))

    @override
    def validation(self, indexer: Indexer, location: str) -> Examples:
        assert self.start
        return corpus.validation_at(indexer, location, self.config.data, weights.read_features(self.start)[0])

    @override
    def build(self, assets: Path, frozen: torch.dtype) -> Transcriber:
        return weights.build(self.config, assets, self.start)

    @override
    def steady(self, model: Transcriber, arrays: Arrays, device: torch.device, dtype: torch.dtype) -> Arrays | None:
        static = on_grid(arrays["label_lengths"], {name: arrays[name] for name in ("tokens", "labels")})
        return static and static | {"frames": arrays["frames"]}

    @override
    def save(self, model: Transcriber, folder: Path) -> None:
        weights.save(model, folder, self.config)

    @override
    def show(self, assets: Path, example: Segment) -> str:
        layout, (frames, labels, _) = weights.read_features(str(assets))[0], example
        text = f"{layout.features} frames from {frames.min():.3g} to {frames.max():.3g} ⟦{' '.join(map(str, labels))}⟧"
        return text if layout.vocab_size else f"{text}: {notes.spell(layout.onsets(labels))}"

    @override
    def scoring(self, assets: Path) -> Scoring:
        settings = self.config.generate
        wholes = partial(_recordings, settings.max_recordings)
        return Scoring(settings.max_examples, decoding.group_size(settings), periodic=True, wholes=wholes)

    @override
    def score(self, model: Transcriber, examples: list[Any]) -> Scores:
        if isinstance(whole := examples[0], recordings.Recording):
            heard = generation.transcribe(model, whole.frames(), self.config.generate)
            return Scores(recordings.score(whole.notes(), heard, whole.weight))
        results = decoding.transcribe(model, np.stack([segment.frames for segment in examples]), self.config.generate)
        sums: Counter[str] = Counter()
        samples: list[dict[str, Any]] = []
        for tokens, (_, labels, _) in zip(results, examples, strict=True):
            if model.layout.vocab_size:
                sums.update(edits=Levenshtein.distance(tokens, labels.tolist()), decoded_labels=len(labels))
                samples.append({"reference": " ".join(map(str, labels)), "result": " ".join(map(str, tokens))})
                continue
            played, heard = model.layout.onsets(labels), model.layout.onsets(tokens)
            sums.update(matches=notes.count_matches(played, heard), played=len(played), heard=len(heard))
            roll = {"x": "frame", "y": "pitch", "series": {"reference": played.tolist(), "result": heard.tolist()}}
            samples.append({"reference": notes.spell(played), "result": notes.spell(heard), "plot": roll})
        return Scores(dict(sums), samples)

    @override
    def metrics(self, sums: Mapping[str, float]) -> dict[str, float]:
        found = notes.scores(sums["matches"], sums["played"], sums["heard"]) if "matches" in sums else {}
        errors = {"token_error_rate": sums["edits"] / sums["decoded_labels"]} if "edits" in sums else {}
        return {"accuracy": sums["right"] / sums["count"], **found, **recordings.means(sums), **errors}

    @override
    def generate(self, model: Transcriber, inputs: Sequence[str], output: str | None) -> Iterator[str]:
        if not inputs:
            raise InputError("name the audio files to transcribe")
        files = [file for path in inputs for file in list_files(storage.resolve(path))]
        records = not generation.takes_audio(model) or any(has_record_name(file.name) for file in files)
        if with_suffix(files, audio.SUFFIXES) or not records:
            return generation.to_midi_files(model, inputs, output, self.config.generate)
        if output:
            raise InputError("--output: the tokens of records are printed")
        decoder = segments.decoder_for(model.layout, self.config.data)
        return generation.to_tokens(model, inputs, decoder, self.config.generate)


def _recordings(most: int | None, examples: Examples) -> Examples:
    return recordings.Recordings(examples).sample(most)
