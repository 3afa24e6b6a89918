"""`ray job submit` to a real head, from and to a real S3 server."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import boto3
import jsonschema
import kubernetes_validate
import pytest
import ray
import regression
import tiny
from clusters import BIN, free_port, private_home, s3_environment, server
from support import assert_same_curve, command, wait_for, write_config

import raymill
from raymill.config.loading import read_values

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def s3():
    port = free_port()
    env = s3_environment(port)
    with server([BIN / "moto_server", "-H", "127.0.0.1", "-p", port], port):
        keys = {"aws_access_key_id": "test", "aws_secret_access_key": "test", "region_name": "us-east-1"}
        client = boto3.client("s3", endpoint_url=env["AWS_ENDPOINT_URL"], **keys)
        client.create_bucket(Bucket="bucket")
        yield env, client


def upload(client, folder, prefix):
    for path in filter(Path.is_file, folder.rglob("*")):
        client.put_object(Bucket="bucket", Key=f"{prefix}/{path.relative_to(folder)}", Body=path.read_bytes())


def download(client, prefix, folder):
    for item in client.list_objects_v2(Bucket="bucket", Prefix=f"{prefix}/")["Contents"]:
        if not item["Key"].endswith("/"):
            (path := folder / item["Key"].removeprefix(f"{prefix}/")).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(client.get_object(Bucket="bucket", Key=item["Key"])["Body"].read())
    return folder


@pytest.fixture(scope="module")
def submit(s3):
    dashboard, agent = free_port(), free_port()
    ports = [f"--port={free_port()}", f"--dashboard-port={dashboard}", f"--dashboard-agent-listen-port={agent}"]
    head = [BIN / "ray", "start", "--head", "--block", "--num-cpus=2", "--num-gpus=0", "--node-ip-address=127.0.0.1"]
    with private_home() as env, server([*head, "--object-store-memory=300000000", *ports], agent, env | s3[0]):
        env = os.environ | env | {"RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{dashboard}"}
        wait_for(lambda: subprocess.run([BIN / "ray", "job", "list"], env=env, capture_output=True).returncode == 0)

        def run(folder, verb, *arguments, options=()):
            shutil.copytree(ROOT / "ray_jobs", folder / "ray_jobs", dirs_exist_ok=True)
            line = [BIN / "ray", "job", "submit", "--working-dir", ".", *options, "--", "raymill", verb, *arguments]
            streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
            return subprocess.run(line, cwd=folder, env=env, text=True, timeout=800, **streams)

        yield run


def test_a_job_trains_from_relative_paths_with_the_uploaded_source(submit, tmp_path):
    (work := tmp_path / "work").mkdir()
    shutil.copytree(ROOT / "src", work / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("regression.py", "points.py"):
        shutil.copy(ROOT / "tests" / name, work / "src")
    config = regression.values(work, "local")
    raymill.train(config, [f"output={tmp_path / 'local'}"])
    write_config(work / "c.yaml", config | {"output": "run", "data": {"path": "points.json"}})
    options = "--runtime-env", "ray_jobs/runtime_env.yaml"
    lost = submit(work, "train", "c.yaml", options=options)
    assert lost.returncode and "exit code 2" in lost.stdout and "which Ray deletes" in lost.stdout, lost.stdout
    job = submit(work, "train", "c.yaml", f"output={tmp_path / 'run'}", "scale.workers=2", options=options)
    assert job.returncode == 0 and "step 15/15  loss" in job.stdout and "Traceback" not in job.stdout, job.stdout
    assert_same_curve(tmp_path / "run", tmp_path / "local")
    assert json.loads((tmp_path / "run/summary.json").read_text())["engine"] == "ray"


def test_a_job_trains_from_and_to_s3_and_one_machine_goes_on_with_it(submit, s3, tmp_path):
    env, client = s3
    upload(client, tiny.speech_corpus(tmp_path / "data"), "my corpus")
    raymill.train(tiny.config(tmp_path / "data", tmp_path / "local"))
    (work := tmp_path / "work").mkdir()
    config = write_config(work / "c.yaml", tiny.config("s3://bucket/my corpus", "s3://bucket/run"))
    job = submit(work, "train", "c.yaml", "train.max_steps=4")
    assert job.returncode == 0, job.stdout
    resumed = command("train", config, env=env)
    assert "resuming from step 4" in resumed.stderr and resumed.returncode == 0, resumed.stderr
    run = download(client, "run", tmp_path / "run")
    assert_same_curve(run, tmp_path / "local")
    assert (run / "model/model.safetensors").exists()
    assert not any(
        env["AWS_SECRET_ACCESS_KEY"].encode() in path.read_bytes() for path in run.rglob("*.*") if path.is_file()
    )


def test_a_job_sweeps(submit, tmp_path):
    (work := tmp_path / "work").mkdir()
    config = regression.values(work, "unused") | {"output": str(tmp_path / "sweep"), "data": {"path": "points.json"}}
    write_config(work / "c.yaml", config | {"sweep": {"space": {"train.lr": [1e-9, 1e-2]}, "search": "grid"}})
    job = submit(work, "sweep", "c.yaml")
    assert job.returncode == 0 and "best: trial 2  train.lr=0.01" in job.stdout, job.stdout


def test_the_rayjob_has_kuberays_fields_and_valid_pods():
    job = read_values(ROOT / "ray_jobs/rayjob.yaml")
    spec, cluster = job["spec"], job["spec"]["rayClusterSpec"]
    # The names are those of RayJobSpec, RayClusterSpec and its groups in KubeRay's ray.io/v1.
    assert (job["apiVersion"], job["kind"]) == ("ray.io/v1", "RayJob")
    assert spec.keys() <= {"entrypoint", "backoffLimit", "shutdownAfterJobFinishes", "runtimeEnvYAML", "rayClusterSpec"}
    assert cluster.keys() <= {"rayVersion", "authOptions", "headGroupSpec", "workerGroupSpecs"}
    assert cluster["authOptions"] == {"mode": "token"} and cluster["rayVersion"] == ray.__version__
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        assert group.keys() <= {"groupName", "replicas", "minReplicas", "maxReplicas", "rayStartParams", "template"}
        assert all(isinstance(value, str) for value in group["rayStartParams"].values())
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}, **group["template"]}
        kubernetes_validate.validate(pod, "1.37", strict=True)


def test_cluster_yaml_meets_rays_schema_and_opens_no_port():
    config = read_values(ROOT / "cluster.yaml")
    jsonschema.validate(
        config, json.loads(Path(ray.__file__).with_name("autoscaler").joinpath("ray-schema.json").read_text())
    )
    assert "security_group" not in config["provider"]
    starts = [line for key in ("head", "worker") for line in config[f"{key}_start_ray_commands"] if "ray start" in line]
    assert len(starts) == 2 and all("RAY_AUTH_MODE=token ray start" in line for line in starts)
    assert "--dashboard-host=127.0.0.1" in starts[0]
    assert "GPU" not in config["available_node_types"][config["head_node_type"]]["resources"]
