"""The GPU's other candidates, and the choice among them, which the CPU can check."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._core.op import Op
from tests.ops.attention_oracle import inputs, oracle
from tests.ops.weights import on_int8_grid, weight_and_values
from tests.support import assert_close, compiled, f64, kernels_in, normal
from tests.tuning.support import as_if_won

pytestmark = pytest.mark.skipif(
    jax.default_backend() != "cpu", reason="tests/gpu has the real ones"
)


@pytest.fixture
def substitutes(monkeypatch):
    """Lets the CUDA substitutes win on the CPU, and lists the lengths that would go to cuDNN."""
    calls, attend = [], jax.nn.dot_product_attention

    def like_cudnn(query, *arrays, implementation, **settings):
        assert implementation == "cudnn" and query.ndim == 4
        calls.append(query.shape[1])
        return attend(query, *arrays, **settings)

    monkeypatch.setattr(jax.nn, "dot_product_attention", like_cudnn)
    for op in Op.declared["attention"], Op.declared["linear"]:
        monkeypatch.setitem(op.kernels, "cpu", op.kernels["cuda"])
    jax.clear_caches()
    with as_if_won("cpu", lambda op, kind: Op.declared[op].kernels["cuda"].substitutes):
        yield calls
    jax.clear_caches()


@pytest.fixture
def for_cuda(monkeypatch):
    """Lowers a function for CUDA through JAX's own cuDNN wrapper, as if that were installed."""
    monkeypatch.setattr(
        "jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", lambda: 91400
    )
    return lambda f, *arrays: (
        jax.jit(f).trace(*arrays).lower(lowering_platforms=("cuda",)).as_text()
    )


def test_a_candidate_is_a_default_only_for_the_kinds_that_it_won(for_cuda):
    def uses_cudnn(queries):
        return "__cudnn$fmha" in for_cuda(
            jaxops.attention, *inputs(2, queries, 20, dtype="float16")
        )

    assert not uses_cudnn(20)
    with as_if_won("cuda", lambda op, kind: ["cudnn"] * kind.startswith("prompt")):
        assert uses_cudnn(20) and not uses_cudnn(2)
    assert not uses_cudnn(20)


def test_cudnn_by_name_follows_the_rules_of_every_op(for_cuda):
    query, key, value = inputs(2, 63, 63, dtype=jnp.bfloat16)
    lengths = np.int32([63, 5])

    def attend(query, **settings):
        return jaxops.attention(
            query, key, value, is_causal=True, **settings, implementation="cudnn"
        )

    padded = functools.partial(attend, query_seq_lengths=lengths, key_value_seq_lengths=lengths)
    for function in attend, padded:
        assert "__cudnn$fmha" in for_cuda(jax.vmap(function, 1), np.stack([query] * 3, axis=1))
    assert for_cuda(lambda query: jax.jvp(attend, (query,), (query,)), query)
    for function in attend, padded:
        gradient = jax.grad(lambda query, f=function: f(query).sum())
        assert "__cudnn$fmhaSoftmaxBackward" in for_cuda(gradient, query)
    with pytest.raises(ValueError, match="implementation='cudnn' cannot run: it is not for cpu"):
        attend(query)


@pytest.mark.parametrize(
    ("arrays", "settings", "reason"),
    [
        (inputs(1, 8, 8, width=20, dtype="float16"), {}, "a multiple of 8 wide, up to 128; got 20"),
        (inputs(1, 8, 8), {}, "must all be bfloat16 or all float16"),
        (inputs(1, 8, 8), {"segment_ids": [0] * 8}, "it takes no segment_ids"),
        (inputs(1, 8, 8), {"alibi_slopes": [0.0] * 4}, "it takes no alibi_slopes"),
        (inputs(1, 8, 8), {"sinks": [0.0] * 4}, "it takes no sinks"),
        (inputs(1, 8, 9, dtype="float16"), {"is_causal": True}, "as many queries as keys"),
    ],
)
def test_cudnn_by_name_says_why_it_cannot_run(arrays, settings, reason):
    with pytest.raises(ValueError, match=f"implementation='cudnn' cannot run: .*{reason}"):
        jaxops.attention(*arrays, **settings, implementation="cudnn")


@pytest.mark.parametrize("name", ["scale", "local_window_size"])
def test_cudnn_takes_no_traced_setting(name):
    attend = functools.partial(jaxops.attention, *inputs(1, 8, 8), implementation="cudnn")
    with pytest.raises(ValueError, match=f"cannot run: its {name} cannot be traced"):
        jax.jit(attend)(**{name: 2})


@pytest.mark.parametrize(
    ("keys", "settings", "lengths", "offered"),
    [
        (20, {"is_causal": True, "local_window_size": 3}, None, True),
        (30, {}, [[20, 4], [7, 0]], True),
        (20, {"is_causal": True}, [[7, 0], [7, 0]], True),
        (20, {"is_causal": True}, [[5, 2], [7, 2]], True),
        (20, {"is_causal": True}, [[7, 3]], True),
        (30, {"is_causal": True}, None, False),
        (20, {"softcap": 2}, None, False),
    ],
)
def test_the_cudnn_route_keeps_the_behaviour(substitutes, keys, settings, lengths, offered):
    query, key, value = inputs(2, 20, keys, dtype=jnp.bfloat16)
    names = "query_seq_lengths", "key_value_seq_lengths"
    settings = settings | dict(zip(names, lengths or (), strict=False))
    expected, _ = oracle(query, key, value, **settings)
    if "key_value_seq_lengths" in settings:
        key[:, 7:] = value[:, 7:] = np.nan
    attend = functools.partial(jaxops.attention, key=key, value=value, **settings)
    assert_close(jax.jit(jax.vmap(attend))(np.stack([-query, query]))[1], expected, 4e-3)
    assert set(substitutes) == ({20} if offered else set())


@pytest.mark.parametrize("lengths", [None, [7, 0]])
def test_cudnn_gives_the_gradients_where_it_gives_the_value(substitutes, lengths):
    def gradients(implementation):
        def loss(*arrays):
            settings = {"query_seq_lengths": lengths, "key_value_seq_lengths": lengths}
            out = jaxops.attention(
                *arrays, is_causal=True, **settings, implementation=implementation
            )
            return jnp.sum(out * normal(0, *out.shape))

        return jax.jit(jax.grad(loss, (0, 1, 2)))(*inputs(2, 21, 21, dtype=jnp.bfloat16))

    for actual, expected in zip(gradients(None), gradients("xla"), strict=True):
        assert_close(actual, expected, 1e-2)
    assert set(substitutes) == {21, 22}  # The backward pass needs an even length.


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 4e-3)])
def test_the_decoded_product(substitutes, dtype, tolerance):
    packed, values = weight_and_values("nvfp4", 20, 64)
    scales = np.arange(20) / 8
    weight = jaxops.QuantizedArray.from_ggml(
        packed.to_ggml(), "nvfp4", (20, 64), global_scale=scales
    )
    x = on_int8_grid(0, 2, 9, 64).astype(dtype)
    program = compiled(jaxops.linear, x, weight)
    assert kernels_in(program) == ["dequantize"]
    assert_close(program(x, weight), f64(x) @ values.T * scales, tolerance)
