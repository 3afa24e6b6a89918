"""The examples of regression.py, apart from it so that the processes that read them need not import torch."""

import os
import sys
import time
from dataclasses import dataclass

import numpy as np

from raymill import InputError, config, storage
from raymill.data.examples import Examples


class Data(config.Data):
    val_examples: int = 11
    slow: list[int] = []  # noqa: RUF012 (examples whose read is delayed)
    decoding: float = 0.0  # seconds for each training example, whose reader's node is then noted
    ballast: int = 0  # bytes added to each batch


@dataclass
class Points(Examples):
    """Runs of points on a curve. A run is one example, and the runs differ much in length."""

    runs: list
    settings: Data

    @property
    def lengths(self):
        return np.array([len(run) for run in self.runs])

    def read(self, ids, salt):
        time.sleep(1.0 * any(number in self.settings.slow for number in ids))
        if self.settings.decoding and salt:
            time.sleep(self.settings.decoding * len(ids))
            with open(f"{self.settings.path}.nodes", "a") as file:
                file.write(f"{sys.modules['ray'].get_runtime_context().get_node_id()}\n" * len(ids))
        if os.path.exists(bad := f"{self.settings.path}.bad") and salt and int(storage.read_bytes(bad)) in ids:
            raise InputError(f"{self.settings.path}: a record is bad")
        return [self.runs[number] for number in ids]

    def collate(self, examples):
        return {
            "x": np.concatenate(examples, dtype=np.float32)[:, None],
            "ballast": np.ones(self.settings.ballast, "u1"),
        }
