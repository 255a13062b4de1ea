import functools

import jax
import pytest

import jaxops
from tests.models import scripted, tiny


@pytest.fixture(autouse=True, scope="package")
def _drop_compiled_programs():
    """Only after all these modules, which run the same programs."""
    yield
    jax.clear_caches()


@pytest.fixture(autouse=True)
def _quickly(quick_compiles):
    pass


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
