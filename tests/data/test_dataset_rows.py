"""Rows of a Ray Dataset, as its tasks encode them."""

import pickle
import subprocess
import sys

from raymill.api.loading import load_recipe
from raymill.sources import rows


def test_a_task_encodes_rows_without_importing_torch():
    config = load_recipe({"recipe": "sft", "data": {"path": "given", "text_column": "story"}}).config
    task = "import pickle, sys; print(pickle.load(sys.stdin.buffer)({'bytes': b'Once'}), 'torch' in sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", task], input=pickle.dumps(rows.encoder(config)))
    assert printed.decode().strip() == """('records', b'{"story": "Once"}') False"""
