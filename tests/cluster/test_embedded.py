"""The Ray that raymill starts: it stays on loopback and leaves nothing behind."""

import ipaddress
import os
import re
import shutil
import signal
import subprocess
import uuid
from contextlib import suppress

import psutil
import pytest
from regression import values
from support import OWN_MOUNTS, RAYMILL, logged_steps, needs_mounts, rows, wait_for, write_config

pytestmark = pytest.mark.slow

SMALL_SHARED_MEMORY = *OWN_MOUNTS, "sh", "-c", 'mount -t tmpfs -o size=64m none /dev/shm && exec "$@"', "sh"


class Run:
    def __init__(self, folder, *overrides, prefix=(), command=("train",)):
        config = write_config(folder / "c.yaml", values(folder, "run", "scale.engine=ray", *overrides))
        self.home, self.log, self.seen = folder / "home", folder / "log", set()
        self.home.mkdir()
        self.token = f"hf_{uuid.uuid4().hex}"
        env = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "AWS_"))}
        env |= {"HOME": str(self.home), "HF_TOKEN": self.token}
        with open(self.log, "w") as log:
            line = [*prefix, RAYMILL, command[0], config, *command[1:]]
            self.process = subprocess.Popen(line, env=env, stdout=log, stderr=log, start_new_session=True)

    def watch(self, until=lambda: False):
        """Notes every process of the run until it ends or the condition holds."""

        def look():
            with suppress(psutil.Error):
                self.seen |= set(psutil.Process(self.process.pid).children(recursive=True))
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(0.2)
            return until() or self.process.poll() is not None

        wait_for(look)

    def alive(self):
        found = []
        for process in self.seen:
            with suppress(psutil.Error):
                found += [process] * (process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
        return found

    def end(self):
        self.watch()
        wait_for(lambda: not self.alive(), seconds=30)
        assert len(self.seen) > 3 and not list(self.home.iterdir())
        return self.process.returncode, self.log.read_text()


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_a_whole_run_names_no_address_but_loopback(tmp_path):
    tracer = "strace", "-f", "--seccomp-bpf", "-e", "trace=connect,bind,sendto", "-s", "0", "-o", tmp_path / "trace"
    run = Run(tmp_path, "scale.workers=2", prefix=tracer)
    code, log = run.end()
    assert code == 0 and all(
        line.startswith(("files for ", "33 training", "step ", "finished")) for line in log.splitlines()
    ), log
    pattern = r'(connect|bind|sendto)\(.*?port=htons\((\d+)\).*?(?:inet_addr\(|AF_INET6, )"([^"]+)"'
    calls = set(re.findall(pattern, (tmp_path / "trace").read_text()))
    assert len(calls) > 5
    assert not [call for call in calls if not is_loopback(call[2]) or call[1] == "53"]
    assert not any(run.token.encode() in path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file())


@pytest.mark.parametrize(
    "number, prefix",
    [(signal.SIGINT, ()), pytest.param(signal.SIGTERM, SMALL_SHARED_MEMORY, marks=needs_mounts)],
    ids=["in a terminal", "in Docker"],
)
def test_a_signal_to_the_group_saves_and_leaves_no_process(number, prefix, tmp_path):
    keys = "model.pause=0.2", "train.epochs=1000", "train.checkpoint_every=10000", f"data.ballast={16 << 20}"
    run = Run(tmp_path, *keys, prefix=prefix)
    run.watch(until=lambda: logged_steps(tmp_path / "run") > 8)  # more than Docker's 64 MB have been streamed
    listeners = [
        link.laddr.ip for member in run.alive() for link in member.net_connections() if link.status == "LISTEN"
    ]
    os.killpg(run.process.pid, number)  # as a terminal and `timeout` do
    code, log = run.end()
    assert listeners and all(map(is_loopback, listeners))
    step = len(rows(tmp_path / "run"))
    assert code == 1 and f"stopped at step {step};" in log and "Traceback" not in log, log
    assert (tmp_path / f"run/checkpoints/step-{step:08d}/manifest-0.json").exists()


def test_a_failure_is_one_message_and_leaves_no_process(tmp_path):
    code, log = Run(tmp_path, "model.fault=memory").end()
    assert code == 1 and log.splitlines()[2:] == [log.splitlines()[-1]] and "out of memory" in log, log


def test_a_kill_leaves_no_process(tmp_path):
    run = Run(tmp_path, "model.pause=0.2", "train.epochs=1000", command=("sweep", "sweep.space.train.lr=[0.01]"))
    run.watch(until=lambda: logged_steps(tmp_path / "run/trials/0001"))
    run.process.kill()
    assert run.end()[0] == -signal.SIGKILL
