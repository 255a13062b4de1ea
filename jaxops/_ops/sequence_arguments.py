"""Checks the keywords that divide a recurrent op's tokens into sequences, shaped for an Op.

An Op's row holds tokens [r, t], a pool of states and b sequences, in one of three ways:

    independent   the batch is the Op's rows, so it can be sharded; r = b = slots = 1
    pooled        sequence i is line i of the tokens; r = b
    packed        `cu_seqlens` cuts one line of tokens; r = 1

XLA copies a state that is reshaped on its way to a kernel. So independent rows pass theirs as it
is, with no axis for slots, as the operand `own_state`.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, TypedDict

import jax
from jax import Array, lax

from jaxops._core import checks, signature
from jaxops._core.op import Op

Axes = tuple[int, ...]

OPERANDS = (
    "lengths: ... b, cu_seqlens: ... bounds, slots: ... b k, dst_slots: ... b k, "
    "has_initial_state: ... b, num_accepted: ... b"
)
ALIASES = {"state": 1, "own_state": 1}


class SequenceKeywords(TypedDict, total=False):
    lengths: Any
    cu_seqlens: Any
    slots: Any
    dst_slots: Any
    has_initial_state: Any


def check_shapes(op: str, shapes: str, arrays: Mapping[str, Array | None]) -> None:
    """Checks arrays as the caller shaped them, which an Op's own errors would not show."""
    pairs = ((operand, arrays.get(name)) for name, operand in signature.parse(shapes).items())
    signature.check(op, {operand: x for operand, x in pairs if x is not None})


def token_axes(keywords: SequenceKeywords, *, one_token: bool) -> str:
    """The names of the axes that the caller's tokens start with."""
    if keywords.get("cu_seqlens") is not None:
        return "T"
    return "b" if one_token else "b L"


@dataclasses.dataclass(frozen=True)
class SequenceBatch:
    """The sequence operands of one call, and the axes that they and its tokens lack."""

    count: int
    operands: dict[str, Array]
    missing: dict[str, Axes]
    missing_in_tokens: Axes
    state_operand: str = "state"

    def run(
        self, op: Op, arrays: dict[str, Array], missing: dict[str, Axes], **settings: Any
    ) -> tuple[Array, Array]:
        """Calls `op` on `arrays`, with their `missing` axes added."""
        renamed = {self.state_operand if name == "state" else name: x for name, x in arrays.items()}
        static = tuple((missing | self.missing).items()), tuple(settings.items())
        return _run(op, *static, renamed | self.operands)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))  # Called eagerly, each reshape would copy.
def _run(
    op: Op,
    missing: tuple[tuple[str, Axes], ...],
    settings: tuple[tuple[str, Any], ...],
    arrays: dict[str, Any],
) -> tuple[Array, Array]:
    axes = dict(missing)
    arrays = {name: lax.expand_dims(x, axes.get(name, ())) for name, x in arrays.items()}
    if "cu_seqlens" in arrays:
        # Bounds that never decrease keep any two sequences from sharing a token.
        arrays["cu_seqlens"] = lax.cummax(arrays["cu_seqlens"])
    y, state = op(**arrays, **dict(settings))
    return lax.squeeze(y, axes[next(iter(op.operands))]), state


def read_batch(
    op: str,
    x: Array,
    axes: str,
    state: Array | None,
    keywords: SequenceKeywords,
    num_accepted: Any = None,
    *,
    slot_per_token: bool = False,
) -> SequenceBatch:
    """Reads the keywords for tokens `x`, which start with `axes`.

    With `slot_per_token`, the op takes back drafts by keeping the state after each of them.
    """
    slot_per_token &= num_accepted is not None
    given = _as_arrays(op, keywords)
    if num_accepted is not None:
        given["num_accepted"] = checks.integers(op, "num_accepted", num_accepted)
    bounds = given.pop("cu_seqlens", None)
    if bounds is not None and (bounds.ndim != 1 or bounds.size == 0):
        raise ValueError(f"{op}: cu_seqlens must have shape [b+1], got {list(bounds.shape)}")
    count = x.shape[0] if bounds is None else bounds.size - 1
    tables = [name for name in ("slots", "dst_slots") if name in given]
    _check_slots(op, given, count, state, slot_per_token)
    if slot_per_token and axes == "b L" and x.shape[1] > given["slots"].shape[1]:
        raise ValueError(
            f"{op}: slots must have a column for each of the {x.shape[1]} tokens, "
            f"got {list(given['slots'].shape)}"
        )
    for name, value in given.items():
        if not (slot_per_token and name in tables):
            checks.shape(op, name, value.shape, b=count)

    columns: dict[str, Axes] = {} if slot_per_token else dict.fromkeys(tables, (1,))
    if bounds is not None:
        return SequenceBatch(count, given | {"cu_seqlens": bounds}, columns, (0,))
    if tables or (state is not None and state.shape[0] != count):
        return SequenceBatch(count, given, columns, (1,) if axes == "b" else ())
    tokens = (1, 2) if axes == "b" else (1,)
    return SequenceBatch(count, given, dict.fromkeys(given, (1,)), tokens, "own_state")


def _as_arrays(op: str, keywords: Mapping[str, Any]) -> dict[str, Array]:
    if unknown := sorted(keywords.keys() - SequenceKeywords.__annotations__.keys()):
        raise TypeError(f"{op}() got an unexpected keyword argument {unknown[0]!r}")
    return {
        name: (_flags if name == "has_initial_state" else checks.integers)(op, name, value)
        for name, value in keywords.items()
        if value is not None
    }


def _flags(op: str, name: str, value: Any) -> Array:
    flags = checks.array(op, name, value)
    return flags if flags.dtype == bool else checks.integers(op, name, flags) != 0


def _check_slots(
    op: str, given: Mapping[str, Array], count: int, state: Array | None, slot_per_token: bool
) -> None:
    if state is None and ("slots" in given or "dst_slots" in given):
        raise ValueError(f"{op}: slots and dst_slots name rows of state, which is None")
    if state is not None and "slots" not in given and state.shape[0] < count:
        raise ValueError(
            f"{op}: without slots, state must have a row for each of the {count} sequences, "
            f"got {list(state.shape)}"
        )
    if not slot_per_token:
        return
    slots = given.get("slots")
    if slots is None or slots.ndim != 2 or slots.shape[0] != count or slots.shape[1] == 0:
        raise ValueError(
            f"{op}: with num_accepted, slots must have shape [b={count}, K+1], "
            f"got {None if slots is None else list(slots.shape)}"
        )
    check_shapes(op, "slots: b K+1, dst_slots: b K+1", given)
