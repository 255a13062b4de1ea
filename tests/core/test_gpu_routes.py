"""The Python side of the GPU declarations, which the CPU can check."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops import _gpu
from jaxops._core.dispatch import Kernel
from jaxops._core.op import Op
from tests.ops.attention_oracle import inputs, oracle
from tests.ops.weights import on_int8_grid, weight_and_values
from tests.support import assert_close, compiled, f64, kernels_in

pytestmark = pytest.mark.skipif(
    jax.default_backend() != "cpu", reason="tests/gpu has the real ones"
)


@pytest.fixture
def substitutes(monkeypatch):
    """Gives the CPU the CUDA substitutes, and lists the calls that would have gone to cuDNN."""
    calls, attend = [], jax.nn.dot_product_attention

    def like_cudnn(query, *arrays, implementation, **settings):
        calls.append((implementation, query.ndim))
        return attend(query, *arrays, **settings)

    monkeypatch.setattr(jax.nn, "dot_product_attention", like_cudnn)
    monkeypatch.setattr(_gpu.attention, "_cudnn_takes", lambda head_dim: True)
    for op, kernel in _gpu.CUDA.items():
        monkeypatch.setitem(op.kernels, "cpu", Kernel(preferred=None, substitute=kernel.substitute))
    jax.clear_caches()
    return calls


def test_only_proven_kernels_are_defaults():
    for platform, proven in ("cuda", _gpu.PROVEN - {"cudnn"}), ("rocm", set()):
        assert {name for name, op in Op.declared.items() if op.kernel(platform).preferred} == proven


@pytest.mark.parametrize("proven", [set(), {"attention", "dequantize"}, {"cudnn"}])
def test_cudnn_is_a_default_only_once_proven(substitutes, monkeypatch, request, proven):
    request.addfinalizer(lambda: _gpu.declare(_gpu.PROVEN))
    _gpu.declare(proven)
    op, arrays = Op.declared["attention"], inputs(2, 20, 20, dtype=jnp.bfloat16)
    substitute = op.kernel("cuda").substitute
    monkeypatch.setitem(op.kernels, "cpu", Kernel(preferred=None, substitute=substitute))
    jax.eval_shape(jaxops.attention, *arrays)
    assert bool(substitutes) == ("cudnn" in proven)
    substitutes.clear()
    jax.eval_shape(functools.partial(jaxops.attention, implementation="cudnn"), *arrays)
    assert substitutes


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
    assert set(substitutes) == ({("cudnn", 4)} if offered else set())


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
