"""Attention against ncnn and ONNX Runtime, over the sizes, masks and scales of ncnn's own tests."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from bench.attention_peers import batched, ncnn_sdpa, onnxruntime_gqa, unbatched
from tests.ops.attention_oracle import cache_of
from tests.support import assert_close, f64, normal

pytestmark = [pytest.mark.live, pytest.mark.same_kernels_on("avx512_vnni", "avx512_bf16")]

# Against float32, for data within ±1.2 and a scale of up to 1.
TOLERANCES = {"float32": 1e-5, "float16": 3e-3, "bfloat16": 3e-2, "int8": 3e-2}


class Case(NamedTuple):
    queries: int
    keys: int
    heads: int
    kv_heads: int
    width: int
    value_width: int
    mask: str | None = None
    scale: float | None = None


CASES = [
    Case(1, 513, 8, 1, 63, 37),
    Case(1, 521, 8, 2, 80, 96, "shared", -0.4),
    Case(1, 521, 8, 2, 96, 80, "per head"),
    Case(17, 513, 4, 4, 128, 192, "hiding"),
    Case(66, 66, 8, 8, 32, 20),
    Case(64, 61, 8, 8, 26, 18, "shared"),
    Case(9, 17, 8, 2, 192, 128, "one head", 0.2),
    Case(5, 13, 4, 4, 256, 96, "per head"),
    Case(62, 61, 7, 7, 40, 24),
    Case(22, 19, 6, 6, 24, 16, "shared"),
    Case(128, 128, 12, 2, 64, 64),
    Case(122, 127, 12, 2, 64, 48, "shared"),
    Case(128, 123, 4, 4, 44, 55, None, 1.0),
    Case(127, 127, 4, 4, 12, 55, "shared", 1.0),
    Case(17, 127, 15, 5, 28, 32, None, 0.1),
    Case(17, 32, 15, 5, 28, 11, "shared", -0.4),
]


def by_onnxruntime(query, key, value, bias, scale):
    """Its op is causal and wants equal widths that divide by 8, so queries pass as more heads."""
    heads, queries, width = query.shape
    padded = -(-max(width, value.shape[-1]) // 8) * 8
    query = query.reshape(heads * queries, 1, width) * np.float32(scale or width**-0.5)
    arrays = (np.pad(x, [(0, 0), (0, 0), (0, padded - x.shape[-1])]) for x in (query, key, value))
    if bias is not None:
        bias = np.broadcast_to(bias, (heads, *bias.shape[-2:])).reshape(heads * queries, 1, -1)
    out = onnxruntime_gqa(*arrays, bias, scale=1.0)()
    return out.reshape(heads, queries, padded)[..., : value.shape[-1]]


@functools.cache
def problem(case):
    """The operands of `attention` for each dtype, the bias, and the peers' answers."""
    random = np.random.default_rng(0)

    def uniform(*shape):
        return random.uniform(-1.2, 1.2, shape).astype(np.float32)

    query = uniform(case.heads, case.queries, case.width)
    key, value = (uniform(case.kv_heads, case.keys, n) for n in (case.width, case.value_width))
    heads = {"one head": [1], "per head": [case.heads]}.get(case.mask, [])
    bias = uniform(*heads, case.queries, case.keys) if case.mask else None
    if case.mask == "hiding":
        bias[:, :256] = -10000
    answers = [
        np.array(peer(query, key, value, bias, case.scale))
        for peer in (lambda *x: np.array(ncnn_sdpa(*x)()), by_onnxruntime)
    ]
    query, key, value = map(batched, (query, key, value))
    with jaxops.options(implementation="native"):
        operands = {
            "float32": (query, key, value),
            "bfloat16": tuple(x.astype(jnp.bfloat16) for x in (query, key, value)),
            "float16": (query.astype(np.float16), cache_of(key, value, jnp.float16)),
            "int8": (query, cache_of(key, value, jnp.int8)),
        }
    return operands, bias, answers


@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, case)))
def test_every_dtype_agrees_with_both(implementation, case):
    operands, bias, answers = problem(case)
    # Plain JAX widens every dtype in one line, and compiles ten times slower than a kernel.
    for dtype in ["float16"] if implementation == "xla" else TOLERANCES:
        out = f64(unbatched(jaxops.attention(*operands[dtype], bias=bias, scale=case.scale)))
        for answer in answers:
            np.testing.assert_allclose(out, answer, rtol=0, atol=TOLERANCES[dtype], err_msg=dtype)


@pytest.mark.parametrize("queries", [1, 5, 127])
def test_causal_queries_are_the_last_as_in_onnxruntime(implementation, queries):
    query, key, value = normal(0, 12, queries, 64), normal(1, 2, 127, 64), normal(2, 2, 127, 64)
    out = jaxops.attention(*map(batched, (query, key, value)), is_causal=True)
    assert_close(unbatched(out), onnxruntime_gqa(query, key, value)())
