"""What a model keeps of the tokens that it has read."""

import dataclasses
from typing import Any

import jax
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jaxops._core import placement
from jaxops._core import rows as picking
from jaxops._core.export import exportable
from jaxops._core.op import public
from jaxops._models import parallel
from jaxops._models.blocks.key_values import KeyValues
from jaxops._models.blocks.state import UNLIMITED
from jaxops._models.parallel import DATA, MODEL


@exportable
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Cache:
    """A pytree, from `model.init_cache`.

    Attributes:
        lengths: [B], the tokens that each row has read.
    """

    states: tuple[Any, ...]  # A `State` for each block, or None.
    lengths: Array

    @property
    def overflowed(self) -> Array:
        """[B]: whether a row has read more than fits, which makes its logits NaN."""
        return (self.lengths < 0) | (self.lengths > limit(self))

    @public
    def take(self, rows: ArrayLike) -> "Cache":
        """The cache of these `rows` [B'], in any order and with repeats, as beam search needs.

        If B' is B and the cache is donated, only the tokens that the rows hold are copied. A row
        that does not exist raises; inside `jit` it comes back `overflowed`.
        """
        return _take(self, picking.checked("cache.take", rows, self.lengths))


@jax.jit
def _take(cache: Cache, rows: Array) -> Cache:
    def take(cache: Cache, rows: Array) -> Cache:
        lengths = picking.picked(cache.lengths, rows, missing=-UNLIMITED)
        return Cache(tuple(state and state.take(rows, lengths) for state in cache.states), lengths)

    return placement.rearranged(take, cache, rows)


def limit(cache: Cache) -> int:
    return next((x.capacity for x in cache.states if isinstance(x, KeyValues)), UNLIMITED)


def specs(states: tuple[Any, ...], mesh: Mesh) -> Any:
    """Rows are split over the data, and each state as it declares."""

    def of_state(state: Any) -> Any:
        def of_field(name: str, axis: int) -> Any:
            spec = parallel.spec(mesh, DATA, *[None] * (axis - 1), MODEL)
            return jax.tree.map(lambda _: spec, getattr(state, name))

        split = {name: of_field(name, axis) for name, axis in state.split_axes.items()}
        return dataclasses.replace(jax.tree.map(lambda _: rows, state), **split)

    rows = parallel.spec(mesh, DATA)
    return tuple(state and of_state(state) for state in states)
