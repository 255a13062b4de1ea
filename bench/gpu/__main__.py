import functools
import os
from typing import Any

import jax
import jax.numpy as jnp

import jaxops
from bench import timing
from bench.__main__ import main
from bench.case import OURS, Case
from bench.gpu import suites
from bench.gpu.runs import device_run, normal
from bench.limits import Limits


def _machine() -> dict[str, Any]:
    return {"gpu": jax.devices()[0].device_kind, "jax": jax.__version__}


@functools.cache
def _limits() -> Limits:
    """A copy's bandwidth, which counts reads and writes, and a float32 product's rate."""
    x = normal(16384, 16384)

    def seconds(function: Any, x: jax.Array) -> float:
        contenders = {OURS: lambda: device_run(function, x, answer=lambda y: y[0])}
        return timing.measure(Case("limit", contenders), 2).ours

    product = seconds(lambda x: jnp.matmul(x, x, precision="highest"), x[:4096, :4096])
    return Limits(2 * x.nbytes / seconds(jnp.negative, x), 2 * 4096**3 / product)


if __name__ == "__main__":
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs memory too.
    if jax.default_backend() != "gpu":
        raise SystemExit("JAX has no GPU; `python -m bench` times the CPU")
    if jaxops.info()["advice"]:
        jaxops.tune()
    main(suites, _machine, _limits)
