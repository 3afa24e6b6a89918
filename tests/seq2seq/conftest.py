import pytest

import raymill
from raymill.demos import seq2seq as demo


@pytest.fixture(scope="session")
def transcriber(tmp_path_factory):
    """The run folder of the demo's model, trained locally, and the demo's data."""
    folder = tmp_path_factory.mktemp("transcriber")
    (folder / "data").mkdir()
    values = demo.write(folder / "data") | {"recipe": "seq2seq", "output": str(folder / "run")}
    raymill.train(values | {"scale": {"engine": "local"}}, ["train.eval_every=1000"])
    return folder / "run", folder / "data"
