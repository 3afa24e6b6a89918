"""`raymill demo`: small data, a run on the embedded Ray, and what the model then does."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from raymill import recipes, storage
from raymill.api.training import train
from raymill.config.loading import set_key, to_yaml
from raymill.errors import InputError


def demo(recipe: str, folder: str | None, overrides: Sequence[str] = ()) -> tuple[Path, dict[str, Any]]:
    """The config that was written, and the run's summary."""
    kind = recipes.find(recipe)
    if folder is None:
        Path("runs").mkdir(exist_ok=True)
    root = Path(storage.resolve(folder or tempfile.mkdtemp(prefix="demo-", dir="runs")))
    if root.exists() and (not root.is_dir() or any(root.iterdir())):
        raise InputError(f"--output: {root} exists and is not an empty folder")
    (root / "data").mkdir(parents=True)
    values = {"recipe": recipe, "output": str(root / "run"), **kind.demo(root / "data")}
    set_key(values, "scale.engine", "ray")
    config = root / "config.yaml"
    config.write_text(to_yaml(values), encoding="utf-8")
    return config, train(config, overrides)
