import itertools
import json
import struct

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._files import tensors
from jaxops._models.saving import save_gguf
from tests.models import tiny
from tests.support import assert_close

every_convention = pytest.mark.parametrize("convention", ["modelopt", "compressed-tensors"])
_DTYPES = {"float32": "F32", "uint8": "U8", "float8_e4m3fn": "F8_E4M3"}
_E2M1 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
GATE, UP, DOWN = (f"model.layers.0.mlp.{part}_proj" for part in ("gate", "up", "down"))


def save(weights, path):
    """safetensors' NumPy writer knows no 8-bit floats."""
    ends = np.cumsum([x.nbytes for x in weights.values()]).tolist()
    header = {
        name: {
            "dtype": _DTYPES[x.dtype.name],
            "shape": x.shape,
            "data_offsets": [end - x.nbytes, end],
        }
        for (name, x), end in zip(weights.items(), ends, strict=True)
    }
    text = json.dumps(header).encode()
    path.write_bytes(
        struct.pack("<Q", len(text)) + text + b"".join(x.tobytes() for x in weights.values())
    )


def stored_as(convention, at, codes, scales, divisor):
    pairs = (codes[:, ::2] | codes[:, 1::2] << 4).astype(np.uint8)
    own = {"weight_scale": scales.astype(jnp.float8_e4m3fn)}
    if convention == "modelopt":
        own |= {
            "weight": pairs,
            "weight_scale_2": np.float32(1 / divisor),
            "input_scale": np.float32(3),
        }
    else:
        own |= {"weight_packed": pairs, "weight_global_scale": np.float32([divisor])}
    return {f"{at}.{name}": x for name, x in own.items()}


def write(folder, convention, packed, width=32, size=64):
    """`packed` has (codes [out, in], block scales, the divisor) for the matrices in NVFP4."""
    sizes = {16: width // 2, 32: width, 64: size, tiny.VOCAB: tiny.VOCAB}
    weights = {
        name: tiny.draw(name, [sizes[n] for n in x.shape])
        for name, x in tiny.tensors("llama").items()
    }
    for at, matrix in packed.items():
        del weights[f"{at}.weight"]
        weights |= stored_as(convention, at, *matrix)
    changes = {"hidden_size": width, "intermediate_size": size}
    if convention == "compressed-tensors":
        changes["quantization_config"] = {
            "quant_method": convention,
            "format": "nvfp4-pack-quantized",
        }
    tiny.write(folder, "llama", **changes)
    if convention == "modelopt":
        (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    save(weights, folder / "model.safetensors")
    return folder


def uniform(shape, code, scale, divisor):
    return np.full(shape, code), np.full((shape[0], shape[1] // 16), scale), divisor


def random(seed, rows, width):
    rng = np.random.default_rng(seed)
    scales = rng.integers(1, 0x7F, (rows, width // 16), np.uint8).view(jnp.float8_e4m3fn)
    return rng.integers(16, size=(rows, width)), scales.astype(np.float32), 1000.0 * (seed + 1)


def values(codes, scales, divisor):
    return _E2M1[codes] * np.repeat(scales, 16, axis=1) / divisor


@every_convention
def test_the_global_scale_divides_or_multiplies(tmp_path, convention):
    model = jaxops.load(write(tmp_path, convention, {DOWN: uniform((32, 64), 7, 448, 3584)}))
    assert_close(
        jaxops.dequantize(tiny.block(model, 0, 1)["output"].matrices[0]),
        np.full((32, 64), 0.75),
        1e-7,
    )


@every_convention
def test_fused_projections_keep_their_own_global_scales(tmp_path, convention):
    packed = {GATE: uniform((16, 16), 2, 1, 1000), UP: uniform((16, 16), 2, 1, 2000)}
    gate_up = tiny.block(jaxops.load(write(tmp_path, convention, packed, 16, 16)), 0, 1)["input"]
    assert [part.format for part in gate_up.matrices] == ["nvfp4"]
    assert_close(gate_up(np.ones(16, np.float32)), np.repeat([0.016, 0.008], 16), 1e-6)


@every_convention
@pytest.mark.parametrize("size", [80, 128])
def test_every_value_lands_in_its_place(tmp_path, convention, size):
    down = random(0, 32, size)
    model = jaxops.load(write(tmp_path, convention, {DOWN: down}, size=size))
    assert_close(
        jaxops.dequantize(tiny.block(model, 0, 1)["output"].matrices[0]), values(*down), 1e-7
    )


def separate_experts(convention):
    """A hybrid's tensors as quantisers store them, and the same values as transformers does."""
    dense = tiny.tensors("hybrid-experts")
    apart, seeds = dict(dense), itertools.count()
    stacks = {"input_linear": ["gate", "up"], "output_linear": ["down"]}
    for layer, (stack, parts) in itertools.product((0, 1), stacks.items()):
        at = f"model.layers.{layer}.block_sparse_moe"
        stacked = apart.pop(f"{at}.{stack}.weight")
        for expert, matrices in enumerate(stacked):
            for part, matrix in zip(parts, np.split(matrices, len(parts)), strict=True):
                packed = random(next(seeds), *matrix.shape)
                matrix[:] = values(*packed)
                name = f"{at}.experts.{expert}.{part}_proj"
                apart |= (
                    stored_as(convention, name, *packed)
                    if convention
                    else {f"{name}.weight": matrix}
                )
    return apart, dense


@pytest.mark.parametrize("convention", ["modelopt", "compressed-tensors", None])
@pytest.mark.filterwarnings("error")
def test_experts_that_are_stored_apart_keep_their_own_scales(tmp_path, monkeypatch, convention):
    apart, dense = separate_experts(convention)
    expected = jaxops.load(tiny.write(tmp_path, "hybrid-experts", weights=dense))
    save(apart, tmp_path / "model.safetensors")
    monkeypatch.setattr(tensors, "_CHUNK_VALUES", 50 * 32)  # Chunks then cross experts.
    save_gguf(tmp_path, tmp_path / "out.gguf", "f32")
    for model in (jaxops.load(tmp_path), jaxops.load(tmp_path / "out.gguf")):
        for layer in 0, 1:
            for name in "input", "output":
                both = (tiny.block(x, layer, 1)["experts"][name] for x in (model, expected))
                [found], [exact] = (linear.matrices for linear in both)
                is_packed = not isinstance(found, jax.Array)
                assert_close(jaxops.dequantize(found) if is_packed else found, exact, 1e-7)


def test_experts_of_different_types_are_refused(tmp_path):
    name = "model.layers.0.block_sparse_moe.experts.1.up_proj"
    apart = separate_experts(None)[0] | stored_as("modelopt", name, *random(0, 32, 32))
    save(apart, tiny.write(tmp_path, "hybrid-experts") / "model.safetensors")
    with pytest.raises(ValueError, match=r"experts\.\*\.up_proj\.weight must all be of one type"):
        jaxops.load(tmp_path)


def test_an_all_zero_matrix_with_an_infinite_divisor_is_zeros(tmp_path):
    folder = write(tmp_path, "compressed-tensors", {DOWN: uniform((32, 64), 0, 0, np.inf)})
    assert not tiny.block(jaxops.load(folder), 0, 1)["output"](np.ones(64, np.float32)).any()


@pytest.mark.parametrize("mix", ["nvfp4", "f32"])
def test_a_checkpoint_becomes_gguf_without_loss(tmp_path, mix):
    down = random(1, 32, 64)
    save_gguf(write(tmp_path, "compressed-tensors", {DOWN: down}), tmp_path / "out.gguf", mix)
    [weight] = tiny.block(jaxops.load(tmp_path / "out.gguf"), 0, 1)["output"].matrices
    assert_close(weight if mix == "f32" else jaxops.dequantize(weight), values(*down), 1e-7)


@pytest.mark.parametrize(
    ("down", "message"),
    [
        (uniform((32, 64), 1, np.nan, 1), "weight_scale holds a scale that is NaN"),
        (uniform((32, 64), 1, 1, 0), "weight_global_scale holds 0, which is no global scale"),
        (uniform((32, 48), 1, 1, 1), r"weight_packed is \[32, 24\], but config.json implies"),
    ],
)
def test_damage_is_named(tmp_path, down, message):
    with pytest.raises(ValueError, match=message):
        jaxops.load(write(tmp_path, "compressed-tensors", {DOWN: down}))


def test_other_methods_are_refused(tmp_path):
    folder = tiny.write(tmp_path, "llama")
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4_AWQ"}}')
    with pytest.raises(ValueError, match="quantised with 'NVFP4_AWQ'"):
        jaxops.load(folder)
