"""From a YAML or JSON file and `key=value` overrides to a validated config, and back."""

import difflib
import importlib
import io
import os
import re
import sys
import typing
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.constructor import SafeConstructor

from raymill import process, storage
from raymill.config.schema import default_name
from raymill.errors import InputError, blame

type ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | BaseModel

MAX_BYTES = 256 << 10
MAX_VALUES = 100_000
MAX_DEPTH = 32
_ACCUMULATION = "train.batch_size is the rows of a whole step, and train.micro_batch_size those of one forward pass"
_OF_OTHER_TRAINERS = {
    "gradient_accumulation_steps": _ACCUMULATION,
    "per_device_train_batch_size": _ACCUMULATION,
    "max_grad_norm": "did you mean train.clip?",
    "num_train_epochs": "did you mean train.epochs?",
    "save_steps": "did you mean train.checkpoint_every?",
    "eval_steps": "did you mean train.eval_every?",
}


class _Constructor(SafeConstructor):
    """Leaves `output: 2027-01-02` and `output: 007` as text."""

    def whole_number(self, node: Any) -> Any:
        plain = re.fullmatch(r"[-+]?(0|[1-9]\d*|[1-9]\d{0,2}(_\d{3})+)", node.value)
        return self.construct_yaml_int(node) if plain else node.value


_Constructor.add_constructor("tag:yaml.org,2002:int", _Constructor.whole_number)
_Constructor.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)


def _yaml() -> YAML:
    # YAML 1.2: `2e-5` is a number, `no` is text, and a repeated key is an error.
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _Constructor
    yaml.default_flow_style = False
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.width = 4096
    return yaml


def _parse(text: str | bytes) -> Any:
    try:
        return _plain(_yaml().load(text), iter(range(MAX_VALUES)))
    except RecursionError:
        raise InputError(f"nested more than {MAX_DEPTH} deep") from None
    except (YAMLError, ValueError) as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
        raise InputError(f"line {mark.line + 1}: {problem}" if mark else " ".join(str(error).split())) from error


def _plain(value: Any, budget: Iterator[int], depth: int = 0) -> Any:
    """A copy that shares nothing, with a bound on what YAML aliases may expand to."""
    if depth > MAX_DEPTH:
        raise InputError(f"nested more than {MAX_DEPTH} deep")
    if next(budget, None) is None:
        raise InputError(f"holds more than {MAX_VALUES:,} values")
    if isinstance(value, Mapping):
        return {str(key): _plain(item, budget, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, budget, depth + 1) for item in value]
    return value


def read_values(source: ConfigSource, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """The keys as the user gave them, overrides applied."""
    if isinstance(source, BaseModel):
        values = source.model_dump(mode="json")
    elif isinstance(source, Mapping):
        values = _plain(source, iter(range(MAX_VALUES)))
    else:
        with blame("cannot read", PermissionError) if storage.is_remote(os.fspath(source)) else nullcontext():
            file = storage.stat(storage.resolve(source))
        with blame(os.fspath(source)):
            if file.size > MAX_BYTES:
                raise InputError(f"a config may have {MAX_BYTES:,} bytes, and this has {file.size:,}")
            values = _parse(storage.read_bytes(file.location))
            if not isinstance(values, dict):
                raise InputError("should hold `key: value` lines, with at least recipe, output and data.path")
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not key.strip():
            raise InputError(f"{override!r} is not key=value")
        set_key(values, key.strip(), _override_value(key, text))
    return values


def _override_value(key: str, text: str) -> Any:
    # Only these openings ask for YAML's syntax; otherwise `a: b` or `run #2` is the text that it seems.
    if text.startswith(("[", "{", '"', "'")):
        with blame(key):
            return _parse(text)
    return _parse(text) if text and all(letter.isalnum() or letter in "+-." for letter in text.strip("-")) else text


def _source(sources: list[Any], name: str, key: str) -> dict[str, Any]:
    """A mixture's source, by its name or its position."""
    sources[:] = [source if isinstance(source, dict) else {"path": source} for source in sources]
    names = [str(source.get("name") or default_name(source.get("path"))) for source in sources]
    if name not in (choices := [*names, *map(str, range(len(names)))]):
        raise InputError(f"{key}: there is no source {name}, only {', '.join(names)}")
    return sources[choices.index(name) % len(names)]


def set_key(values: dict[str, Any], key: str, value: Any) -> None:
    *sections, last = key.split(".")
    data = values.get("data")
    if key.startswith("data.path.") and isinstance(data, dict) and isinstance(data.get("path"), list):
        if len(sections) != 3:
            raise InputError(f"{key}: name a source and its path, weight or name, as in data.path.0.weight")
        values, sections = _source(data["path"], sections[2], key), []
    for section in sections:
        if values.get(section) is None:
            values[section] = {}
        if not isinstance(values[section], dict):
            raise InputError(f"{key}: {section} is a value, not a section")
        values = values[section]
    values[last] = value


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) and value else {prefix + key: value}
    return flat


def section_of(annotation: Any) -> type[BaseModel] | None:
    candidates = (annotation, *typing.get_args(annotation))
    return next((kind for kind in candidates if isinstance(kind, type) and issubclass(kind, BaseModel)), None)


def known_keys(schema: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in schema.model_fields.items():
        yield prefix + name
        if section := section_of(field.annotation):
            yield from known_keys(section, f"{prefix}{name}.")


def unknown_key(key: str, schema: type[BaseModel]) -> str:
    keys = list(known_keys(schema))
    section, _, name = key.rpartition(".")
    if name in _OF_OTHER_TRAINERS:
        return f"{key}: unknown key; {_OF_OTHER_TRAINERS[name]}"
    elsewhere = [known for known in keys if known.rpartition(".")[2] == name]
    siblings = {known.rpartition(".")[2]: known for known in keys if known.rpartition(".")[0] == section}
    alike = [siblings[match] for match in difflib.get_close_matches(name, siblings, 1, 0.7)]
    initials = siblings.get("".join(word[:1] for word in name.split("_")))
    nearest = elsewhere or alike or ([initials] if initials else difflib.get_close_matches(key, keys, 1))
    return f"{key}: unknown key" + (f"; did you mean {nearest[0]}?" if nearest else "")


def _describe(error: ErrorDetails, schema: type[BaseModel]) -> str:
    key = ".".join(str(part) for part in error["loc"] if part not in (":one", ":list"))
    if error["type"] == "extra_forbidden":
        if key.startswith("data.path."):
            return f"{key}: unknown key; a source has path, weight and name"
        nested = "." in str(error["loc"][-1]) and key in known_keys(schema)
        return f"{key}: in a file, write it as nested keys" if nested else unknown_key(key, schema)
    if error["type"] == "missing":
        return f"{'data.path' if key == 'data' else key}: required"
    message = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if error["type"] == "model_type":
        message = "should be a section of keys"
    # The value is not repeated for our own checks: it could be a password in a URI.
    if error["type"] != "value_error":
        message += f", not {error['input']!r:.80}"
    return f"{key}: {message}" if key else message


def validate[S: BaseModel](schema: type[S], values: Mapping[str, Any]) -> S:
    # A section whose lines are all commented out reads as null.
    fields = schema.model_fields
    empty = {key for key, value in values.items() if value is None and key in fields}
    kept = {key: value for key, value in values.items() if not (key in empty and section_of(fields[key].annotation))}
    try:
        return schema.model_validate(kept)
    except ValidationError as error:
        # A misspelt key is the likely cause of a missing one.
        errors = sorted(error.errors(), key=lambda details: details["type"] != "extra_forbidden")
        raise InputError("; ".join(_describe(details, schema) for details in errors[:5])) from None


def to_yaml(values: Mapping[str, Any]) -> str:
    text = io.StringIO()
    _yaml().dump(dict(values), text)
    return text.getvalue()


def import_class[T](name: str, base: type[T]) -> type[T]:
    """The subclass of `base` that `module:Class` names."""
    module, _, attribute = name.partition(":")
    if not module.startswith(("raymill.", "torch.")):
        process.note_users_code()
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())  # as for `python script.py`, a module beside the user needs no install
    with blame(f"cannot import {module!r}", ImportError, ValueError, TypeError):
        found = getattr(importlib.import_module(module), attribute, None)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise InputError(f"{module} has no subclass of {base.__name__} named {attribute!r}; write module:Class")
    return found
