"""llama.cpp's files of 2 and 3 bits, which mix several formats. Its tools must be on PATH."""

import jax
import pytest

import jaxops
from tests.files.samples import gguf
from tests.files.test_llama_cpp import assert_same_perplexity, llama, wide_llama  # noqa: F401
from tests.support import assert_same_bits

pytestmark = pytest.mark.live


def packed_formats(model):
    leaves = jax.tree.leaves(model.weights, is_leaf=lambda x: isinstance(x, jaxops.QuantizedArray))
    return {leaf.format for leaf in leaves if isinstance(leaf, jaxops.QuantizedArray)}


@pytest.mark.parametrize(
    ("mix", "formats"),
    [
        ("IQ3_M", {"iq3_s"}),
        ("IQ3_XXS", {"iq3_xxs", "iq3_s", "iq2_s"}),
        ("IQ2_M", {"iq2_s", "iq3_s"}),
    ],
)
def test_a_file_stays_packed_and_runs_as_in_llama_cpp(tmp_path, wide_llama, mix, formats):  # noqa: F811
    path, importance = tmp_path / "model.gguf", wide_llama.with_name("imatrix.gguf")
    llama("quantize", "--imatrix", importance, wide_llama, path, mix, 1)
    assert packed_formats(jaxops.load(path)) >= formats
    assert_same_perplexity(path, 0.01)

    # llama.cpp's own decoder, in C, gives the same values.
    llama("quantize", "--allow-requantize", path, tmp_path / "f32.gguf", "F32", 1)
    decoded = {
        tensor.name: tensor.data for tensor in gguf.GGUFReader(tmp_path / "f32.gguf").tensors
    }
    for tensor in gguf.GGUFReader(path).tensors:
        if (format := tensor.tensor_type.name.lower()) in formats:
            expected = decoded[tensor.name]
            weight = jaxops.QuantizedArray.from_ggml(tensor.data, format, expected.shape)
            assert_same_bits(jaxops.dequantize(weight), expected)
