import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.support import FLOATS, assert_same_bits, normal

pytestmark = pytest.mark.same_kernels_on("avx512_vnni", "avx512_bf16")

E4M3 = jnp.float8_e4m3fn
F = np.float32


@np.errstate(all="ignore")
def oracle(x, recipe="torchao", g=1.0):
    """The recipes in NumPy's IEEE arithmetic and ml_dtypes' casts: codes and untiled scales."""
    blocks, g = x.astype(F).reshape(*x.shape[:-1], -1, 16), F(g)
    if recipe == "torchao":
        largest = np.abs(blocks).max(-1, keepdims=True)
        scales = np.clip(largest / F(6) / g, 2**-6, 448).astype(E4M3)
        y = np.clip(blocks * (F(1) / g / scales.astype(F)), -6, 6)
        codes = np.where(np.isnan(largest), 0, y.astype(jnp.float4_e2m1fn).view(np.uint8))
        scales = np.where(np.isnan(largest), 0x7F, scales.view(np.uint8))
    else:
        largest = np.where(np.isnan(blocks), 0, np.abs(blocks)).max(-1, keepdims=True)
        scales = np.clip(largest / F(6), 1e-12, 448).astype(E4M3)
        y = blocks * (F(1) / scales.astype(F))
        codes = np.searchsorted([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5], np.abs(y)) + 8 * (y < 0)
        scales = scales.view(np.uint8)
    codes = codes.astype(np.uint8).reshape(x.shape)
    return codes[..., ::2] | codes[..., 1::2] << 4, scales[..., 0].astype(np.uint8).view(E4M3)


def tiled(scales):
    *batch, rows, columns = scales.shape
    across = -(-columns // 4)
    r, c = np.indices((rows, columns))
    flat = np.zeros((*batch, -(-rows // 128) * across * 512), E4M3)
    flat[..., (r // 128 * across + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4] = scales
    return flat


def every_bfloat16():
    """Each value among its neighbours, among strangers, and beside a fixed largest value."""
    values = np.arange(65536, dtype=np.uint16).view(jnp.bfloat16)
    beside = np.concatenate([values.reshape(-1, 8), np.full((8192, 8), 6, values.dtype)], axis=1)
    alone = np.pad(values[:, None], [(0, 0), (0, 15)])
    parts = [values, np.random.default_rng(0).permutation(values), beside, alone]
    return np.concatenate([part.reshape(-1, 512) for part in parts])


RECIPES = [("torchao", None), ("torchao", 0.0123), ("flash_rt", None)]


@pytest.mark.parametrize(("recipe", "g"), RECIPES)
def test_every_bfloat16_gives_the_recipes_bytes(implementation, recipe, g):
    x = every_bfloat16()
    actual = jaxops.quantize_nvfp4(x, recipe=recipe, global_scale=g)
    for got, expected in zip(actual, oracle(x, recipe, g or 1), strict=True):
        assert_same_bits(got, expected)


@pytest.mark.parametrize(("recipe", "g"), RECIPES)
def test_random_float32_bits_give_the_recipes_bytes(implementation, recipe, g):
    x = normal(0, 256, 272) * 10.0 ** np.random.default_rng(0).integers(-4, 4, (256, 1))
    x = x.astype(F)
    x[:8, ::2] = np.arange(-(2**31), -(2**31) + 8 * 136, dtype=np.int32).view(F).reshape(8, 136)
    actual = jaxops.quantize_nvfp4(x, recipe=recipe, global_scale=g)
    for got, expected in zip(actual, oracle(x, recipe, g or 1), strict=True):
        assert_same_bits(got, expected)


def test_subnormals_keep_their_sign_until_the_product_underflows(implementation):
    scales = np.arange(0x7F, dtype=np.uint8).view(E4M3).astype(F)
    x = np.zeros((len(scales), 240, 16), F)
    x[..., 0], x[..., 1] = 6 * scales[:, None], -np.arange(240, dtype=np.int32).view(F)
    assert_same_bits(jaxops.quantize_nvfp4(x, recipe="flash_rt")[0], oracle(x, "flash_rt")[0])


def test_ties(implementation):
    x = np.array([[6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -0.1, -0.0, 0, 0, 0, 0, 0, 0]], F)
    for recipe, expected in ("torchao", "0722446688000000"), ("flash_rt", "0721436508000000"):
        codes, scales = jaxops.quantize_nvfp4(x, recipe=recipe)
        assert (np.asarray(codes).tobytes().hex(), scales[0, 0]) == (expected, 1)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((576, 2048), FLOATS[1]),
        ((1, 16), FLOATS[0]),
        ((2, 129, 80), FLOATS[2]),
        ((65600, 16), FLOATS[1]),
    ],
)
def test_tiled_scales_are_padded_with_zeros_and_read_back(implementation, shape, dtype):
    x = normal(0, *shape, dtype=dtype)
    codes, scales = jaxops.quantize_nvfp4(x, layout="tiled", global_scale=0.5)
    expected_codes, rows = oracle(x, g=0.5)
    assert_same_bits(codes, expected_codes)
    assert_same_bits(scales, tiled(rows))
    assert_same_bits(
        jaxops.dequantize_nvfp4(codes, scales, layout="tiled", global_scale=0.5, dtype=dtype),
        jaxops.dequantize_nvfp4(codes, rows, global_scale=0.5, dtype=dtype),
    )


def test_every_code_and_scale_decodes(implementation):
    nibbles = np.tile(np.arange(16, dtype=np.uint8), (2, 8, 32))
    scales = np.tile(np.arange(256, dtype=np.uint8).view(E4M3).reshape(8, 32), (2, 1, 1))
    g = np.array([0.3, 7], F)
    expected = nibbles.view(jnp.float4_e2m1fn).astype(F) * np.repeat(scales.astype(F), 16, -1)
    codes = nibbles[..., ::2] | nibbles[..., 1::2] << 4
    actual = jaxops.dequantize_nvfp4(codes, scales, global_scale=g)
    np.testing.assert_array_equal(actual, expected * g[:, None, None])


@pytest.mark.live
@pytest.mark.parametrize("g", [None, 0.0123])
def test_bytes_equal_torchaos(implementation, g):
    import torch
    from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize
    from torchao.prototype.mx_formats.utils import to_blocked

    x = np.nan_to_num(every_bfloat16().astype(F), posinf=np.inf, neginf=-np.inf)
    x = x.ravel()[: 1250 * 1040].reshape(1250, 1040)
    scales, codes = nvfp4_quantize(torch.from_numpy(x), 16, g and torch.tensor(g))
    actual = jaxops.quantize_nvfp4(x.astype(jnp.bfloat16), global_scale=g, layout="tiled")
    assert_same_bits(actual[0], codes.view(torch.uint8).numpy())
    assert_same_bits(actual[1], to_blocked(scales).view(torch.uint8).numpy().ravel().view(E4M3))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": normal(0, 2, 24)}, r"multiple of 16, got \[2, 24\]"),
        ({"layout": "swizzled"}, "layout must be 'rows' or 'tiled'"),
        ({"recipe": "modelopt"}, "recipe must be"),
        ({"recipe": "flash_rt", "global_scale": 2.0}, "takes no global_scale"),
        ({"global_scale": np.ones(3)}, "global_scale must broadcast"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=f"quantize_nvfp4: .*{message}"):
        jaxops.quantize_nvfp4(**{"x": normal(0, 2, 32)} | arguments)


def test_scales_of_the_other_layout_are_refused():
    codes, scales = jaxops.quantize_nvfp4(normal(0, 2, 32), layout="tiled")
    with pytest.raises(ValueError, match=r"scales must have shape \[2, 2\].* got \[512\]"):
        jaxops.dequantize_nvfp4(codes, scales)
