"""RoPE as GGUF has it: the order of each head's rows, and the frequencies."""

from collections.abc import Mapping, Sequence

import numpy as np

from jaxops._files import tensors
from jaxops._files.fields import Fields
from jaxops._files.gguf.container import Value
from jaxops._files.tensors import FLOATS, Tensor
from jaxops._models.blocks import Attention
from jaxops._models.decoder import Config
from jaxops._models.parameters import split_name

DIVISORS = "rope_freqs.weight"


def reordered(config: Config, given: Mapping[str, Tensor], *, to_gguf: bool) -> dict[str, Tensor]:
    """Hugging Face turns channel i with i + d/2. For most families, ggml turns 2i with 2i + 1."""
    result, attentions = dict(given), config.each(Attention)
    for name, tensor in given.items():
        layer, leaf = split_name(name)
        block = attentions[layer] if layer is not None else None
        if block and block.head_dim % 2 == 0 and leaf.startswith(("attn_q.", "attn_k.")):
            pairs = (2, block.head_dim // 2) if to_gguf else (block.head_dim // 2, 2)
            order = np.arange(tensor.shape[0]).reshape(-1, *pairs).swapaxes(1, 2).ravel()
            result[name] = tensors.take(tensor, order)
    return result


def _geometric(base: float, head_dim: int) -> np.ndarray:
    return base ** (-np.arange(0, head_dim, 2) / head_dim)


def frequencies(
    fields: Fields, at: str, head_dim: int, divisors: Tensor | None
) -> tuple[float, ...]:
    if head_dim % 2:
        raise ValueError(f"{fields.origin}: RoPE needs an even head size, got {head_dim}")
    for key, usual in {"dimension_count": head_dim, "scaling.attn_factor": 1}.items():
        if fields.get(f"{at}.{key}", usual) != usual:
            fields.refuse(f"{at}.{key}", str(usual))
    kind = fields.text(f"{at}.scaling.type", "linear")
    if kind not in ("none", "linear"):
        raise ValueError(f"the RoPE kind {kind!r:.80} is not supported; these are: none, linear")
    result = _geometric(fields.positive(f"{at}.freq_base", 10000.0), head_dim)
    key = f"{at}.scaling.factor" if fields.get(f"{at}.scaling.factor") else f"{at}.scale_linear"
    if kind == "linear" and fields.get(key):
        result /= fields.positive(key)
    if divisors:
        is_usable = divisors.kind in FLOATS and divisors.shape == result.shape
        if not is_usable or not (divisors.values() > 0).all():
            raise ValueError(f"the tensor {DIVISORS} must be {result.size} positive floats")
        result /= divisors.values().astype(np.float64)
    return tuple(result.tolist())


def describe(wanted: Sequence[float]) -> tuple[dict[str, Value], Tensor | None]:
    """The keys under "rope." that give these frequencies, and the divisors if they need any."""
    head_dim = 2 * len(wanted)
    factor = np.float32(1 / wanted[0])
    base = np.float32((wanted[0] / wanted[1]) ** len(wanted) if len(wanted) > 1 else 10000)
    keys: dict[str, Value] = {"dimension_count": np.uint32(head_dim), "freq_base": base}
    if factor != 1:
        keys |= {"scaling.type": "linear", "scaling.factor": factor}
    divisors = _geometric(float(base), head_dim) / float(factor) / np.array(wanted)
    if np.allclose(divisors, 1, rtol=1e-6, atol=0):
        return keys, None
    return keys, tensors.computed(divisors.shape, lambda: divisors)
