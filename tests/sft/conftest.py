from functools import cache

import pytest
import real_templates


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """The folder of a tiny model with one of trl's templates."""
    return cache(lambda name: real_templates.model(tmp_path_factory.mktemp(name), name))
