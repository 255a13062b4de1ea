"""Exported forms of the ops that their contract cases do not reach."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

import jaxops
from tests.exporting import PLATFORMS, round_trip
from tests.support import normal

pytestmark = pytest.mark.usefixtures("quick_compiles")


def check(function, shapes, calls, constraints=()):
    """Exports plain JAX once, and compares each of `calls` with the kernels."""
    specs = export.symbolic_args_specs(calls[0], shapes, constraints=constraints)
    with jaxops.options(implementation="xla"):
        exported = round_trip(function, *specs, platforms=PLATFORMS)
    for arguments in calls:
        with jaxops.options(implementation="native"):
            expected = jax.jit(function)(*arguments)
        actual = jax.jit(exported.call)(*arguments)
        chex.assert_trees_all_close(actual, expected, rtol=1e-4, atol=1e-4)


def mamba(x, conv_state, ssm_state, convolve, scan, **sequences):
    """Both halves of a Mamba layer, on x [..., 6]."""
    y, conv_state = convolve(x=x, weight=normal(0, 6, 3), state=conv_state, **sequences)
    heads = y.reshape(*y.shape[:-1], 2, 3)
    B, C = heads[..., :1, :], heads[..., 1:, :]
    y, ssm_state = scan(
        x=heads,
        dt=y[..., :2],
        A=-jnp.ones(2),
        B=B,
        C=C,
        dt_softplus=True,
        state=ssm_state,
        **sequences,
    )
    return y, conv_state, ssm_state


def pools(slots, columns=2, dtype=jnp.float32):
    return normal(1, slots, columns, 6, dtype=dtype), normal(2, slots, 2, 3, 3)


def test_packed_prompts():
    def prefill(x, conv_state, ssm_state, cu_seqlens, slots):
        ops = jaxops.causal_conv1d, jaxops.mamba_chunk_scan
        return mamba(x, conv_state, ssm_state, *ops, cu_seqlens=cu_seqlens, slots=slots)

    def call(tokens, bounds, slots, pool):
        states = pools(pool, dtype=jnp.bfloat16)
        return normal(0, tokens, 6), *states, np.int32(bounds), np.int32(slots)

    calls = [call(150, [0, 140, 149], [2, 0], 3), call(2, [0, 1, 1, 2], [4, 1, 0], 5)]
    check(prefill, ("t, _", "pool, ...", "pool, ...", "b + 1", "b"), calls)


def test_prompts_of_several_chunks_from_no_state():
    def prefill(x):
        return mamba(x, None, None, jaxops.causal_conv1d, jaxops.mamba_chunk_scan)

    check(prefill, ("b, t, _",), [(normal(0, 2, 130, 6),), (normal(0, 1, 1, 6),)])


def test_drafts_through_slots():
    def verify(x, conv_state, ssm_state, slots, num_accepted):
        def convolve(slots, **others):
            return jaxops.causal_conv1d_update(slots=slots[:, 0], **others)

        ops = convolve, jaxops.selective_state_update
        return mamba(x, conv_state, ssm_state, *ops, slots=slots, num_accepted=num_accepted)

    def call(batch, places):
        slots = np.arange(batch * places, dtype=np.int32).reshape(batch, places)
        accepted = np.int32([places, 1][:batch])
        return normal(0, batch, places, 6), *pools(7, places + 1), slots, accepted

    shapes = "b, k, _", "pool, k + 1, _", "pool, ...", "b, k", "b"
    check(verify, shapes, [call(2, 3), call(1, 1)])


def test_other_forms_of_selection():
    def select(z):
        key = jax.random.key(0)
        drafts = jnp.zeros((z.shape[0], 1), jnp.int32)
        return (
            jaxops.mirostat(key, z, 4.0, version=1),
            jaxops.top_k(z.T.astype(jnp.bfloat16), 2, axis=0, largest=False),
            jaxops.speculative_verify(key, drafts, None, jnp.stack([z, -z], 1)),
        )

    check(select, ("b, v",), [(3 * normal(0, 5, 150),), (normal(0, 1, 7),)], ["v >= 2"])


@pytest.mark.parametrize("layout", ["rows", "tiled"])
def test_nvfp4_there_and_back(layout):
    def rounded(x):
        return jaxops.dequantize_nvfp4(*jaxops.quantize_nvfp4(x, layout=layout), layout=layout)

    check(rounded, ("rows, _",), [(normal(0, 130, 32),), (normal(0, 1, 32),)])


def test_k_must_surely_fit():
    x = jax.ShapeDtypeStruct(export.symbolic_shape("n"), jnp.float32)
    with pytest.raises(ValueError, match="k must be from 0 to the axis's length n, got 2"):
        jax.eval_shape(lambda x: jaxops.top_k(x, 2), x)


def test_attention_across_its_tiles():
    def attend(x, ids, count):
        settings = {"segment_ids": ids, "query_seq_lengths": count, "local_window_size": 300}
        return jaxops.attention(x, x, x, is_causal=True, **settings)

    calls = [(normal(0, n, 1, 4), np.arange(n) // 400, np.int32(n - 1)) for n in (600, 3)]
    check(attend, ["t, _, _", "t", None], calls)


def test_paged_attention_for_any_number_of_sequences():
    pool = jaxops.PagedKVCache.create(4, 150, 1, 4, dtype=jnp.float32)

    def attend(x, *layout):
        return jaxops.paged_attention(x, pool.write(x, x, *layout), *layout)

    calls = [
        (
            normal(0, 200, 1, 4),
            np.int32([[0, 1], [3, 2]]),
            np.int32([1, 299]),
            np.int32([0, 1, 190]),
        ),
        (normal(0, 1, 1, 4), np.int32([[2]] * 3), np.int32([0, 0, 7]), np.int32([0, 0, 0, 1])),
    ]
    check(attend, ["t, _, _", "r, m", "r", "r + 1"], calls)
