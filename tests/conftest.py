import os

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.pop("RAY_ADDRESS", None)
# The models are tiny, and threads would only wait for each other. It also gives every process the same bits.
os.environ["OMP_NUM_THREADS"] = "1"
# Commands and Ray's workers import the recipe in regression.py.
os.environ["PYTHONPATH"] = os.path.dirname(__file__)

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("support")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="module")
def ray_session():
    """An embedded Ray for the rest of a module. While it lasts, `scale.engine: auto` means Ray."""
    from raymill.cluster.session import connect

    with connect(cpus=3) as session:
        yield session
