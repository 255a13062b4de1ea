import contextlib

import pytest

from tests import compiling

OPTIMISED = {
    # These promise the same bytes on plain JAX as from the kernels, which an optimiser could break.
    "test_quantize",
    "test_nvfp4",
}


@pytest.fixture(autouse=True, scope="module")
def _skip_the_optimiser(request):
    """It takes longer than the tests that compare with an oracle take to run."""
    with contextlib.nullcontext() if request.path.stem in OPTIMISED else compiling.quickly():
        yield
