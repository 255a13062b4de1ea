"""What the sequence keywords mean, for the references of the recurrent ops.

`ffi/common/ops/sequences.h` says the same for the kernels.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxops._core import signature
from jaxops._core.export import positive
from jaxops._core.rows import for_each, where
from jaxops._ops import sequence_arguments
from jaxops._ops.pages import count_at_most

_KEYWORDS = signature.parse(sequence_arguments.OPERANDS)
Stepped = tuple[Array, tuple[Array, Array | None]]  # The state; y, and the state if it is kept.


def grouped(x: Array, axis: int, groups: int) -> Array:
    """Splits an axis of heads as [groups, the heads of each]."""
    return x.reshape(*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :])


def _flat(x: Array) -> Array:
    return lax.collapse(x, 0, 2)


def _resized(x: Array, width: int) -> Array:
    """Cuts the second axis, or pads it with zeros: of symbolic sizes, either may be the larger."""
    widths = [(0, (width - size) * (axis == 1), 0) for axis, size in enumerate(x.shape)]
    return lax.pad(x, jnp.zeros((), x.dtype), widths)


def _put(pool: Array, slots: Array, states: Array) -> Array:
    def scattered(pool: Array, slots: Array, states: Array) -> Array:
        return pool.at[slots].set(states, mode="drop")

    def selected(pool: Array, slots: Array, states: Array) -> Array:
        order = jnp.arange(slots.shape[0], dtype=jnp.int32)
        source = scattered(jnp.full_like(slots, -1, shape=pool.shape[0]), slots, order)
        return where(source >= 0, jnp.take(states, source, axis=0, mode="clip"), pool)

    if pool.dtype != jnp.bfloat16:
        return scattered(pool, slots, states)
    # To scatter bfloat16, XLA's CPU backend would make a float32 copy of the pool.
    return lax.platform_dependent(pool, slots, states, cpu=selected, default=scattered)


class Sequences:
    """The b sequences in one row of an Op, whose tokens are [r, t].

    Attributes:
        begin: [b], each one's first token, counted through [r, t].
        length: [b], its real tokens; 0 if its slot marks it as padding.
        accepted: [b], `num_accepted - 1`; None outside speculation.
        owner: [r, t], the sequence that each token may belong to.
        position: [r, t], the token's place in that sequence.
        real: [r, t], whether it does belong.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        pool_size: int,
        lengths: Array | None,
        cu_seqlens: Array | None,
        slots: Array | None,
        dst_slots: Array | None,
        has_initial_state: Array | None,
        num_accepted: Array | None,
    ) -> None:
        lines, width = shape
        self.packed = cu_seqlens is not None
        token = jnp.arange(lines * width, dtype=jnp.int32).reshape(shape)
        if cu_seqlens is None:
            self.begin, self.length = token[:, 0], jnp.full(lines, width, jnp.int32)
            self.owner = token // width
        else:
            bounds = jnp.clip(cu_seqlens, 0, width)
            self.begin, self.length = bounds[:-1], jnp.diff(bounds)
            self.owner = count_at_most(bounds[1:-1], token)
        self.count = self.begin.shape[0]
        if lengths is not None:
            self.length = jnp.clip(lengths, 0, self.length)
        self.accepted = None if num_accepted is None else jnp.maximum(num_accepted, 1) - 1

        self._pool_size = pool_size
        self._resumes = has_initial_state
        self._own_rows = slots is None and dst_slots is None and pool_size == self.count
        each = jnp.arange(self.count, dtype=jnp.int32)
        slots = each[:, None] if slots is None else slots
        column = 0 if self.accepted is None else jnp.minimum(self.accepted, slots.shape[1] - 1)
        self._source = slots[each, column]
        self._destinations = slots if dst_slots is None else dst_slots
        self.length = jnp.where(self._in_pool(self._source), self.length, 0)

        self.position = token - self.begin[self.owner]
        self.real = (self.position >= 0) & (self.position < self.length[self.owner])

    def _in_pool(self, slots: Array) -> Array:
        return (slots >= 0) & (slots < self._pool_size)

    def _rows(self, pool: Array, slots: Array) -> Array:
        if self._own_rows:
            return pool
        # XLA would fuse the read of a lone row into its users, and then copy the pool to update it.
        twice = jnp.tile(slots, 2) if self.count == 1 else slots
        return jnp.take(pool, twice, axis=0, mode="clip")[: self.count]

    def read(self, pool: Array) -> Array:
        """The state that each sequence starts from."""
        states = self._rows(pool, self._source)
        live = self.length > 0
        return where(live if self._resumes is None else live & self._resumes, states)

    def write(self, pool: Array, states: Array, columns: Array | None = None) -> Array:
        """Stores each sequence's last state, or only its `columns` [b, pool.shape[1]]."""
        slots, written = self._destinations[:, 0], self.length > 0
        states = states.astype(pool.dtype)
        if columns is not None:
            states = where(columns, states, self._rows(pool, slots))
        if self._own_rows:
            return where(written, states, pool)
        return self._scatter(pool, slots, written, states)

    def _write_each_token(self, pool: Array, states: Array) -> Array:
        """Stores the state [r, t, ...] after each token in that token's slot."""
        last = self._destinations.shape[1] - 1
        slots = self._destinations[self.owner, jnp.clip(self.position, 0, last)]
        written = self.real & (self.position <= last)
        return self._scatter(pool, _flat(slots), _flat(written), _flat(states).astype(pool.dtype))

    def _scatter(self, pool: Array, slots: Array, written: Array, states: Array) -> Array:
        # A negative index would wrap, even where those out of range are dropped.
        slots = jnp.where(written & self._in_pool(slots), slots, self._pool_size)
        return _put(pool, slots, states)

    def recur(
        self,
        step: Callable[[Array, Any], Stepped],
        pool: Array,
        tokens: Any,
        size: int,
        groups: int,
        dtype: DTypeLike,
    ) -> tuple[Array, Array]:
        """y and the new pool, from a `step` for `_scan` that takes `grouped` heads of `dtype`."""
        first = grouped(self.read(pool).astype(dtype), 1, groups)
        last, (y, each) = self._scan(step, first, tokens, size)
        if each is None:
            return lax.collapse(y, 2, 4), self.write(pool, lax.collapse(last, 1, 3))
        return lax.collapse(y, 2, 4), self._write_each_token(pool, lax.collapse(each, 2, 4))

    def _scan(
        self, step: Callable[[Array, Any], tuple[Array, Any]], states: Array, tokens: Any, size: int
    ) -> tuple[Array, Any]:
        """Runs `step(states [r, ...], chunk [r, size, ...])` along every sequence.

        No chunk spans two sequences. Zeros fill it up, and `step` must ignore them.

        Returns:
            Each sequence's last state, and what `step` gave for each token, [r, t, ...].
        """
        if self.packed:
            return self._scan_packed(step, states, tokens, size)
        lines, width = self.real.shape
        chunks = positive((width + size - 1) // size)

        def split(x: Array) -> Array:
            x = _resized(x, chunks * size)
            return x.reshape(lines, chunks, size, *x.shape[2:]).swapaxes(0, 1)

        tokens = jax.tree.map(lambda x: split(where(self.real, x)), tokens)
        states, outputs = lax.scan(step, states, tokens)
        return states, jax.tree.map(
            lambda y: _resized(lax.collapse(y.swapaxes(0, 1), 1, 3), width), outputs
        )

    def _scan_packed(
        self, step: Callable[[Array, Any], tuple[Array, Any]], states: Array, tokens: Any, size: int
    ) -> tuple[Array, Any]:
        width = self.real.shape[1]
        chunks = (self.length + size - 1) // size
        first = jnp.cumsum(chunks, dtype=jnp.int32) - chunks
        most = positive((width + jax.core.min_dim(self.count, width) * (size - 1)) // size)
        chunk = jnp.arange(most, dtype=jnp.int32)
        owner = count_at_most(first[1:], chunk)
        position = (chunk - first[owner])[:, None] * size + jnp.arange(size, dtype=jnp.int32)
        real = position < self.length[owner, None]

        def split(x: Array) -> Array:
            chunked = jnp.take(x[0], self.begin[owner, None] + position, axis=0, mode="clip")
            return where(real, chunked)[:, None]

        def step_of_owner(states: Array, item: tuple[Array, Any]) -> tuple[Array, Any]:
            state, output = step(lax.dynamic_slice_in_dim(states, item[0], 1), item[1])
            return lax.dynamic_update_slice_in_dim(states, state, item[0], 0), output

        states, outputs = lax.scan(step_of_owner, states, (owner, jax.tree.map(split, tokens)))
        place = first[self.owner] * size + self.position
        return states, jax.tree.map(
            lambda y: jnp.take(lax.collapse(y, 0, 3), place, axis=0, mode="clip"), outputs
        )


def reference(operands: str, row: Callable[..., tuple[Array, Array]]) -> Callable[..., Any]:
    """An Op's reference, from `row(sequences, **others)`, which returns y and the state.

    y is shaped and typed like the first operand.
    """
    parsed = signature.parse(operands)
    first = next(iter(parsed))
    per_row = {name for name, operand in parsed.items() if operand.per_row}

    def one_row(shared: dict[str, Any], own: dict[str, Any]) -> tuple[Array, Array]:
        if own["own_state"] is not None:
            y, state = one_row(shared, own | {"state": own["own_state"][None], "own_state": None})
            return y, state[0]
        x, state, bounds = own[first], own["state"], own["cu_seqlens"]
        if x.size == 0 or state.shape[0] == 0 or (bounds is not None and bounds.size == 1):
            return jnp.zeros_like(x), state
        keywords = {name: own[name] for name in _KEYWORDS}
        others = {name: own[name] for name in own.keys() - {*_KEYWORDS, "own_state"}}
        sequences = Sequences(x.shape[:2], state.shape[0], **keywords)
        y, state = row(sequences, **others, **shared)
        return where(sequences.real, y).astype(x.dtype), state

    def all_rows(**arguments: Any) -> tuple[Array, Array]:
        shared = {name: value for name, value in arguments.items() if name not in per_row}
        rank = len(parsed[first].leading_shape(arguments[first]))
        function = for_each(functools.partial(one_row, shared), rank)
        return function({name: arguments[name] for name in per_row})

    return all_rows
