"""The command skips Python's teardown, and must lose nothing by it."""

import subprocess
import sys
from pathlib import Path

from regression import values
from support import command, write_config

_SCRIPT = """
import atexit, sys, threading
from raymill import process
class Freed:
    def __del__(self): print("torn down")
kept = Freed()
with process.quick_exit():
    atexit.register(print, "handler")
    threading.Timer(0.1, print, ["thread"]).start()
    sys.exit(2)
"""


def test_threads_handlers_output_and_status_outlast_a_quick_exit():
    done = subprocess.run([sys.executable, "-E", "-c", _SCRIPT], capture_output=True, text=True)  # -E: buffered
    assert (done.returncode, done.stdout, done.stderr) == (2, "thread\nhandler\n", "")


def test_a_file_that_a_users_callback_leaves_open_is_flushed(tmp_path):
    config = values(tmp_path, "run", "train.max_steps=1", "train.callbacks=user_callbacks:LeavesAFileOpen")
    assert not command("train", write_config(tmp_path / "c.yaml", config), cwd=Path(__file__).parent).returncode
    assert (tmp_path / "run/notes.txt").read_text() == "unflushed"
