"""`jax.export`, there and back."""

import jax
from jax import export

PLATFORMS = ("cpu", "cuda", "tpu")
ANY_PLATFORM = [export.DisabledSafetyCheck.platform()]


def round_trip(function, *arguments, **settings):
    return export.deserialize(export.export(jax.jit(function), **settings)(*arguments).serialize())
