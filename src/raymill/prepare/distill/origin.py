"""The teacher of a data set, from which a student takes its layers, its tokenizer and its pooling."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
from torch import Tensor

from raymill import storage
from raymill.errors import InputError, blame
from raymill.models.student import bert
from raymill.models.student.model import Shape
from raymill.prepare.distill.teacher import TeacherFiles
from raymill.prepare.distill.tokenizer import TeacherTokenizer
from raymill.sources.teacher_vectors.dataset import DESCRIPTION
from raymill.sources.teacher_vectors.token_map import UNK, TokenMap

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass(frozen=True)
class Origin:
    """What dataset.json says of the teacher. Data that `prepare` did not write has none of these keys."""

    teacher: str | None = None
    teacher_layer: int | None = None
    normalisation: dict[str, Any] = field(default_factory=dict)
    token_types: bool = True  # whether the teacher's consumers send them

    @classmethod
    def of(cls, values: dict[str, Any], teacher: str | None = None) -> "Origin":
        """From a dataset.json, or from a student's copy of these keys. `teacher` replaces the one that they name."""
        found = cls(**{key: values[key] for key in asdict(cls()) if key in values and "normalisation" in values})
        return replace(found, teacher=teacher or found.teacher)

    @classmethod
    def read(cls, folder: str, teacher: str | None = None) -> "Origin":
        """From the dataset.json in this folder, if it has one."""
        location = storage.join(folder, DESCRIPTION)
        return cls.of(storage.read_json(location) if storage.exists(location) else {}, teacher)

    def files(self, key: str) -> TeacherFiles:
        """An ONNX model on the hub, such as one of Xenova's, stands for the model that it was converted from.

        Messages about the teacher begin with `key`.
        """
        if not self.teacher:
            raise InputError(f"{key}: the data does not name its teacher")
        own = TeacherFiles(self.teacher, self.teacher_layer, key)
        if own.on_hub and own.is_onnx():
            with suppress(InputError):
                source = own.config().get("_name_or_path", "")
                if _HUB_NAME.fullmatch(source) and not (first := replace(own, name=source)).is_onnx():
                    return first
        return own

    def tokenizer(self, files: TeacherFiles, token_map: TokenMap) -> TeacherTokenizer:
        found = TeacherTokenizer.read(files, **self.normalisation)
        with blame(files.key):
            found.named(token_map)
        return found

    def student(self, key: str, layers: Sequence[int], token_map: TokenMap) -> tuple[Shape, Mapping[str, Tensor]]:
        """These of the teacher's layers, on its embeddings."""
        from raymill.prepare.distill import hub_teacher

        if (files := self.files(key)).is_onnx():
            raise InputError(f"{key}: {files.name} is an ONNX model, and layers are taken from transformers weights")
        tokens = np.zeros(token_map.size, np.int64)
        tokens[token_map.ids] = np.arange(len(token_map.ids))
        tokens[UNK] = self.tokenizer(files, token_map).special[UNK] or 0
        model, depth = hub_teacher.load(files)
        with blame(key):
            return bert.from_teacher(model, depth, layers, tokens)
