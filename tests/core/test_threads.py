from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

import jaxops
from tests.support import assert_same_bits, normal


def test_callers_on_many_threads_and_devices_share_the_pool():
    weight = jaxops.quantize(normal(1, 1024, 256), "q8_0")

    @jax.jit
    def best(x, weight):
        return jaxops.top_k(jaxops.linear(x, weight), 7)

    inputs = [normal(seed, 24, 256) for seed in range(8)]
    devices = jax.devices()[:2]
    with jaxops.options(threads=1):
        expected = [best(x, weight) for x in inputs]

    def work(index):
        arguments = jax.device_put((inputs[index], weight), devices[index % len(devices)])
        with jaxops.options(threads=16):
            return [jax.tree.map(np.asarray, best(*arguments)) for _ in range(50)]

    with ThreadPoolExecutor(8) as pool:
        for results, wanted in zip(pool.map(work, range(8)), expected, strict=True):
            for result in results:
                jax.tree.map(assert_same_bits, result, wanted)
