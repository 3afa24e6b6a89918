"""PBT against random search from the same points: python -m benchmarks.pbt_quality TEXT [key=value]..."""

import sys
import tempfile
from pathlib import Path

import raymill
from raymill.cluster.session import connect

CONFIG = Path(__file__).parents[1] / "ray_jobs/sweep-gpt-pbt.yaml"
SEARCHES = {"pbt": [], "random": ["sweep.scheduler=asha", "sweep.rungs=[]"]}


def main(text: str, *overrides: str) -> None:
    with tempfile.TemporaryDirectory() as folder, connect():
        for seed in range(3):
            for name, search in SEARCHES.items():
                output = f"{folder}/{name}-{seed}"
                keys = [f"data.path={text}", f"data.cache={folder}/cache", f"output={output}", f"seed={seed}"]
                losses = {name: raymill.sweep(CONFIG, [*keys, *search, *overrides])["val_loss"]}
                if name == "pbt":
                    losses["replay"] = raymill.train(f"{output}/best.yaml", ["scale.engine=local"])["val_loss"]
                print(f"seed {seed}", *(f"{name} {loss:.6f}" for name, loss in losses.items()), sep="  ", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
