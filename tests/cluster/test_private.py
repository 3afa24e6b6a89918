"""Each private part of Ray that raymill uses, so that a release which moves one is noticed here."""

import ast
import inspect
import logging
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import ray
import ray.train.torch
from ray._private import ray_constants

import raymill
from raymill.cluster import private


def test_no_other_file_uses_one():
    def is_private(node):
        path = node.module if isinstance(node, ast.ImportFrom) else ast.unparse(node)
        names = [*(path or "").split("."), *(alias.name for alias in getattr(node, "names", ()))]
        return names[0] in ("ray", "tune") and any(name.startswith("_") for name in names)

    users = {
        file.name
        for file in Path(raymill.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.ImportFrom | ast.Attribute) and is_private(node)
    }
    assert users == {"private.py"}


def test_found_no_room():
    from ray.train.v2._internal.exceptions import WorkerGroupStartupTimeoutError

    assert private.found_no_room(ray.train.ControllerError(WorkerGroupStartupTimeoutError(2)))
    assert not private.found_no_room(ray.train.ControllerError(ValueError()))


def test_silence_reports():
    from ray.train.v2._internal.execution import context

    private.silence_reports()
    assert context.logger.level == logging.WARNING and "Reporting training result" in inspect.getsource(context)


def test_single_node():
    before = ray_constants.ENABLE_RAY_CLUSTER
    with private.single_node("/folder"):
        assert ray._private.services.get_node_ip_address() == "127.0.0.1"
    assert before == ray_constants.ENABLE_RAY_CLUSTER


@pytest.mark.slow
def test_never_start_by_itself_and_forget_token():
    script = """
import os, ray
from raymill.cluster import private
def token(value):
    os.environ["RAY_AUTH_TOKEN"] = value
    private.forget_token()
    return ray._raylet.AuthenticationTokenLoader.instance().get_token_for_http_header()["authorization"]
assert [token("a"), token("b")] == ["Bearer a", "Bearer b"]
ray.init = lambda: os._exit(1)
private.never_start_by_itself()
try:
    ray.put(1)
except ray.exceptions.RaySystemError:
    print("refused")
"""
    env = os.environ | {"RAY_AUTH_MODE": "token"}
    assert subprocess.run([sys.executable, "-c", script], env=env, capture_output=True).stdout == b"refused\n"


@pytest.mark.slow
@pytest.mark.usefixtures("ray_session")
class TestOnRay:
    """A node that is being drained is in test_nodes.py."""

    def test_the_session_and_its_processes(self, ray_session):
        assert Path(private.session_folder(), "logs").is_dir() and private.session_folder().startswith(
            ray_session.scratch
        )
        assert {"raylet", "gcs_server"} <= {psutil.Process(pid).name() for pid in private.started_pids()}
        assert all(os.getpgid(pid) == pid for pid in private.started_pids())  # by `in_new_process_groups`
        scripts = {Path(part).name for pid in private.started_pids() for part in psutil.Process(pid).cmdline()}
        assert "log_monitor.py" in scripts and not scripts & {"monitor.py", "dashboard.py"}  # by `without_services`

    def test_nodes_and_workers(self):
        assert [private.is_head(node) for node in ray.nodes()] == [True] and private.draining_nodes() == set()
        assert ray.get(ray.remote(private.is_worker).remote()) and not private.is_worker()

    def test_data_statistics(self):
        assert private.start_data_statistics() == private.start_data_statistics()
        assert isinstance(private.start_data_statistics(), ray.actor.ActorHandle)

    def test_workers_meet_in_a_file_without_helpers(self, tmp_path):
        niceness = os.nice(0)

        def loop():
            import torch.distributed

            assert torch.distributed.get_world_size() == 2 and list(tmp_path.glob("?" * 32))
            assert os.nice(0) == niceness
            assert not any("Autoscaling" in each["name"] for each in ray.util.list_named_actors(all_namespaces=True))
            ray.train.report({})

        class WithoutTorch(ray.train.UserCallback):
            def after_report(self, **_):
                (tmp_path / "controller").write_text(str("torch" in sys.modules))

        trainer = ray.train.torch.TorchTrainer(
            loop,
            torch_config=private.file_rendezvous("gloo", str(tmp_path)),
            scaling_config=ray.train.ScalingConfig(num_workers=2),
            run_config=ray.train.RunConfig(name="run", storage_path=tmp_path, callbacks=[WithoutTorch()]),
        )
        usual = len(trainer._create_default_callbacks())
        assert len(private.without_helpers(trainer)._create_default_callbacks()) == usual - 2
        assert private.without_autoscaling(trainer).fit().error is None
        assert (tmp_path / "controller").read_text() == "False"
