"""README.md in `model/`: what the model was made from, and how well it did."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from raymill.config import Config
from raymill.config.loading import to_yaml

_COUNTS = ("train_examples", "val_examples", "skipped_records", "steps", "examples", "tokens")


def _block(values: Mapping[str, Any]) -> str:
    """Inside a fence that is longer than any in it, users' text is neither Markdown nor HTML."""
    text = to_yaml(values)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}yaml\n{text}{fence}"


def write_card(folder: Path, config: Config, summary: Mapping[str, Any]) -> None:
    if (folder / "README.md").exists():  # the recipe's own
        return
    model = config.model.model_dump(mode="json")
    new = model.get("from_scratch") or str(model.get("name")).startswith("arch:")
    base = model.get("init_from") or (None if new else model.get("name"))
    # The hub reads this header, and takes only its own names as a base.
    header: dict[str, Any] = {"tags": ["raymill"]}
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", base or ""):
        header["base_model"] = base
    if (folder / "adapter_config.json").exists():
        header["library_name"] = "peft"
    metrics = {name: value for name, value in summary.items() if name.startswith("val_") and name not in _COUNTS}
    sections = {
        "Model": {"recipe": config.recipe, "base": base, "parameters": summary["parameters"]},
        "Data": {name: summary[name] for name in _COUNTS},
        "Metrics": metrics,
        "Config": config.model_dump(mode="json"),
    }
    body = "".join(f"\n## {title}\n\n{_block(values)}\n" for title, values in sections.items() if values)
    (folder / "README.md").write_text(f"---\n{to_yaml(header)}---\n\n# A model trained with raymill\n{body}", "utf-8")
