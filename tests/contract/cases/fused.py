import jax.numpy as jnp
import numpy as np

import jaxops
from jaxops._ops import fused
from tests.contract.case import BATCH, Case
from tests.contract.cases.attention import cache, lengths
from tests.ops.weights import in_bands, on_int8_grid, random_blocks
from tests.support import normal

CASES = [
    Case(
        "look_up",
        lambda ids, table: fused.look_up(table, ids),
        rows=lambda seed: (np.random.default_rng(seed).integers(-1, 34, (BATCH, 3), np.int32),),
        shared=lambda seed: (in_bands(jaxops.quantize(normal(seed, 32, 64), "nvfp4")),),
        differentiable=False,
    ),
    Case(
        "project",
        lambda x, residual, weight: fused.project(x, weight, residual=residual, factor=0.5),
        rows=lambda seed: (on_int8_grid(seed, BATCH, 64), normal(seed, BATCH, 32)),
        shared=lambda seed: (in_bands(random_blocks("q4_0", 32, 64, seed=seed)),),
    ),
    Case(
        "expert_project",
        lambda x, experts, weight: fused.expert_project(x, weight, experts),
        rows=lambda seed: (
            on_int8_grid(seed, BATCH, 1, 64),
            np.random.default_rng(seed).integers(-1, 4, (BATCH, 2), np.int32),
        ),
        shared=lambda seed: (in_bands(random_blocks("q4_0", 3, 16, 64, seed=seed)),),
    ),
    Case(
        "rope_append",
        lambda cache, qkv, positions, lengths, frequencies: fused.rope_append(
            cache, qkv, positions, frequencies, lengths
        ),
        rows=lambda seed: (
            cache(seed, jnp.float32, 96),
            normal(seed, BATCH, 3, 8 * 16),
            np.random.default_rng(seed).integers(0, 50, (BATCH, 3), np.int32),
            lengths(seed, 3),
        ),
        shared=lambda seed: (normal(seed, 8),),
        state=0,
        new_state=lambda result: result[1],
    ),
]
