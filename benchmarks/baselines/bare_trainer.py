"""A TorchTrainer on a stock Ray whose worker imports torch and a model of transformers', and trains nothing."""

import os
import tempfile
from pathlib import Path


def loop() -> None:
    from transformers import Qwen3ForCausalLM

    print(f"step 1/1  loss of no {Qwen3ForCausalLM.__name__}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        # With these, Ray stays on loopback and asks no metadata service.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.update(HOME=home, RAY_TMPDIR=home, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", GLOO_SOCKET_IFNAME="lo")
        import ray.train.torch

        ray.init(include_dashboard=False)
        ray.train.torch.TorchTrainer(loop, scaling_config=ray.train.ScalingConfig(num_workers=1)).fit()
        ray.shutdown()
