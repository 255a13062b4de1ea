"""Each row has a pool and sequences of its own."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from tests.contract.case import BATCH, Case
from tests.contract.cases.attention import TURNS, tokens
from tests.ops.paged_oracle import Paged
from tests.support import normal


@functools.cache
def pools_and_layouts(seed, dtype):
    rows = [
        Paged(
            [30 + row, 12 + seed, 5], [1, 2 + 3 * row, 2], capacity=48, page_size=8, seed=seed + row
        )
        for row in range(BATCH)
    ]
    with jaxops.options(implementation="xla"):
        each = [(paged.pool(dtype), *paged.layout) for paged in rows]
    return jax.tree.map(lambda *leaves: np.stack(leaves), *each)


def attend(query, pool, table, lengths, bounds, sinks, window):
    settings = {"sinks": sinks, "local_window_size": window}
    return jaxops.paged_attention(query, pool, table, lengths, bounds, **settings)


CASES = [
    Case(
        "paged_attention",
        attend,
        rows=lambda seed: (tokens(seed, 17, heads=4), *pools_and_layouts(seed, jnp.float32)),
        shared=lambda seed: (normal(seed, 4), np.array(20 + seed, np.int32)),
        split=(2, 2, None, None, None, 0, None),
        symbolic={17: "t", 19: "pages", 6: "columns"},
    ),
    Case(
        "paged_kv_cache_write",
        lambda pool, table, lengths, bounds, *new: pool.write(*new, table, lengths, bounds),
        rows=lambda seed: (
            *pools_and_layouts(seed, jnp.int8),
            tokens(seed + 5, 7),
            tokens(seed + 6, 7),
        ),
        split=(2, None, None, None, 2, 2),
        symbolic={7: "t", 19: "pages", 6: "columns"},
        state=0,
        differentiable=False,
        helpers=TURNS,
    ),
]
