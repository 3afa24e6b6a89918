"""The student as a folder that sentence-transformers loads, with its teacher's tokenizer and pooling."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import tokenizers
import transformers

from raymill import storage
from raymill.errors import InputError, blame
from raymill.models.student import bert
from raymill.models.student.model import Student
from raymill.models.student.weights import WEIGHTS

_PACKAGE = "sentence_transformers"
_MODULES, _SETTINGS, _PROMPTS = "modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"
_CONFIG = "config.json"
# Gives the teacher's file of a name, if it has one.
type Fetch = Callable[[str], Path | None]


class Pooling:
    """What a teacher does after its transformer. Without such modules it is the mean, as in sentence-transformers."""

    def __init__(self, fetch: Fetch) -> None:
        found: list[Any] = [storage.read_json(str(file)) if file else {} for file in map(fetch, (_MODULES, _SETTINGS))]
        listed, settings = found
        self.prompts, self.modules = fetch(_PROMPTS), list[tuple[str, list[Path]]]()
        with blame(f"the teacher's {_MODULES} or {_SETTINGS}", AttributeError, KeyError, TypeError):
            self.settings = {key: settings[key] for key in ("max_seq_length", "do_lower_case") if settings.get(key)}
            for module in list(listed)[1:]:
                if not module["type"].startswith(f"{_PACKAGE}."):
                    raise InputError(f"{module['type']} is code from outside sentence-transformers")
                config, *weights = (f"{module['path']}/{name}" for name in (_CONFIG, WEIGHTS, "pytorch_model.bin"))
                files = fetch(config), next(filter(None, map(fetch, weights)), None)
                self.modules.append((module["type"], list(filter(None, files))))


def _write_tokenizer(backend: tokenizers.Tokenizer, pad: int, longest: int, folder: Path) -> None:
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token=backend.id_to_token(pad),
        model_max_length=longest,
        model_input_names=["input_ids", "attention_mask"],
        split_special_tokens=True,
    ).save_pretrained(folder)


def write(model: Student, backend: tokenizers.Tokenizer, pooling: Pooling, folder: Path) -> None:
    shape, pad, modules = model.shape, int(model.token_map.ids.argmin()), list[dict[str, Any]]()

    def add(kind: str) -> Path:
        number = len(modules)
        path = f"{number}_{kind.rpartition('.')[2]}" if number else ""
        modules.append({"idx": number, "name": str(number), "path": path, "type": kind})
        (folder / path).mkdir(exist_ok=True)
        return folder / path

    config, state = bert.to_transformers(model)
    storage.write_json(str(add(f"{_PACKAGE}.models.Transformer") / _CONFIG), config | {"pad_token_id": pad})
    safetensors.torch.save_file(state, folder / WEIGHTS, {"format": "pt"})
    longest = min(shape.accepted, pooling.settings.get("max_seq_length", shape.accepted))
    _write_tokenizer(backend, pad, longest, folder)
    storage.write_json(str(folder / _SETTINGS), pooling.settings | {"max_seq_length": longest})
    if not shape.post_norm:
        dense, sizes = add(f"{_PACKAGE}.models.Dense"), {"in_features": shape.hidden, "out_features": shape.width}
        linear = {"activation_function": "torch.nn.modules.linear.Identity", "module_input_name": "token_embeddings"}
        storage.write_json(str(dense / _CONFIG), sizes | linear)
        safetensors.torch.save_file(model.projection.state_dict(prefix="linear."), dense / WEIGHTS)
    for kind, files in pooling.modules:
        target = add(kind)
        for file in files:
            shutil.copyfile(file, target / file.name)
    if not pooling.modules:
        mean = {"word_embedding_dimension": shape.width, "pooling_mode_mean_tokens": True}
        storage.write_json(str(add(f"{_PACKAGE}.models.Pooling") / _CONFIG), mean)
    if pooling.prompts:
        shutil.copyfile(pooling.prompts, folder / _PROMPTS)
    storage.write_json(str(folder / _MODULES), modules)
