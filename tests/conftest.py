import jax
import pytest

import jaxops

jax.config.update("jax_num_cpu_devices", 4)


def _implementations():
    """Plain JAX and every kernel this machine runs. Missing kernels fail, and never fall back."""
    if jax.default_backend() != "cpu":
        return ["xla", "native"]
    return ["xla", *(jaxops.info()["isas"] or ["native"])]


@pytest.fixture(params=_implementations())
def implementation(request):
    """Forces each implementation in turn, and gives "xla" or "native"."""
    if request.param in ("xla", "native"):
        settings = {"implementation": request.param}
    else:
        settings = {"implementation": "native", "isa": request.param}
    with jaxops.options(**settings):
        yield settings["implementation"]


@pytest.fixture(autouse=True, scope="module")
def _drop_compiled_programs():
    """Thousands of live executables would run the process out of memory mappings."""
    yield
    jax.clear_caches()
