"""The layers that mix tokens. Each makes its own state, and maps (norm(h), state) to (y, state).

The layer applies the mixer's `output` to y, which lets that add the residual too.
"""

import dataclasses
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

import jaxops
from jaxops import KVCache
from jaxops._models.config import AttentionConfig, MambaConfig
from jaxops._models.layers import Norm, Projection, pytree, static


class Span(NamedTuple):
    """Where the new tokens lie in their sequences."""

    positions: Array  # [B, T]
    lengths: Array | None  # [B]: the real tokens of each right-padded row.


def _split(x: Array, *widths: int) -> list[Array]:
    return jnp.split(x, list(itertools.accumulate(widths[:-1])), axis=-1)


def _in_heads(x: Array, head_dim: int) -> Array:
    return x.reshape(*x.shape[:-1], x.shape[-1] // head_dim, head_dim)


def _joined(x: Array) -> Array:
    return x.reshape(*x.shape[:-2], x.shape[-2] * x.shape[-1])


@pytree
class Attention:
    qkv: Projection
    output: Projection
    query_norm: Norm | None
    key_norm: Norm | None
    config: AttentionConfig = static()

    def init_state(self, batch: int, capacity: int, dtype: DTypeLike) -> KVCache:
        config = self.config
        return KVCache.create(batch, capacity, config.kv_heads, config.head_dim, dtype=dtype)

    def __call__(self, h: Array, norm: Norm, cache: KVCache, span: Span) -> tuple[Array, KVCache]:
        config = self.config
        found = cache._key.shape[-3], cache._key.shape[-1]
        if found != (config.kv_heads, config.head_dim):
            raise ValueError(
                f"model: cache must have {config.kv_heads} KV heads of size {config.head_dim}, "
                f"got {found[0]} of size {found[1]}"
            )
        query, key, value = self._heads(self.qkv(h, norm), span.positions)
        cache = cache.append(key, value, span.lengths)
        y = jaxops.attention(
            query,
            cache,
            scale=config.scale,
            is_causal=True,
            query_seq_lengths=span.lengths,
            local_window_size=None if config.window is None else (config.window - 1, 0),
        )
        return _joined(y), cache

    def _heads(self, qkv: Array, positions: Array) -> tuple[Array, Array, Array]:
        """The queries and keys, normed and turned, and the values."""
        config = self.config
        frequencies = np.array(config.frequencies, np.float32)
        ends = config.heads, config.heads + config.kv_heads

        def turned(x: Array) -> Array:
            return jaxops.rope(x, positions, frequencies) if frequencies.size else x

        heads = _in_heads(qkv, config.head_dim)
        query, key, value = jnp.split(heads, ends, axis=-2)
        if self.query_norm and self.key_norm:
            return turned(self.query_norm(query)), turned(self.key_norm(key)), value
        # Turning the values too, for nothing, costs less than a second call.
        query, key, _ = jnp.split(turned(heads), ends, axis=-2)
        return query, key, value


class MambaState(NamedTuple):
    conv: Array  # [B, W - 1, C]
    ssm: Array  # [B, H, P, N]


@pytree
class MambaHistory:
    """A ring of each row's recent states, so that undoing tokens only moves an index."""

    ring: MambaState  # Each with an axis of slots after the batch.
    newest: Array  # [B]
    recording: bool = static()  # Whether each token gets a slot; if not, `newest` is overwritten.

    @classmethod
    def like(cls, state: MambaState, depth: int) -> "MambaHistory":
        ring = jax.tree.map(lambda x: jnp.repeat(x[:, None], depth + 1, axis=1), state)
        return cls(ring, jnp.zeros(len(state.ssm), jnp.int32), recording=False)

    def slot(self, offset: Array) -> Array:
        return (self.newest + offset) % self.ring.ssm.shape[-4]

    def undo(self, tokens: Array) -> "MambaHistory":
        return dataclasses.replace(self, newest=self.slot(-tokens))


@pytree
class Mamba:
    input: Projection
    conv_weight: Array
    conv_bias: Array | None
    dt_bias: Array
    A: Array  # Negative: the rate of decay, not its logarithm.
    D: Array
    norm: Norm
    output: Projection
    config: MambaConfig = static()

    def init_state(self, batch: int, capacity: int, dtype: DTypeLike) -> MambaState:
        """Always float32, since a recurrence adds up its rounding errors."""
        config = self.config
        return MambaState(
            jnp.zeros((batch, config.conv_width - 1, config.conv_channels), jnp.float32),
            jnp.zeros((batch, config.heads, config.head_dim, config.state_size), jnp.float32),
        )

    def __call__(self, h: Array, norm: Norm, state: Any, span: Span) -> tuple[Array, Any]:
        """`state` is a `MambaState` or a `MambaHistory`."""
        config = self.config
        widths = config.inner_size, config.conv_channels, config.heads
        gate, xbc, dt = _split(self.input(h, norm), *widths)
        if isinstance(state, MambaHistory):
            assert span.lengths is not None  # Drafts are checked with lengths.
            y, state = jax.vmap(self._recur_in_ring)(xbc, dt, state, span.lengths)
        else:
            y, state = self._recur(xbc, dt, state, lengths=span.lengths)
        return self.norm(y, gate, config.groups), state

    def _recur(
        self, xbc: Array, dt: Array, state: MambaState, **sequences: Any
    ) -> tuple[Array, MambaState]:
        config = self.config
        is_step = xbc.shape[1] == 1
        convolve = jaxops.causal_conv1d_update if is_step else jaxops.causal_conv1d
        scan = jaxops.selective_state_update if is_step else jaxops.mamba_chunk_scan

        xbc, conv = convolve(
            state=state.conv,
            x=xbc,
            weight=self.conv_weight,
            bias=self.conv_bias,
            activation="silu",
            **sequences,
        )
        x, bc = jnp.split(xbc, [config.inner_size], axis=-1)
        b, c = self._groups(*jnp.split(bc, 2, axis=-1))
        y, ssm = scan(
            state=state.ssm,
            x=_in_heads(x, config.head_dim),
            dt=dt,
            A=self.A,
            B=_in_heads(b, config.state_size),
            C=_in_heads(c, config.state_size),
            D=self.D,
            dt_bias=self.dt_bias,
            dt_softplus=True,
            dt_limit=config.dt_limit,
            **sequences,
        )
        return _joined(y), MambaState(conv, ssm)

    def _groups(self, b: Array, c: Array) -> tuple[Array, Array]:
        """On a mesh, other devices may have computed some of B and C."""
        return b, c

    def _recur_in_ring(
        self, xbc: Array, dt: Array, history: MambaHistory, length: Array
    ) -> tuple[Array, MambaHistory]:
        """One row, whose ring is the ops' pool of states."""

        def recur(ring: MambaState, *inputs: Array, **sequence: Array) -> tuple[MambaState, Array]:
            (xbc, dt), sequences = jax.tree.map(lambda x: x[None], (inputs, sequence))
            y, ring = self._recur(xbc, dt, ring, **sequences)
            return ring, y[0]

        if not history.recording:
            ring, y = recur(history.ring, xbc, dt, lengths=length, slots=history.newest)
            return y, dataclasses.replace(history, ring=ring)

        def step(ring: MambaState, token: tuple[Array, ...]) -> tuple[MambaState, Array]:
            index, *inputs = token
            slots = {"slots": history.slot(index), "dst_slots": history.slot(index + 1)}
            return recur(ring, *inputs, lengths=length - index, **slots)

        indices = jnp.arange(len(xbc), dtype=jnp.int32)
        ring, y = lax.scan(step, history.ring, (indices, xbc[:, None], dt[:, None]))
        return y[:, 0], dataclasses.replace(history, ring=ring, newest=history.slot(length))
