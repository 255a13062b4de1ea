"""One of two processes, each with two devices. It prints what it computed, as JSON."""

import functools
import json
import sys
import time

import jax
import numpy as np
import pytest
from jax.experimental import multihost_utils
from jaxlib import _jax

import jaxops
from tests.models import tiny

PROMPTS = [[1, 5, 9, 5, 9, 5], [7], [3, 4, 3, 4]]
SETTINGS = {"max_new_tokens": 12, "ignore_eos": True, "temperature": 0.7}


def main(address, process, folder):
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_disable_most_optimizations", True)
    # By default JAX would look for a cluster, and listen beyond loopback.
    gloo = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    _jax.make_gloo_tcp_collectives = gloo
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=int(process),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    # Left to their own clocks, the two would choose bursts of different lengths.
    clock, speed = time.perf_counter, 1e4 if process == "1" else 1
    time.perf_counter = lambda: speed * clock()

    model = jaxops.load(folder, mesh=jax.make_mesh((2, 2), ("model", "data")))
    logits, _ = model(np.stack([tiny.TOKENS] * 2), model.init_cache(2, 19, dtype="float32"))
    with jaxops.options(threads=1):
        jaxops.generate(model, PROMPTS, **SETTINGS)
    with jaxops.options(threads=1 + int(process)):  # Only one of them has to compile again.
        # Another seed stands for a CPU that rounds otherwise.
        completions = jaxops.generate(model, PROMPTS, **SETTINGS, seed=int(process))
        with pytest.raises(RuntimeError, match="the processes were given different requests"):
            jaxops.generate(model, [[3 + int(process)], *PROMPTS[1:]], **SETTINGS)
    results = {
        "logits": multihost_utils.process_allgather(logits, tiled=True).tolist(),
        "tokens": [completion.tokens for completion in completions],
        "seconds": completions[0].stats["decode_seconds"],
    }
    print(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
