"""The wait for a slow decoder, without and with CPU nodes: PYTHONPATH=$PWD/tests python -m benchmarks.readers"""

import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from clusters import private_home

import raymill
from raymill.run.metrics import read_columns

NODE = {"num_gpus": 0, "object_store_memory": 150 << 20}
# A worker's four examples take 1.2 s to decode and 0.4 s to train. Both sleep, as all nodes share this machine's cores.
KEYS = "scale.workers=2", "model.pause=0.4", "data.decoding=0.3", "data.val_examples=4"


class AwaitsReaders(raymill.Callback):
    """No node has a GPU, so the readers' node is added only once the workers have been placed on the others."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def on_start(self, run: Any) -> None:
        (self.folder / "placed").touch()
        while not (self.folder / "added").exists():
            time.sleep(0.1)

    def on_step(self, run: Any) -> None:
        run.log({"waited": run.progress.data_wait_seconds})


def main() -> None:
    import ray
    import regression
    from ray.cluster_utils import Cluster

    cluster = Cluster(initialize_head=True, head_node_args=NODE | {"num_cpus": 0, "include_dashboard": False})
    for _ in range(2):
        cluster.add_node(num_cpus=1, **NODE)
    ray.init(cluster.address)
    for cpus, steps in ((8, 400), (0, 50)):
        with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(1) as pool:
            config = regression.values(folder := Path(name), "run", *KEYS, f"train.max_steps={steps}")
            run = pool.submit(raymill.train, config, callbacks=[AwaitsReaders(folder)])
            while not ((folder / "placed").exists() or run.done()):
                time.sleep(0.1)
            readers = cpus and cluster.add_node(num_cpus=cpus, **NODE)
            (folder / "added").touch()
            share, log = run.result()["data_wait_share"], read_columns(f"{folder}/run/metrics.csv")
            seconds, waited = log["seconds"], log["waited"]
            later = (waited[-1] - waited[9]) / (seconds[-1] - seconds[9])
            print(f"{cpus} CPUs: waited {share:.1%} of {seconds[-1]:.0f} s, and {later:.1%} after step 10", flush=True)
            if readers:
                cluster.remove_node(readers)
    ray.shutdown()
    cluster.shutdown()


if __name__ == "__main__":
    with private_home() as environment:
        os.environ.update(environment)
        main()
