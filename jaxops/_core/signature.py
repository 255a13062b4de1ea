"""An op's operands and their dimensions, written as "x: ... d, weight: d".

Named dimensions are an operand's *core*: a kernel sees them whole. What precedes them are the
op's *rows*, which are independent, and so can be mapped and sharded.

    x: ... d       has every row dimension
    mask: ...? d   has leading dimensions that broadcast to the rows, or none
    weight: d      is the same for all rows

Equal names mean equal sizes, except that `n?` may also be 1. Every result has the rows. An op
that splits a core dimension among devices names its results' cores too: "x: ... n d -> n d".
"""

import dataclasses
from collections.abc import Mapping

from jax import Array

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Operand:
    name: str
    leading: str  # "...", "...?" or ""
    core: tuple[str, ...]

    @property
    def per_row(self) -> bool:
        return self.leading == "..."

    def leading_shape(self, x: Array) -> Shape:
        return x.shape[: x.ndim - len(self.core)]

    def fits(self, x: Array, rows: Shape, sizes: Mapping[str, int]) -> bool:
        if x.ndim < len(self.core):
            return False
        leading = self.leading_shape(x)
        core_fits = all(
            size == sizes.get(dim.rstrip("?"), size) or (dim.endswith("?") and size == 1)
            for dim, size in zip(self.core, x.shape[len(leading) :], strict=True)
        )
        if self.leading == "...?":
            pairs = zip(reversed(leading), reversed(rows), strict=False)
            return core_fits and len(leading) <= len(rows) and all(n in (1, r) for n, r in pairs)
        return core_fits and leading == (rows if self.per_row else ())

    def describe(self, rows: Shape | None, sizes: Mapping[str, int]) -> str:
        leading = [] if not self.leading else ["..."] if rows is None else list(map(str, rows))
        names = [dim.rstrip("?") for dim in self.core]
        core = [f"{dim}={sizes[dim]}" if dim in sizes else dim for dim in names]
        broadcasts = self.leading == "...?" or tuple(names) != self.core
        return f"{'broadcast to' if broadcasts else 'have'} shape [{', '.join(leading + core)}]"


def parse(signature: str) -> dict[str, Operand]:
    operands = {}
    for entry in signature.partition("->")[0].split(","):
        name, _, dims = entry.strip().partition(":")
        words = dims.split()
        leading = words.pop(0) if words and words[0].startswith("...") else ""
        operands[name] = Operand(name, leading, tuple(words))
    return operands


def result_cores(signature: str) -> list[tuple[str, ...]]:
    return [tuple(entry.split()) for entry in signature.partition("->")[2].split(",")]


def check(op: str, operands: Mapping[Operand, Array]) -> None:
    """Raises unless the shapes agree. The first operand fixes the rows."""
    rows: Shape | None = None
    sizes: dict[str, int] = {}
    for operand, x in operands.items():
        if not operand.fits(x, operand.leading_shape(x) if rows is None else rows, sizes):
            expected = operand.describe(rows, sizes)
            raise ValueError(f"{op}: {operand.name} must {expected}, got {list(x.shape)}")
        if rows is None:
            rows = operand.leading_shape(x)
        core = zip(operand.core, x.shape[x.ndim - len(operand.core) :], strict=True)
        sizes.update((dim, size) for dim, size in core if not dim.endswith("?"))
