import jax
import pytest

from tests.cuda import emulation

# cuDNN, graphs and arrays of gigabytes need a real GPU.
collect_ignore = ["test_defaults.py"] if emulation.installed() else []


@pytest.fixture(autouse=True)
def _needs_a_gpu():
    if jax.default_backend() != "gpu" and not emulation.installed():
        pytest.skip("JAX has no GPU")
