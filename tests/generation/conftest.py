import functools

import pytest

import jaxops
from tests.models import scripted, tiny


@pytest.fixture(scope="package")
def load(tmp_path_factory):
    """Loads a tiny model by its name."""
    return functools.cache(
        lambda name: jaxops.load(tiny.write(tmp_path_factory.mktemp(name), name))
    )


@pytest.fixture
def model(load):
    return load("llama")


@pytest.fixture(scope="package")
def scripted_model(tmp_path_factory):
    return jaxops.load(scripted.write(tmp_path_factory.mktemp("scripted")))
