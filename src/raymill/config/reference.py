"""The schema as text: a config to start from, and the tables of docs/config.md."""

import json
import re
import textwrap
import typing
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from raymill.config.loading import section_of
from raymill.config.schema import VARIES, Config

_ALWAYS_SHOWN = ("data.val_path", "train.epochs", "train.batch_size", "train.lr", "scale.workers")


@dataclass(frozen=True)
class Key:
    name: str
    default: str | None  # as YAML; None if the key is required
    meaning: str
    varies: bool = False  # the default depends on other keys


def _meaning(schema: type[BaseModel], name: str) -> str:
    """A recipe that changes only a default inherits the words."""
    fields = [getattr(kind, "model_fields", {}).get(name) for kind in schema.__mro__]
    text = " ".join(next((field.description for field in fields if field and field.description), "").split())
    annotation = schema.model_fields[name].annotation
    literals = [
        kind for kind in (annotation, *typing.get_args(annotation)) if typing.get_origin(kind) is typing.Literal
    ]
    choices = [f"`{choice}`" for kind in literals for choice in typing.get_args(kind)]
    how_many = "Any" if typing.get_origin(annotation) is list else "One"
    return f"{text} {how_many} of {', '.join(choices)}." if choices else text


def _yaml(value: Any) -> str:
    plain = isinstance(value, str) and re.fullmatch(r"[A-Za-z][\w./-]*", value)
    return value if plain else json.dumps(to_jsonable_python(value))


def keys(schema: type[BaseModel], prefix: str = "") -> Iterator[Key]:
    for name, field in schema.model_fields.items():
        section = None if typing.get_origin(field.annotation) is dict else section_of(field.annotation)
        if section is not field.annotation:  # a value, or a section that may be null
            yield Key(
                prefix + name,
                None if field.is_required() else _yaml(field.default),
                _meaning(schema, name),
                field.json_schema_extra == VARIES,
            )
        if section:
            yield from keys(section, f"{prefix}{name}.")


def own_keys(schema: type[BaseModel], base: type[BaseModel] = Config) -> list[Key]:
    shared = set(keys(base))
    return [key for key in keys(schema) if key not in shared]


def starter(recipe: str, schema: type[BaseModel]) -> str:
    """The required keys, and those that a recipe adds or sets differently: at their defaults, or as it advises."""
    advised: dict[str, Any] = getattr(schema, "in_starter", {})
    shown = {key.name for key in own_keys(schema)} | {"data.path", *_ALWAYS_SHOWN, *advised}
    shown -= set(getattr(schema, "not_in_starter", ()))
    lines = [f"recipe: {recipe}", f"output: runs/{recipe.rpartition(':')[2].lower()}  # a path or URI"]
    for section in ("data", "model", "train", "scale"):
        members = [key for key in keys(schema) if key.name in shown and key.name.rpartition(".")[0] == section]
        lines += ["", f"{section}:"] * bool(members)
        for key in members:
            value = _yaml(advised[key.name]) if key.name in advised else key.default or "data"
            line, words = f"  {'# ' * key.varies}{key.name.rpartition('.')[2]}: {value}", key.meaning.replace("`", "")
            fits = len(line) < 30 and len(words) <= 88
            above = textwrap.wrap(words, 120, initial_indent="  # ", subsequent_indent="  # ")
            lines += [f"{line:<29} # {words}" if words else line] if fits else [*above, line]
    return "\n".join(lines) + "\n"
