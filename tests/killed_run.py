"""`killed_run.py MOMENT CONFIG [key=value ...]` trains, and sends itself SIGKILL at an exact moment.

`step:N` is just after step N, once the checkpoints before it are written. `write:N` is in the middle of checkpoint N.
"""

import os
import signal
import sys
import threading
import time

import raymill
from raymill import storage
from raymill.engine.train_step import TrainStep

kind, number = sys.argv[1].split(":")
learn, write = TrainStep.step, storage.write_bytes


def writing():
    frames = [sys._current_frames()[t.ident] for t in threading.enumerate() if t.name.startswith("raymill-checkpoint")]
    return any(frame.f_code.co_name != "_worker" for frame in frames)


def step(self, share, *rest):
    outcome = learn(self, share, *rest)
    if kind == "step" and share.number + 1 == int(number):
        time.sleep(0.1)
        while writing():
            time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGKILL)
    return outcome


def write_bytes(location, content):
    if kind == "write" and location.endswith(f"step-{int(number):08d}/state.json"):
        os.kill(os.getpid(), signal.SIGKILL)
    write(location, content)


TrainStep.step, storage.write_bytes = step, write_bytes
raymill.train(sys.argv[2], sys.argv[3:])
