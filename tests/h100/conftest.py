import os

import pytest

import jaxops

# These tests need JAX's CUDA plugin and jaxops's CUDA module, which `.ci/h100` sets up.
collect_ignore_glob = [] if "JAXOPS_CUDA_BUILD" in os.environ else ["test_*.py"]


@pytest.fixture(params=["xla", "native"])
def implementation(request):
    with jaxops.options(implementation=request.param):
        yield request.param
