"""A small recipe from outside the package, for testing the engine without waiting for transformers."""

import json
import os
import time

import numpy as np
import safetensors.torch
import torch
from points import Data, Points
from torch import nn

from raymill import config, storage
from raymill.config.loading import read_values
from raymill.data.examples import Corpus
from raymill.engine.recipe import Recipe


class Model(config.Model):
    dropout: float = 0.0
    width: int = 15
    pause: float = 0.0  # seconds in each training pass
    fault: str = ""


class Config(config.Config):
    data: Data
    model: Model = Model()


class Network(nn.Module):
    def __init__(self, settings):
        super().__init__()
        self.settings, width = settings, settings.width
        self.first, self.last = nn.Linear(1, width), nn.Linear(width, 1)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Dropout(settings.dropout)) for _ in range(2)
        )

    def forward(self, batch):
        time.sleep(self.settings.pause * self.training)
        if self.settings.fault == "bug":
            raise KeyError("a bug in the recipe")
        if self.settings.fault == "memory":
            torch.empty(1 << 60, dtype=torch.uint8)
        if self.settings.fault == "death":
            os._exit(1)
        hidden = self.first(batch["x"]) * (torch.nan if self.settings.fault == "nan" else 1)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return {"loss": (self.last(hidden) - batch["x"].sin()).float().square().sum(), "count": len(hidden)}


class Regression(Recipe):
    schema = Config

    def index(self, indexer):
        data = self.config.data
        files = indexer.find("data.path", data.path, (".json",))
        runs = storage.read_json(files[0].location)
        val = Points(runs[: data.val_examples], data) if data.val_examples else None
        return Corpus(Points(runs[data.val_examples :], data), val, indexer.share(lambda at: (at / "notes").touch()))

    def build(self, assets, frozen):
        model = Network(self.config.model)
        if self.start:
            safetensors.torch.load_model(model, storage.local_folder(self.start) / "model.safetensors")
        return model

    def save(self, model, folder):
        safetensors.torch.save_model(model, str(folder / "model.safetensors"))
        return {"process": os.getpid()}


def write_points(path, count=44):
    random = np.random.default_rng(0)
    runs = [random.uniform(-3, 3, int(size)).tolist() for size in 1 + random.pareto(0.8, count).clip(0, 60)]
    path.write_text(json.dumps(runs))
    return path


def values(folder, name, *overrides):
    """33 examples in steps of 8, so that an epoch's last step has one example; three epochs are 15 steps."""
    data = folder / "points.json"
    base = {"recipe": "regression:Regression", "output": str(folder / name), "scale": {"device": "cpu"}}
    train = {"epochs": 3, "lr": 1e-2, "schedule": "cosine", "warmup": 2}
    return read_values(
        base | {"data": {"path": str(data if data.exists() else write_points(data))}, "train": train}, overrides
    )
