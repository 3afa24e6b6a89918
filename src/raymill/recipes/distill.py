"""The distill recipe."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, override

import numpy as np
import torch
from torch import Tensor

from raymill import storage
from raymill.config.distill import SIZES, Config, Data
from raymill.data import splits
from raymill.data.examples import Arrays, Corpus, Examples
from raymill.data.index import Indexer
from raymill.data.mixture import each_source, mixed, trained_on
from raymill.engine.recipe import Batch, Goal, Recipe, Scores, Scoring
from raymill.errors import InputError, blame, notify
from raymill.models.student import export, weights
from raymill.models.student.model import Shape, Student
from raymill.ops.segments import on_grid
from raymill.prepare.distill.origin import Origin
from raymill.sources.teacher_vectors.dataset import DESCRIPTION, Found, find, index_texts
from raymill.sources.teacher_vectors.examples import Text, collate, token_counts, with_unknowns
from raymill.sources.teacher_vectors.token_map import MAP, SPECIAL, UNK, TokenMap

_SHOWN = 8


class Distill(Recipe[Config, Student]):
    schema, mixes = Config, True
    goals: ClassVar[Mapping[str, Goal]] = {
        "val_loss": Goal("min", ("train.cosine_weight",)),
        "val_cosine": Goal("max"),
        "val_mse": Goal("min"),
    }

    @override
    def index(self, indexer: Indexer) -> Corpus:
        data, model = self.config.data, self.config.model
        sources = [_source(indexer, each) for each in each_source(data)]
        (_, _, found, width), *others = sources
        for _, _, other, other_width in others:
            _check_alike(other, other_width, found.token_map, width)
        (train, val), token_map = mixed(data, [source[:2] for source in sources]), found.token_map
        origin = Origin.read(storage.parent(token_map.location), model.teacher)
        trained = train.sample(data.max_train_examples)
        counts = token_counts(indexer, trained_on(trained), token_map)
        longest = max(part.max_length() for part in (train, val) if part)
        sizes = model.hidden, model.heads, model.feed_forward, model.layers
        shape = Shape(token_map.size, max(model.positions, longest), *sizes, width, trained_on(trained).max_length())
        state: Mapping[str, Tensor] = {}
        unseen: list[int] = []
        if self.start:
            with blame("model.init_from"):
                shape = _continued(indexer, weights.read(self.start), shape, token_map, model.teacher_layers)
        elif model.teacher_layers:
            shape, state = _of_teacher(origin, model.teacher_layers, token_map, width)
        else:
            unseen = (np.flatnonzero(counts[len(SPECIAL) :] == 0) + len(SPECIAL)).tolist()
            shape = replace(shape, compact=token_map.is_whole)
        if longest > shape.positions:
            raise InputError(f"data.path: a text has {longest:,} tokens, and the teacher takes {shape.positions:,}")
        if shape.parameters > export.MAX_PARAMETERS:
            raise InputError(f"model: has {shape.parameters:,} weights; one ONNX file holds {export.MAX_PARAMETERS:,}")
        if shape.post_norm and not token_map.is_whole:
            indexer.notices.append(
                f"{token_map.location} makes {np.count_nonzero(token_map.ids == UNK) - 1:,} of the teacher's tokens "
                "[UNK]; `raymill prepare distill` with `--max-vocab -1` keeps them, without running the teacher again"
            )
        if len(teachers := _teachers(indexer)) > 1:
            indexer.notices.append(f"the vectors come from different teachers: {'; '.join(teachers)}")
        if shape.accepted < shape.positions:
            indexer.notices.append(
                f"the longest training text has {shape.accepted:,} tokens; the ONNX files will take no more"
            )

        def write_assets(folder: Path) -> None:
            weights.write_assets(folder, replace(shape, token_types=origin.token_types), token_map, unseen)
            weights.write_teacher(folder, asdict(origin) if origin.teacher else {})
            if state:  # no checkpoint holds the frozen ones
                weights.write_state(folder, state)

        unk_rate = 0 if shape.post_norm and token_map.is_whole else data.unk_rate
        return Corpus(with_unknowns(trained, counts, unk_rate), val, indexer.share(write_assets))

    @override
    def validation(self, indexer: Indexer, location: str) -> Examples:
        shape, token_map, _ = weights.read_assets(str(self.start))
        sets: dict[str, Found] = {}
        files = splits.validation_files(indexer, partial(_find, indexer, sets), "--data", location)
        texts = _matching(indexer, sets["--data"].only(files), token_map, shape.width)
        if (longest := texts.max_length()) > shape.positions:
            raise InputError(
                f"--data: {location} has a text of {longest:,} tokens; the student takes {shape.positions:,}"
            )
        return texts

    @override
    def build(self, assets: Path, frozen: torch.dtype) -> Student:
        shape, token_map, unseen = weights.read_assets(str(assets))
        model = Student(shape, token_map, self.config.model.dropout, self.config.train.cosine_weight, unseen)
        model.teacher = weights.read_teacher(str(assets))
        if (self.start or shape.post_norm) and torch.get_default_device().type != "meta":
            weights.read(self.start or str(assets)).load_into(model)
        return model

    @override
    def steady(self, model: Student, arrays: Arrays, device: torch.device, dtype: torch.dtype) -> Arrays | None:
        return on_grid(arrays["lengths"], {name: arrays[name] for name in ("ids", "positions", "targets")})

    @override
    def metrics(self, sums: Mapping[str, float]) -> dict[str, float]:
        return {"cosine": sums["cosine"] / sums["count"], "mse": sums["error"] / sums["count"]}

    @override
    def scoring(self, assets: Path) -> Scoring:
        return Scoring(_SHOWN, _SHOWN)

    @override
    def score(self, model: Student, examples: list[Text]) -> Scores:
        sums = [model(Batch(collate([text]), model.read_as.device)) for text in examples]
        texts = [model.token_map.spell(text.ids) for text in examples]
        cosines = [round(float(own["cosine"] / own["count"]), 4) for own in sums]
        return Scores({}, [{"text": text, "cosine": cosine} for text, cosine in zip(texts, cosines, strict=True)])

    @override
    def show(self, assets: Path, example: Text) -> str:
        text, (tokens, width) = TokenMap.read(str(assets)).spell(example.ids), example.targets.shape
        return f"{text} ⟦{tokens} vectors of {width} {example.targets.dtype} values⟧"

    @override
    def save(self, model: Student, folder: Path) -> dict[str, Any]:
        weights.save(model, folder)
        facts = {
            "vocab_size": model.shape.vocab,
            "onnx_max_tokens": model.shape.accepted,
            "safetensors_bytes": (folder / weights.WEIGHTS).stat().st_size,
        }
        return facts | export.write(model, folder, self.config.export.batched)

    @override
    def export(self, model: Student, folder: Path) -> None:
        from raymill.models.student import sentence_model

        export.write(model, folder, self.config.export.batched)
        named = self.config.model.teacher
        try:
            # A student of release 0.1.0 has not recorded its teacher, nor how the text was normalised.
            origin = (
                Origin.of(model.teacher, named) if model.teacher else Origin.read(self.config.data.locations[0], named)
            )
            files = origin.files("model.teacher" if named else DESCRIPTION)
            tokenizer, pooling = origin.tokenizer(files, model.token_map), sentence_model.Pooling(files.files()[1])
        except InputError as error:
            if named:
                raise
            notify(f"only the ONNX files are written; for sentence-transformers, set model.teacher ({error})")
            return
        sentence_model.write(model, tokenizer.backend, pooling, folder)

    @classmethod
    @override
    def demo(cls, folder: Path) -> dict[str, Any]:
        from raymill.demos import distill as demo

        return demo.write(folder)


def _find(indexer: Indexer, sets: dict[str, Found], key: str, location: str) -> tuple[splits.Files, splits.Files]:
    sets[key] = find(indexer, key, location)
    files = [file for file, _ in sets[key].files]
    return splits.by_name(indexer, files) if indexer.version > 1 else (files, [])


def _source(indexer: Indexer, data: Data) -> tuple[Examples, Examples | None, Found, int]:
    """One source's training and validation texts, its files, and the width of its vectors."""
    sets: dict[str, Found] = {}
    files, val_files = splits.choose(indexer, data, partial(_find, indexer, sets))
    texts, width = index_texts(indexer, found := sets["data.path"].only(files))
    if not (val_files or data.val_path):
        return *texts.split(indexer, data.val_fraction), found, width
    held_out = sets.get("data.val_path", sets["data.path"]).only(val_files)
    return texts.split(indexer, 0)[0], _matching(indexer, held_out, found.token_map, width), found, width


def _teachers(indexer: Indexer) -> list[str]:
    """The teachers that the data sets name. Many share a vocabulary and a width, and one may have two names."""
    folders = {storage.parent(file.location) for files in indexer.split or () for file in files}
    origins = map(Origin.read, folders)
    layers = [(origin.teacher, -1 if origin.teacher_layer is None else origin.teacher_layer) for origin in origins]
    return sorted({f"{teacher}, layer {layer}" for teacher, layer in layers if teacher})


def _check_alike(found: Found, own_width: int, token_map: TokenMap, width: int) -> None:
    with blame(found.key):
        token_map.check_same(found.token_map)
        if own_width != width:
            raise InputError(f"{found.location} has vectors of width {own_width}, and the student's have {width}")


def _matching(indexer: Indexer, found: Found, token_map: TokenMap, width: int) -> Examples:
    texts, own_width = index_texts(indexer, found)
    _check_alike(found, own_width, token_map, width)
    return texts.split(indexer, 0)[0]


def _of_teacher(
    origin: Origin, layers: Sequence[int], token_map: TokenMap, width: int
) -> tuple[Shape, Mapping[str, Tensor]]:
    key = "model.teacher_layers"
    try:
        shape, state = origin.student(key, layers, token_map)
        if shape.width != width:
            raise InputError(
                f"{key}: {origin.teacher} has a width of {shape.width:,}, and the data's vectors one of {width:,}"
            )
    except InputError as error:
        advice = "model.teacher names the teacher's transformers model, and model.teacher_layers=null needs none"
        raise InputError(f"{error} ({advice})") from error
    return shape, state


def _continued(
    indexer: Indexer, saved: weights.Saved, shape: Shape, token_map: TokenMap, teacher_layers: Sequence[int] | None
) -> Shape:
    """The shape of a student that starts from saved weights, if they suit the config and the data."""
    before = saved.shape(shape.heads)
    if saved.token_map:
        saved.token_map.check_same(token_map)
    for name in ("vocab", "width"):
        if (theirs := getattr(before, name)) != (ours := getattr(shape, name)):
            raise InputError(f"{saved.location} has a {name} of {theirs:,}, and the data one of {ours:,}")
    if before.post_norm:
        if len(teacher_layers or ()) != before.layers:
            raise InputError(
                f"{saved.location} is made of {before.layers} of its teacher's layers; set model.teacher_layers"
            )
        return before
    others = [f"model.{key}={getattr(before, key)}" for key in SIZES if getattr(before, key) != getattr(shape, key)]
    if others := ["model.teacher_layers=null"] * bool(teacher_layers) + others:
        raise InputError(f"{saved.location} has another shape; set {' '.join(others)}")
    if not saved.token_map:
        indexer.notices.append(
            f"{saved.location} holds no token map, so only its size was checked. "
            f"Put its {MAP} in {storage.parent(saved.location)} to have it compared"
        )
    positions, longest = max(shape.positions, before.positions), max(shape.accepted, before.accepted)
    return replace(shape, positions=positions, longest=longest)
