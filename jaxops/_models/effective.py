"""From a model's leaves, which are what is trained, to the weights that its blocks take."""

import collections
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core import checks
from jaxops._models.adapters import lora
from jaxops._models.adapters.lora import LoRA
from jaxops._models.blocks.linear import Adapted
from jaxops._models.decoder import Config, Weights
from jaxops._models.parallel import Shards
from jaxops._models.parameters import Parameter

_Terms = list[tuple[Array, Array]]  # Each is an a and a b, with all the rows of a matrix.


def weights(config: Config, leaves: Weights, adapters: Sequence[LoRA], shards: Shards) -> Weights:
    """On a mesh, it takes one device's shard of the `leaves`, and the whole adapters."""
    terms: dict[str, _Terms] = collections.defaultdict(list)
    for module, a, b in (x for adapter in adapters for x in lora.factors(adapter, config)):
        around = module.rows.start, module.whole.shape[0] - module.rows.stop, 0
        terms[module.whole.name].append((a, lax.pad(b, jnp.float32(0), [around, (0, 0, 0)])))

    def effective(whole: Parameter, x: Any) -> Any:
        if whole.fold:
            return whole.fold.apply(jnp, x.astype(checks.sum_dtype(x)))
        return _adapted(whole, x, terms[whole.name], shards) if whole.name in terms else x

    return jax.tree.map(effective, config.declared, leaves)


def _adapted(whole: Parameter, matrix: Any, terms: _Terms, shards: Shards) -> Any:
    """The terms of stacked maps go side by side, and so take two more products in all."""
    each_a, each_b = zip(*terms, strict=True)
    a = shards.part(jnp.concatenate(each_a), whole.dims[1], axis=1)
    b = shards.part(jnp.concatenate(each_b, axis=1), whole.dims[0], axis=0)
    if whole.kind != "matrix":
        return matrix + jnp.matmul(b, a, precision=lax.Precision.HIGHEST)
    if not whole.parts:
        return Adapted(matrix, a, b)
    rows = lax.split(b, [stack.shape[0] for stack in matrix])
    return tuple(Adapted(stack, a, x) for stack, x in zip(matrix, rows, strict=True))
