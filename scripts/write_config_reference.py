"""Rewrites the tables of docs/config.md from the schema."""

from collections.abc import Mapping
from pathlib import Path

from raymill import recipes
from raymill.config import Config
from raymill.config import causal as settings
from raymill.config.reference import Key, keys, own_keys
from raymill.config.sweep import WithSweep


def _table(title: str, members: list[Key], known: Mapping[str, str]) -> str:
    rows = [f"## {title}\n", "| Key | Default | Meaning |", "|---|---|---|"]
    for key in members:
        meaning = "As above." if known.get(key.name) == key.meaning else key.meaning.replace("|", "\\|")
        rows.append(f"| `{key.name}` | {f'`{key.default}`' if key.default else 'required'} | {meaning} |")
    return "\n".join(rows) + "\n"


def tables() -> str:
    causal = settings.Config
    parts = [
        _table("All recipes", list(keys(Config)), {}),
        _table("sft, dpo, multipack, lora and gpt", own_keys(causal), {}),
    ]
    for name in recipes.BUILT_IN:
        schema = recipes.find(name).schema
        base = causal if issubclass(schema, causal) else Config
        parts.append(_table(name, own_keys(schema, base), {key.name: key.meaning for key in keys(base)}))
    return "\n".join([*parts, _table("Sweeps", list(keys(WithSweep)), {})])


if __name__ == "__main__":
    page = Path(__file__).parents[1] / "docs/config.md"
    page.write_text(page.read_text().partition("## ")[0] + tables())
