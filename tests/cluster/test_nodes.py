"""Several nodes on one machine, with a head that does no work."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from unittest import mock

import pytest
import ray
from clusters import private_home
from ray._private import internal_api, ray_constants
from ray.cluster_utils import Cluster
from ray.core.generated import autoscaler_pb2
from regression import values
from support import assert_same_curve, assert_same_weights, logged_steps, rows, wait_for

import raymill
from raymill.cluster import resources
from raymill.cluster.session import Session
from raymill.config import Scale
from raymill.run import lock as ownership

pytestmark = pytest.mark.slow

NODE = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 150 << 20}
QUICK_TO_NOTICE = {
    "health_check_period_ms": 1000,
    "health_check_failure_threshold": 3,
    "health_check_initial_delay_ms": 1000,
}
SLOW = "model.pause=0.2", "train.checkpoint_every=2", "scale.workers=2"


@pytest.fixture(scope="module")
def cluster():
    with (
        private_home() as env,
        mock.patch.dict(os.environ, env),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
    ):
        ray._raylet.AuthenticationTokenLoader.instance().reset_cache()
        nodes = Cluster(
            initialize_head=True,
            head_node_args=NODE | {"num_cpus": 0, "include_dashboard": False, "_system_config": QUICK_TO_NOTICE},
        )
        try:
            for _ in range(2):
                nodes.add_node(**NODE)
            ray.init(nodes.address, log_to_driver=False)
            yield nodes
        finally:
            ray.shutdown()
            nodes.shutdown()
            ray._raylet.AuthenticationTokenLoader.instance().reset_cache()


def drain(node):
    reason = autoscaler_pb2.DRAIN_NODE_REASON_PREEMPTION
    accepted, _ = ray._private.worker.global_worker.gcs_client.drain_node(node.node_id, reason, "spot", 2**62)
    assert accepted


def test_a_lost_node_and_a_drained_one_are_replaced_with_the_same_weights(cluster, tmp_path, capsys):
    raymill.train(values(tmp_path, "unbroken", *SLOW, "model.dropout=0.2", "train.epochs=5"))
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(raymill.train, values(tmp_path, "run", *SLOW, "model.dropout=0.2", "train.epochs=5"))
        lost, drained = cluster.worker_nodes
        wait_for(lambda: logged_steps(tmp_path / "run") > 2 or run.done())
        cluster.remove_node(lost, allow_graceful=False)
        reached = logged_steps(tmp_path / "run")
        cluster.add_node(**NODE)
        cluster.add_node(**NODE)
        wait_for(lambda: logged_steps(tmp_path / "run") > reached + 2 or run.done())
        busy = ray._private.state.available_resources_per_node()
        drained = next(node for node in cluster.worker_nodes if not busy[node.node_id].get("CPU"))
        drain(drained)
        run.result()
    cluster.remove_node(drained)
    said = capsys.readouterr().err
    assert "a worker was lost" in said and "a worker's node is being drained" in said
    assert_same_curve(tmp_path / "run", tmp_path / "unbroken", tolerance=0)
    assert_same_weights(tmp_path / "run", tmp_path / "unbroken")


def test_an_elastic_run_shrinks_and_grows(cluster, tmp_path, capsys):
    raymill.train(values(tmp_path, "local", "scale.engine=local", "train.epochs=20"))
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(raymill.train, values(tmp_path, "run", *SLOW, "scale.min_workers=1", "train.epochs=20"))
        wait_for(lambda: logged_steps(tmp_path / "run") > 2 or run.done())
        cluster.remove_node(next(iter(cluster.worker_nodes)))
        reached = logged_steps(tmp_path / "run")
        wait_for(lambda: logged_steps(tmp_path / "run") > reached + 2 or run.done())
        cluster.add_node(**NODE)
        assert run.result()["hardware"]["workers"] == 2
    said = capsys.readouterr().err
    assert "training on 1 of 2 workers" in said and "there is room for more workers" in said
    assert_same_curve(tmp_path / "run", tmp_path / "local")


def test_a_slow_consumer_of_ten_times_the_store_spills_nothing(cluster, tmp_path):
    size, store = 8 << 20, NODE["object_store_memory"]
    steps = 10 * store // size + 1
    overrides = f"data.ballast={size}", f"train.max_steps={steps}", "model.pause=0.02", "data.val_examples=0"
    state, peak = internal_api.get_state_from_address(ray.get_runtime_context().gcs_address), 0
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(raymill.train, values(tmp_path, "run", *overrides, "train.checkpoint_every=1000"))
        while not run.done():
            stats = internal_api.get_memory_info_reply(state).store_stats
            peak = max(peak, stats.object_store_bytes_primary_copy)  # copies from a reader's node are just evicted
            wait([run], 0.3)
    assert run.result()["steps"] == len(rows(tmp_path / "run")) == steps
    assert size <= peak < store and stats.spilled_bytes_total == 0


def test_a_slow_decoder_runs_on_a_node_of_its_own_until_that_is_lost(cluster, tmp_path):
    """A worker's share of a step takes three times as long to decode as to train, so two readers could not keep up."""

    class AddsReaders(raymill.Callback):
        def on_start(self, run):
            (tmp_path / "placed").touch()  # all nodes here are alike, so theirs comes once the workers are placed
            wait_for((tmp_path / "added").exists)

    keys = "scale.workers=2", "model.pause=0.4", "data.decoding=0.3", "data.val_examples=4", "train.epochs=12"
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(raymill.train, values(tmp_path, "run", *keys), callbacks=[AddsReaders()])
        wait_for(lambda: (tmp_path / "placed").exists() or run.done())
        readers = cluster.add_node(**NODE | {"num_cpus": 8})
        (tmp_path / "added").touch()
        wait_for(lambda: logged_steps(tmp_path / "run") > 25 or run.done())
        nodes = (tmp_path / "points.json.nodes").read_text().split()
        cluster.remove_node(readers, allow_graceful=False)
        run.result()
    assert len(nodes) - nodes.count(readers.node_id) == 8  # the first step
    raymill.train(values(tmp_path, "local", *keys[-2:], "scale.engine=local"))
    assert_same_curve(tmp_path / "run", tmp_path / "local")


def test_a_folder_that_a_node_cannot_see_is_refused(cluster, tmp_path):
    # All nodes here share one disk, so the folder is made another's: it holds a token that is not the driver's.
    with (
        mock.patch.object(
            ownership, "own", return_value=mock.MagicMock(__enter__=lambda _: "token", __exit__=lambda *_: None)
        ),
        pytest.raises(raymill.InputError, match="a worker's node does not see"),
    ):
        raymill.train(values(tmp_path, "run"))
    assert not logged_steps(tmp_path / "run")


def test_nodes_that_are_yet_to_be_launched_count(cluster):
    launcher = Path(shutil.copy(Path(__file__).parents[2] / "cluster.yaml", Path.home() / "ray_bootstrap_config.yaml"))
    try:
        assert resources.place(Scale(workers=32), Session()).gpus == 1
        with pytest.raises(raymill.InputError, match="can launch only 32"):
            resources.place(Scale(workers=33), Session())
    finally:
        launcher.write_text("{}")


def test_device_auto_goes_by_the_nodes_and_not_by_the_head(cluster):
    assert resources.place(Scale(), Session()).gpus == 0
    cluster.add_node(**NODE | {"num_gpus": 2, "num_cpus": 2})
    assert resources.place(Scale(workers=2), Session()).gpus == 1
    assert resources.place(Scale(device="cpu"), Session()).gpus == 0
    with pytest.raises(raymill.InputError, match="each with a GPU, but this Ray has or can launch only 2"):
        resources.place(Scale(workers=3), Session())


@pytest.mark.parametrize("share, at_once", [(0.5, 4), (1, 2)])
def test_trials_get_the_gpus_that_they_ask_for(share, at_once, cluster, tmp_path, capsys):
    if not ray.cluster_resources().get("GPU"):
        cluster.add_node(**NODE | {"num_gpus": 2, "num_cpus": 2})
    config = values(tmp_path, "sweep", "recipe=logical_gpus:Regression", "scale.device=auto", f"model.width={at_once}")
    raymill.sweep(config | {"sweep": {"space": {"seed": list(range(at_once))}, "rungs": [], "gpus": share}})
    assert f"{at_once} at a time, each on 1 × {share} GPU" in capsys.readouterr().err
    summaries = [json.loads(path.read_text()) for path in tmp_path.glob("sweep/trials/*/summary.json")]
    assert sorted(summary["gpus"] for summary in summaries) == sorted(["0", "1"] * (at_once // 2))
    assert {summary["claim"] for summary in summaries} == {share}
