"""The settings of `generate` and `stream`, checked before any work is done."""

import dataclasses
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxops._core.options import MAX_THREADS

# llama.cpp's names, beside which NumPy's are accepted.
CACHE_DTYPES = {"f32": jnp.float32, "f16": jnp.float16, "bf16": jnp.bfloat16, "q8_0": jnp.int8}
_FLOAT32_MAX = float(np.finfo(np.float32).max)

_INTEGERS = {
    "max_new_tokens": (0, math.inf),
    "seed": (0, math.inf),
    "top_k": (0, math.inf),
    "context_size": (1, 2**31 - 1),
    "threads": (-math.inf, MAX_THREADS),
    "threads_batch": (-math.inf, MAX_THREADS),
}
_REALS = {"temperature": (0, _FLOAT32_MAX), "typical_p": (0, 1), "top_p": (0, 1), "min_p": (0, 1)}
_OPTIONAL = ("context_size", "threads", "threads_batch")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """`generate` describes each one."""

    max_new_tokens: int = 256
    temperature: float = 0.0
    top_k: int = 0
    typical_p: float = 1.0
    top_p: float = 1.0
    min_p: float = 0.0
    temperature_last: bool = False
    seed: int = 0
    logit_bias: Mapping[int, float] | None = None
    chat: bool = False
    stop: str | Sequence[str] = ()
    ignore_eos: bool = False
    context_size: int | None = None
    cache_dtype: DTypeLike | None = None
    threads: int | None = None
    threads_batch: int | None = None

    def __post_init__(self) -> None:
        for name, (least, most) in (_INTEGERS | _REALS).items():
            value = getattr(self, name)
            if value is not None or name not in _OPTIONAL:
                _check_number(name, value, least, most, integer=name in _INTEGERS)
        if not isinstance(self.logit_bias, Mapping | None):
            raise ValueError(f"logit_bias must map token ids to numbers, got {self.logit_bias!r}")
        for token, bias in (self.logit_bias or {}).items():
            _check_number("a token of logit_bias", token, 0, math.inf, integer=True)
            if bias != -math.inf:
                _check_number(f"logit_bias[{token}]", bias, -_FLOAT32_MAX, _FLOAT32_MAX)
        _ = self.stop_strings, self.kv_dtype

    @property
    def stop_strings(self) -> tuple[str, ...]:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        if not isinstance(stops, Sequence) or not all(isinstance(s, str) and s for s in stops):
            raise ValueError(f"stop must be strings that are not empty, got {self.stop!r}")
        return tuple(stops)

    @property
    def kv_dtype(self) -> DTypeLike | None:
        if self.cache_dtype is None:
            return None
        for name, dtype in CACHE_DTYPES.items():
            if self.cache_dtype in (name, jnp.dtype(dtype).name, dtype, jnp.dtype(dtype).type):
                return dtype
        raise ValueError(
            f"cache_dtype must be one of {', '.join(CACHE_DTYPES)}, or such a dtype; "
            f"got {self.cache_dtype!r}"
        )


def _check_number(name: str, value: Any, least: float, most: float, integer: bool = False) -> None:
    number = value.item() if getattr(value, "shape", None) == () else value
    is_right_kind = isinstance(number, numbers.Integral if integer else numbers.Real)
    if is_right_kind and least <= number <= most:
        return
    limits = [f"at least {least}"] * (least > -_FLOAT32_MAX)
    limits += [f"at most {most}"] * (most < _FLOAT32_MAX)
    expected = ", ".join(["an integer" if integer else "a finite number", *limits])
    raise ValueError(f"{name} must be {expected}; got {value!r}")
