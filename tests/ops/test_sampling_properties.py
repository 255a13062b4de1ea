"""The kernels of `top_k` and the sampling ops against plain JAX, on seeded random problems."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.properties import Draws, by_plain_jax
from tests.support import FLOATS, assert_close, assert_same_bits, without_payloads

pytestmark = pytest.mark.same_kernels_on("avx512_vnni", "avx512_bf16")

KEY = np.uint32([0, 1])
ROWS = 40  # Each has data and settings of its own, so one compilation tries many.


def random_logits(draws, *shape):
    """Rows that are flat or peaked, tied or not, open or masked, and some with NaN or infinity."""
    rows = (*shape[:-1], 1)
    x = draws.floats(shape, np.float32) * draws.rng.choice([0, 0.3, 1, 6], rows)
    x = np.where(draws.rng.random(rows) < 0.3, np.round(x), x)
    special = draws.rng.choice([-np.inf, -np.inf, np.nan, np.inf, -0.0], rows)
    replaced = draws.rng.random(shape) < draws.rng.choice([0, 0, 0.002, 0.5, 0.99, 1], rows)
    return np.where(replaced, special, x).astype(draws.pick(*FLOATS))


def random_setting(draws, rows, off, low, high):
    odd = draws.rng.choice([np.nan, np.inf, -np.inf, -1, 0, 2], rows)
    choices = [np.full(rows, off), draws.rng.uniform(low, high, rows), odd]
    return np.float32(np.choose(draws.rng.choice(3, rows, p=[0.4, 0.5, 0.1]), choices))


def sizes(draws, seed):
    return ROWS, 1 if seed == 1 else max(draws.size(3000), 2)


def top_k_problem(seed):
    draws = Draws(seed)
    dtype = draws.pick(*FLOATS, *FLOATS, jnp.int8, jnp.uint8, jnp.int16, jnp.int32, jnp.uint32)
    n = draws.size(draws.pick(40, 700, 20_000))
    x = draws.rng.integers(256, size=(ROWS, n * np.dtype(dtype).itemsize), dtype=np.uint8)
    x = x.view(dtype)
    x[::2] = x[::2, draws.rng.integers(draws.size(50) + 1, size=n) % max(n, 1)]  # Many ties.
    x[::5] = np.sort(x[::5].view(f"i{x.itemsize}")).view(dtype)
    return functools.partial(
        jaxops.top_k,
        x,
        min(draws.size(draws.pick(10, 100, 3000)), n),
        largest=draws.pick(True, False),
        sorted=draws.pick(True, False),
        lengths=draws.maybe(draws.integers(n, ROWS), 0.7),
    )


def filter_problem(seed):
    draws = Draws(seed)
    rows, vocabulary = sizes(draws, seed)
    logits = random_logits(draws, rows, vocabulary)
    settings = {
        "temperature": random_setting(draws, rows, 1, 0.1, 3),
        "top_k": draws.integers(vocabulary, rows) * draws.rng.integers(2, size=rows),
        "typical_p": random_setting(draws, rows, 1, 0, 1),
        "top_p": random_setting(draws, rows, 1, 0, 1),
        "min_p": random_setting(draws, rows, 0, 0, 0.5),
        "temperature_last": bool(seed % 2),
    }
    return functools.partial(jaxops.filter_logits, logits, **settings)


def sample_problem(seed):
    filters = filter_problem(seed)
    return functools.partial(jaxops.sample, KEY, *filters.args, **filters.keywords)


def guidance_problem(seed):
    draws = Draws(seed)
    shape = sizes(draws, seed)
    logits = random_logits(draws, *shape), random_logits(draws, *shape)
    return functools.partial(jaxops.apply_guidance, *logits, draws.rng.uniform(-1, 4, shape[0]))


def penalties_problem(seed):
    draws = Draws(seed)
    rows, vocabulary = sizes(draws, seed)
    return functools.partial(
        jaxops.apply_penalties,
        random_logits(draws, rows, vocabulary),
        draws.integers(vocabulary, rows, draws.size(500)),
        repetition=random_setting(draws, rows, 1, 0.5, 2).clip(max=9),
        frequency=draws.rng.uniform(-1, 1, rows),
        presence=draws.rng.uniform(-1, 1),
    )


def mirostat_problem(seed):
    draws = Draws(seed)
    logits = random_logits(draws, *sizes(draws, seed))
    mu = draws.rng.uniform(-2, 14, len(logits))
    return functools.partial(jaxops.mirostat, KEY, logits, mu, version=1 + seed % 2)


def speculative_problem(seed):
    draws = Draws(seed)
    (rows, vocabulary), drafts = sizes(draws, seed), draws.size(4)
    target = random_logits(draws, rows, drafts + 1, vocabulary)
    draft = random_logits(draws, rows, drafts, vocabulary)
    draft[::2] = target[::2, :drafts]  # Or hardly any token would be accepted.
    tokens = draws.integers(vocabulary, rows, drafts)
    draft_logits = None if seed % 4 == 2 else draft
    return functools.partial(jaxops.speculative_verify, KEY, tokens, draft_logits, target)


@pytest.mark.parametrize("seed", range(12))
def test_top_k(kernel, seed):
    call = top_k_problem(seed)

    def comparable(values, indices):
        order = np.argsort(indices, kind="stable") if not call.keywords["sorted"] else None
        pair = map(without_payloads, (values, indices))
        return [x if order is None else np.take_along_axis(x, order, -1) for x in pair]

    expected = by_plain_jax(top_k_problem, seed)
    jax.tree.map(assert_same_bits, comparable(*call()), comparable(*expected))


@pytest.mark.parametrize("seed", range(1, 4))
@pytest.mark.parametrize(
    "problem",
    [
        filter_problem,
        sample_problem,
        guidance_problem,
        penalties_problem,
        mirostat_problem,
        speculative_problem,
    ],
)
def test_sampling(kernel, problem, seed):
    def compare(actual, expected):
        is_token = actual.dtype == np.int32
        (assert_same_bits if is_token else assert_close)(actual, expected)

    jax.tree.map(compare, problem(seed)(), by_plain_jax(problem, seed))
