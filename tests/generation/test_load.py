"""Many calls, at once and one after another."""

import gc
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import pytest

import jaxops
from tests.generation.support import EXACT, PROMPT


def test_eight_threads_get_what_each_would_alone(model):
    def tokens(seed):
        drafting = {"draft": ["ngram", model, None][seed % 3], "draft_tokens": 3}
        settings = EXACT | {"max_new_tokens": 40, "temperature": 0.5, "seed": seed}
        return jaxops.generate(model, PROMPT, **drafting, **settings).tokens

    with ThreadPoolExecutor(8) as threads:
        together = list(threads.map(tokens, range(16), timeout=300))
    assert together == [tokens(seed) for seed in range(16)]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_stays_flat_over_200_calls_and_10000_steps(model):
    def after(calls):
        for seed in range(calls):
            jaxops.generate(model, PROMPT, seed=seed, **EXACT | {"max_new_tokens": 51})
        gc.collect()
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return len(jax.live_arrays()), pages * os.sysconf("SC_PAGESIZE")

    (arrays, resident), (arrays_later, resident_later) = after(10), after(200)
    assert arrays_later == arrays
    assert resident_later - resident < 8e6  # The caches of these calls add up to 26 MB.


def test_a_stream_that_is_closed_frees_its_cache(scripted_model):
    def open_and_close():
        pieces = jaxops.stream(scripted_model, "z")
        next(pieces)
        held = len(jax.live_arrays())
        pieces.close()
        return held, len(jax.live_arrays())

    gc.collect()
    first = open_and_close()
    assert first[1] < first[0] and open_and_close() == first
