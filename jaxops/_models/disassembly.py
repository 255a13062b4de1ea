"""Undoes `assembly`: a model's weights as the tensors of a source, with its adapters merged."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxops._files import tensors
from jaxops._files.conversion import converted, decoded
from jaxops._files.tensors import FLOATS, Tensor
from jaxops._models import assembly, parallel
from jaxops._models.adapters import lora
from jaxops._models.parallel import Shards
from jaxops._models.parameters import Parameter
from jaxops._models.source import Source
from jaxops._quant.array import QuantizedArray, bytes_in_rows
from jaxops._quant.formats import FORMATS

if TYPE_CHECKING:
    from jaxops._models.model import Model


def source_of(model: "Model", *, keeps_formats: bool = True) -> Source:
    """A tensor leaves its devices only while it is read.

    Unless it `keeps_formats`, a matrix that an adapter changes is float32.
    """
    config, found = model.config, dict[str, Tensor]()
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(model)):
        raise TypeError("a model cannot be merged or saved inside jit, grad or vmap")
    if model.mesh and model.mesh.is_multi_process:
        raise ValueError("a model that spans several processes cannot be merged or saved")
    declared, mesh = config.declared, model.mesh
    jax.tree.map(lambda whole, x: found.update(_pieces(whole, x, mesh)), declared, model.weights)
    for name, (a, b) in _changes(model).items():
        changed, kind = _plus_product(found[name], a, b), found[name].kind
        if keeps_formats and kind in FORMATS and FORMATS[kind].grid:
            raise ValueError(
                f"an adapter cannot be merged into {name}, since {kind.upper()} can only be read; "
                "load or save the model with `quantize`"
            )
        found[name] = converted(name, changed, kind) if keeps_formats else changed
    return Source(config, found, lambda: model.tokenizer)


def merged(model: "Model") -> "Model":
    """It shares the arrays that no adapter changes."""
    source, names = source_of(model), _changes(model).keys()
    wholes = jax.tree.leaves(model.config.declared)
    changed = {x.name: x for x in wholes if names & {piece.name for piece in x.pieces}}
    new = assembly.assemble(source, changed, model.mesh)
    weights = jax.tree.map(
        lambda x, old: new.get(x.name, old), model.config.declared, model.weights
    )
    return dataclasses.replace(model, weights=weights, adapters=())


def _changes(model: "Model") -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """The a and b of each tensor, for all adapters together."""
    found: dict[str, Any] = {}
    for adapter in jax.tree.map(np.asarray, model.adapters):
        for module, a, b in lora.factors(adapter, model.config):
            pieces = module.parameter.pieces
            rows = np.split(b, np.cumsum([piece.shape[0] for piece in pieces[:-1]], dtype=int))
            for piece, own in zip(pieces, rows, strict=True):
                old_a, old_b = found.get(piece.name, (a[:0], own[:, :0]))
                found[piece.name] = np.vstack([old_a, a]), np.hstack([old_b, own])
    return {name: (a, b) for name, (a, b) in found.items() if b.any()}


def _plus_product(matrix: Tensor, a: np.ndarray, b: np.ndarray) -> Tensor:
    def read(first: int, out: np.ndarray) -> None:
        rows = range(first, first + len(out))
        out.view(np.float32)[:] = decoded(matrix, rows) + b[first : rows.stop] @ a

    return Tensor(matrix.shape, "f32", read)


def _pieces(whole: Parameter, weight: Any, mesh: Any) -> Iterator[tuple[str, Tensor]]:
    """They lie one after another in one array, or for a matrix perhaps in several."""
    shards, axis = parallel.shards_of(mesh), -2 if whole.kind == "matrix" else -1
    stacks, first = list(weight) if isinstance(weight, tuple) else [weight], 0
    for piece in whole.pieces:
        own = parallel.shards_in(whole, stacks[0], mesh)
        span = slice(first, first := first + len(shards.indices(piece.dims[axis], 0)))
        yield piece.name, _tensor(piece, own, span, shards)
        if first == own[0].shape[axis]:
            stacks, first = stacks[1:], 0


def _tensor(piece: Parameter, own: list[Any], span: slice, shards: Shards) -> Tensor:
    """The `span` of each shard's rows, or of a vector's entries."""
    shape, first = piece.gguf_shape or piece.shape, own[0]
    index = (..., span, slice(None)) if piece.kind == "matrix" else (..., span)
    if isinstance(first, QuantizedArray):
        kind, on_host = first.format, bytes_in_rows
    else:
        kind = next((name for name, dtype in FLOATS.items() if dtype == first.dtype), "f32")
        on_host = functools.partial(np.asarray, dtype=FLOATS[kind])

    def data() -> np.ndarray:
        block = f"V{tensors.row_bytes(kind, 1)}"
        blocks = [np.ascontiguousarray(on_host(x)[index]).view(block) for x in own]
        return parallel.uncut(blocks, piece, shards, tensors.block_size(kind))

    tensor = tensors.held(shape, kind, data)
    if kind != "nvfp4":
        return tensor
    scales = [np.asarray(x.global_scale)[..., span.start].reshape(-1) for x in own]
    scale = np.concatenate(scales) if len(shape) == 3 else scales[0]
    return dataclasses.replace(tensor, scale=tensors.computed(scale.shape, scale.copy))
