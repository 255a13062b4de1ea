import jax.numpy as jnp
import numpy as np

import jaxops
from tests.contract.case import BATCH, Case
from tests.ops.weights import interleaved, on_int8_grid, random_blocks
from tests.support import normal


def integers(seed, high, *shape, dtype=np.int32):
    return np.random.default_rng(seed).integers(0, high, shape).astype(dtype)


def scaled_blocks(seed, *shape):
    data = random_blocks("nvfp4", *shape, seed=seed).to_ggml()
    return jaxops.QuantizedArray.from_ggml(data, "nvfp4", shape, global_scale=0.01 * (seed + 1))


def gated_product(x, residual, where, *weights):
    steps = {"activation": "gelu", "gated": True, "residual": residual, "factor": 0.5}
    return jaxops.fused_linear(x, *weights, **steps, where=where, exact=True)


CASES = [
    Case(
        "linear",
        jaxops.linear,
        rows=lambda seed: (on_int8_grid(seed, BATCH, 64),),
        shared=lambda seed: (scaled_blocks(seed, 20, 64), normal(seed, 20)),
        split=(None, 0, 0),
    ),
    Case(
        "fused_linear",
        gated_product,
        rows=lambda seed: (
            normal(seed, BATCH, 128),
            normal(seed, BATCH, 32),
            (np.arange(BATCH) + seed) % 3 > 0,
        ),
        shared=lambda seed: (
            interleaved(random_blocks("q4_0", 32, 64, seed=seed)),
            normal(seed, 32),
        ),
        split=(None, 1, None, 0, 0),
    ),
    Case(
        "expert_linear",
        lambda x, experts, weight: jaxops.expert_linear(x, weight, experts),
        rows=lambda seed: (normal(seed, BATCH, 2, 24), integers(seed, 4, BATCH, 2)),
        shared=lambda seed: (normal(seed, 3, 10, 24),),
    ),
    Case(
        "expert_linear",
        lambda x, experts, weight: jaxops.expert_linear(x, weight, experts),
        rows=lambda seed: (on_int8_grid(seed, BATCH, 1, 64), integers(seed, 4, BATCH, 2)),
        shared=lambda seed: (interleaved(random_blocks("q4_0", 3, 32, 64, seed=seed)),),
        variant="repacked",
        split=(None, None, 1),
    ),
    Case(
        "embed",
        lambda ids, table: jaxops.embed(table, ids),
        rows=lambda seed: (integers(seed, 12, BATCH, 3),),
        shared=lambda seed: (normal(seed, 11, 20),),
    ),
    Case(
        "embed",
        lambda ids, table: jaxops.embed(table, ids),
        rows=lambda seed: (integers(seed, 35, BATCH, 3) - 1,),
        shared=lambda seed: (interleaved(scaled_blocks(seed, 32, 64)),),
        variant="repacked",
        differentiable=False,
    ),
    Case(
        "quantize",
        lambda x: jaxops.quantize(x, "q4_0"),
        rows=lambda seed: (normal(seed, BATCH, 64),),
        differentiable=False,
    ),
    Case(
        "dequantize",
        jaxops.dequantize,
        rows=lambda seed: (random_blocks("q5_0", BATCH, 64, seed=seed),),
        differentiable=False,
    ),
    Case(
        "quantize_nvfp4",
        lambda x, g: jaxops.quantize_nvfp4(x, global_scale=g, layout="tiled"),
        rows=lambda seed: (normal(seed, BATCH, 3, 32),),
        symbolic={3: "rows"},
        shared=lambda seed: (np.float32(seed + 0.3),),
        differentiable=False,
        tolerance=0,
    ),
    Case(
        "dequantize_nvfp4",
        lambda codes, scales, g: jaxops.dequantize_nvfp4(
            codes, scales.view(jnp.float8_e4m3fn), global_scale=g
        ),
        rows=lambda seed: (
            integers(seed, 256, BATCH, 16, dtype=np.uint8),
            integers(seed, 80, BATCH, 2, dtype=np.uint8),
        ),
        shared=lambda seed: (np.float32(seed + 0.3),),
    ),
]
