import json

import numpy as np
import safetensors.torch
from torch import nn

from raymill import config, storage
from raymill.data.examples import Corpus, Examples, split
from raymill.engine.recipe import Recipe


class Config(config.Config):
    class Model(config.Model):
        hidden: int = 32

    model: Model = Model()


class Rows(Examples):
    def __init__(self, rows):
        self.rows, self.lengths = rows, np.ones(len(rows), int)

    def read(self, ids, salt):
        return [self.rows[number] for number in ids]

    def collate(self, examples):
        return {name: np.array([row[name] for row in examples], np.float32) for name in "xy"}


class Network(nn.Sequential):
    def forward(self, batch):
        errors = super().forward(batch["x"])[:, 0] - batch["y"]
        return {"loss": errors.square().sum(), "count": len(errors)}


class Fit(Recipe):
    schema = Config

    def index(self, indexer):
        def load(key, location):
            texts = [storage.read_bytes(file.location) for file in indexer.find(key, location, (".jsonl",))]
            return Rows([json.loads(line) for text in texts for line in text.splitlines() if line.strip()])

        data = self.config.data
        rows = load("data.path", data.path)
        train, val = (rows, load("data.val_path", data.val_path)) if data.val_path else split(rows, data.val_fraction)
        return Corpus(train, val, indexer.share(lambda at: (at / "inputs").write_text(str(len(rows.rows[0]["x"])))))

    def build(self, assets, frozen):
        inputs, hidden = int((assets / "inputs").read_text()), self.config.model.hidden
        model = Network(nn.Linear(inputs, hidden), nn.Tanh(), nn.Linear(hidden, 1))
        if self.start:
            safetensors.torch.load_model(model, storage.local_folder(self.start) / "model.safetensors")
        return model

    def save(self, model, folder):
        (folder / "inputs").write_text(str(model[0].in_features))
        safetensors.torch.save_model(model, str(folder / "model.safetensors"))
