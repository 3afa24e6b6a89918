"""Chats for tests, and what the index makes of them."""

import numpy as np

from raymill.api.indexing import index
from raymill.api.loading import load_recipe
from raymill.config.loading import read_values


def user(content, **more):
    return {"role": "user", "content": content, **more}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def config(data, model, output, *overrides):
    values = {"recipe": "sft", "output": str(output), "model": {"name": str(model)}}
    return read_values(values | {"data": {"path": str(data), "val_fraction": 0}}, ["scale.device=cpu", *overrides])


def indexed(data, model, folder, *overrides):
    recipe = load_recipe(config(data, model, folder / "run", *overrides))
    return index(recipe, str(folder / "cache"))


def shown(data, model, folder, *overrides):
    """Each example as `check` shows it, with its labels in ⟦ ⟧."""
    job, _ = indexed(data, model, folder, *overrides)
    examples = job.corpus.train.read(np.arange(len(job.corpus.train)), 0)
    return [job.recipe.show(job.corpus.assets, example) for example in examples]
