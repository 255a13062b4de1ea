"""Compares a config with what comes back from a file's description of it."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

# They may change on the way into a file, with no effect on the logits.
_FREE_FIELDS = (
    "model_type",
    "module",
    "context_size",
    "end_tokens",
    "suppressed_tokens",
    "conv_bias",
)


def differences(name: str, ours: Any, read: Any) -> Iterator[str]:
    if dataclasses.is_dataclass(ours) and type(ours) is type(read):
        for field in (x.name for x in dataclasses.fields(ours) if x.name not in _FREE_FIELDS):
            yield from differences(field, getattr(ours, field), getattr(read, field))
    elif isinstance(ours, tuple) and isinstance(read, tuple) and len(ours) == len(read):
        for pair in zip(ours, read, strict=True):
            yield from differences(name, *pair)
    elif dataclasses.is_dataclass(ours) or isinstance(ours, tuple):
        yield f"this arrangement of {name}"
    elif ours != read and not (
        type(ours) is type(read) is float and math.isclose(ours, read, rel_tol=1e-6)
    ):
        yield f"{name} = {ours!r:.80}, where it would take {read!r:.80}"
