import jax
import pytest

from tests.cuda import emulation


@pytest.fixture(autouse=True)
def _needs_a_gpu():
    if jax.default_backend() != "gpu" and not emulation.installed():
        pytest.skip("JAX has no GPU")
