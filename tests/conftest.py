import gc
import os

import jax
import pytest

import jaxops
from tests import compiling

jax.config.update("jax_num_cpu_devices", 4)
gc.set_threshold(100_000)  # Tracing makes so many objects that collecting would take a tenth.


def _implementations():
    """Plain JAX and the kernels. Missing kernels fail, and never fall back."""
    if jax.default_backend() != "cpu":
        return ["xla", "native"]
    # tests/native compares the lesser instruction sets with the best.
    info = jaxops.info()
    isas = info["isas"] if os.environ.get("JAXOPS_TEST_ALL_ISAS") else [info["isa"]]
    return ["xla", *(isas if info["isas"] else ["native"])]


def _forcing(name):
    if name in ("xla", "native"):
        return jaxops.options(implementation=name)
    return jaxops.options(implementation="native", isa=name)


@pytest.fixture(params=_implementations())
def implementation(request):
    """Forces each implementation in turn, and gives "xla" or "native"."""
    with _forcing(request.param):
        yield "xla" if request.param == "xla" else "native"


@pytest.fixture(params=_implementations()[1:])
def kernel(request):
    """Forces each implementation but plain JAX."""
    with _forcing(request.param):
        yield


def pytest_collection_modifyitems(items):
    """Runs no kernel again on an instruction set that only inherits it from another."""

    def repeats(item):
        marker = item.get_closest_marker("same_kernels_on")
        chosen = item.callspec.params if marker and hasattr(item, "callspec") else {}
        name = chosen.get("implementation") or chosen.get("kernel")
        return name and name in marker.args and name != _implementations()[-1]  # One always runs.

    items[:] = [item for item in items if not repeats(item)]


@pytest.fixture(autouse=True, scope="module")
def _drop_compiled_programs():
    """Thousands of live executables would run the process out of memory mappings."""
    gc.collect()
    gc.freeze()  # Or each collection, as in JAX's search for leaks, would walk all that is left.
    yield
    jax.clear_caches()


@pytest.fixture(autouse=True, scope="session")
def _compile_on_one_thread():
    with compiling.on_one_thread():
        yield


@pytest.fixture
def quick_compiles():
    """For tests of the logic around the ops, whose time would mostly go to XLA's optimiser."""
    with compiling.quickly():
        yield


@pytest.fixture
def one_torch_thread(quick_compiles):
    """On a busy machine, its idle threads spin for longer than the tests compute."""
    import torch

    torch.set_num_threads(1)
