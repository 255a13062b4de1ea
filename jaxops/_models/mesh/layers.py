"""What one device runs on its share of the weights. All of a model's collectives are here."""

import dataclasses
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._models.layers import MLP, Norm, Projection, pytree, static
from jaxops._models.mesh.axes import MODEL
from jaxops._models.mesh.shares import PartOfGroup
from jaxops._models.mixers import Mamba
from jaxops._models.model import Layer, Model

_Node = TypeVar("_Node")


def recast(node: Any, kind: type[_Node], **changes: Any) -> _Node:
    """A `kind` with the fields of `node`."""
    names = {field.name for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    return kind(**{name: value for name, value in vars(node).items() if name in names} | changes)


@pytree
class SplitModel(Model):
    """Its embedding table and its head hold one run of the vocabulary."""

    def _embed(self, tokens: Array) -> Array:
        # An id outside a table gives zeros.
        own = tokens - lax.axis_index(MODEL) * self.embedding.shape[0]
        own = jnp.where((tokens >= 0) & (tokens < self.config.vocab_size), own, -1)
        return lax.psum(super()._embed(own), MODEL)

    def _logits(self, h: Array) -> Array:
        logits = lax.all_gather(super()._logits(h), MODEL, axis=2, tiled=True)
        return logits[..., : self.config.vocab_size]


@pytree
class _SplitLayer(Layer):
    def _add(self, h: Array, projection: Projection, x: Array, gated: bool = False) -> Array:
        return h + self.residual_multiplier * self._complete(projection(x, gated=gated))

    def _complete(self, y: Array) -> Array:
        return lax.psum(y, MODEL)


@pytree
class _Term(Projection):
    """One term of a sum over the devices, which must add the bias only once in all."""

    def _own_bias(self, bias: Array) -> Array:
        return bias / lax.axis_size(MODEL)


@pytree
class _OwnExperts(MLP):
    """One run of the experts. Choosing any other gives zeros."""

    def of_experts(self, x: Array, experts: Array) -> Array:
        count = len(jax.tree.leaves(self.down.parts)[0])
        return super().of_experts(x, experts - lax.axis_index(MODEL) * count)


@pytree
class _PartOfGroupNorm(Norm):
    """Mamba's gated norm, where each of its `groups` lies on several neighbouring devices."""

    groups: int = static()

    def __call__(self, x: Array, gate: Any = None, groups: int = 1) -> Array:
        devices = lax.axis_size(MODEL) // self.groups
        h = x * jax.nn.silu(gate)
        own = jnp.arange(self.groups) == lax.axis_index(MODEL) // devices
        sums = lax.psum(jnp.where(own, jnp.mean(h * h, axis=-1, keepdims=True), 0), MODEL)
        mean = jnp.sum(sums, axis=-1, keepdims=True, where=own) / devices
        return h * lax.rsqrt(mean + self.eps) * self.weight


@pytree
class _PartOfGroupMamba(Mamba):
    config: PartOfGroup = static()

    def _groups(self, b: Array, c: Array) -> tuple[Array, Array]:
        devices = self.config.devices
        runs = lax.all_gather(jnp.stack([b, c]), MODEL, axis=b.ndim)
        first = lax.axis_index(MODEL) // devices * devices
        own = lax.dynamic_slice_in_dim(runs, first, devices, axis=b.ndim)
        b, c = lax.collapse(own, b.ndim)[..., : self.config.state_size]
        return b, c


def split_layer(layer: Layer, count: int) -> Layer:
    """Makes a layer that was assembled from one of `count` shares work with the others."""
    replace, mlp, experts = dataclasses.replace, layer.mlp, layer.experts
    mixer: Any = replace(layer.mixer, output=recast(layer.mixer.output, _Term))
    if isinstance(mixer.config, PartOfGroup):
        norm = recast(mixer.norm, _PartOfGroupNorm, groups=count // mixer.config.devices)
        mixer = recast(mixer, _PartOfGroupMamba, norm=norm)
    mlp = mlp and replace(mlp, down=recast(mlp.down, _Term))
    experts = experts and replace(experts, mlps=recast(experts.mlps, _OwnExperts))
    return recast(layer, _SplitLayer, mixer=mixer, mlp=mlp, experts=experts)
