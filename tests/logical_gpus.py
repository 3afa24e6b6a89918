"""A recipe for nodes that only declare GPUs: it computes on the CPU, and notes what Ray gave it."""

import os
from pathlib import Path

import ray
import regression
import torch
from support import wait_for

from raymill.engine import hardware


class Regression(regression.Regression):
    def __setstate__(self, state):
        vars(self).update(state)
        if ray.get_gpu_ids():
            hardware.local_device = lambda _: torch.device("cpu")

    def save(self, model, folder):
        # `model.width` trials must get this far together.
        (run := Path(self.config.output)).joinpath("arrived").touch()
        wait_for(lambda: len(list(run.parent.glob("*/arrived"))) == self.config.model.width)
        claim = ray.get_runtime_context().get_assigned_resources()["GPU"]
        return super().save(model, folder) | {"gpus": os.environ["CUDA_VISIBLE_DEVICES"], "claim": claim}
