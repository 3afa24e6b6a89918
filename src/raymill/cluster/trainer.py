"""What `raymill.torch_trainer` returns, and Ray's `Result` for a run that has finished already."""

import tempfile
from collections.abc import Callable
from typing import Any

import ray.train
import ray.train.torch
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from raymill.cluster.reports import final_metrics
from raymill.cluster.resources import Placement
from raymill.config import Config
from raymill.errors import InputError
from raymill.run import snapshots
from raymill.run.folder import RunFolder


class Trainer(ray.train.torch.TorchTrainer):
    """Its `fit` first locks the run folder and indexes the data, which must happen once and outside the workers."""

    def __init__(self, fit: Callable[[Any], Any], config: Config, run_config: Any) -> None:
        run_config = run_config or ray.train.RunConfig(
            name="ray_train",
            storage_path=config.output,
            checkpoint_config=ray.train.CheckpointConfig(num_to_keep=1),
            failure_config=ray.train.FailureConfig(max_failures=config.scale.restarts),
        )
        if not isinstance(run_config, ray.train.RunConfig):
            raise InputError(f"run_config: should be a ray.train.RunConfig, not {run_config!r:.80}")
        scaling = ray.train.ScalingConfig(num_workers=config.scale.workers)
        super().__init__(lambda: None, scaling_config=scaling, run_config=run_config)
        self._fit = fit

    def fit(self) -> Any:
        return self._fit(self.run_config)


def finished_result(folder: RunFolder, run_config: Any) -> Any:
    """Ray's `Result` of a run that has nothing left to train."""
    metrics = final_metrics(folder.read_summary(), folder)

    def report() -> None:
        with tempfile.TemporaryDirectory() as staging:
            snapshots.write(folder, staging)
            ray.train.report(metrics, ray.train.Checkpoint.from_directory(staging))

    scaling = ray.train.ScalingConfig(resources_per_worker=Placement(0, 0, 1).request)
    return DataParallelTrainer(report, scaling_config=scaling, run_config=run_config).fit()
