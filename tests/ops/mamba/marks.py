"""Narrows the `implementation` fixture to the runs that can differ."""

import jax
import pytest

import jaxops

# Those with an underscore add only matrix products to another instruction set.
_ISAS = [isa for isa in jaxops.info()["isas"] if "_" not in isa and jax.default_backend() == "cpu"]

both_implementations = pytest.mark.parametrize("implementation", ["xla", "native"], indirect=True)
every_vector_width = pytest.mark.parametrize(
    "implementation", ["xla", *(_ISAS or ["native"])], indirect=True
)
