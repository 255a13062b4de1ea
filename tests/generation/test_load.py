"""Many calls, at once and one after another."""

import contextlib
import ctypes
import gc
import os
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import pytest

import jaxops
from tests.generation.support import EXACT, PROMPT, with_letters


@pytest.fixture
def _small_pages():
    """Or Linux fills out earlier tests' heaps to huge pages, which looks like a leak."""
    if sys.platform != "linux":
        pytest.skip("reads /proc")
    prctl, set_thp_disable = ctypes.CDLL(None).prctl, 41
    assert prctl(set_thp_disable, 1, 0, 0, 0) == 0
    yield
    prctl(set_thp_disable, 0, 0, 0, 0)


def memory():
    """The arrays and the Python objects that are alive, and the resident bytes."""
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return len(jax.live_arrays()), len(gc.get_objects()), pages * os.sysconf("SC_PAGESIZE")


def test_eight_threads_get_what_each_would_alone(model):
    def tokens(seed):
        draft = ["ngram", model, None][seed % 3]
        settings = EXACT | {"max_new_tokens": 40, "temperature": 0.5, "seed": seed, "draft": draft}
        return jaxops.generate(model, PROMPT, draft_tokens=draft and 3, **settings).tokens

    with ThreadPoolExecutor(8) as threads:
        together = list(threads.map(tokens, range(16), timeout=300))
    assert together == [tokens(seed) for seed in range(16)]


@pytest.mark.usefixtures("_small_pages")
@pytest.mark.slow
def test_memory_stays_flat_over_2000_mixed_requests_from_8_threads(load):
    engine = jaxops.Engine(with_letters(load("hybrid")), max_sequences=4, cache_tokens=640)

    def request(number):
        rng = random.Random(number % 50)
        prompt = [rng.randrange(3)] * rng.randrange(90) + rng.choices(
            range(48), k=rng.randint(1, 40)
        )
        settings = {"max_new_tokens": rng.randint(1, 9), "temperature": 1, "seed": number % 50}
        settings |= rng.choice([{}, {"presence_penalty": 1}, {"guidance_scale": 2}, {"stop": "A"}])
        if number % 10:
            return engine.generate(prompt, **settings).text
        with contextlib.closing(engine.stream(prompt, **settings)) as pieces:
            return next(pieces, "")

    alone = list(map(request, range(50)))
    with ThreadPoolExecutor(8) as threads:

        def after(rounds):
            assert list(threads.map(request, range(50 * rounds), timeout=600)) == alone * rounds
            return memory()

        (arrays, objects, resident), later = after(6), after(40)
    assert later[0] == arrays and later[1] - objects < 500
    assert later[2] - resident < 16e6  # The threads' heaps take up to 10 MB more to settle.


@pytest.mark.usefixtures("_small_pages")
def test_memory_stays_flat_over_200_calls_and_10000_steps(model):
    def after(calls):
        for seed in range(calls):
            jaxops.generate(model, PROMPT, seed=seed, **EXACT | {"max_new_tokens": 51})
        return memory()

    (arrays, _, resident), (arrays_later, _, resident_later) = after(10), after(200)
    assert arrays_later == arrays and resident_later - resident < 8e6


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
