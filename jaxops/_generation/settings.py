"""The settings of `generate` and `stream`, checked before any work is done."""

import dataclasses
import math
import numbers
import warnings
from collections.abc import Collection, Mapping
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxops._core.options import MAX_THREADS
from jaxops._models import Model

# llama.cpp's names, beside which NumPy's are accepted.
CACHE_DTYPES = {"f32": jnp.float32, "f16": jnp.float16, "bf16": jnp.bfloat16, "q8_0": jnp.int8}
_FLOAT32_MAX = float(np.finfo(np.float32).max)

_THREADS = ("threads", "threads_batch", "threads_draft", "threads_batch_draft")
_INTEGERS = {
    "max_new_tokens": (0, math.inf),
    "seed": (0, math.inf),
    "top_k": (0, math.inf),
    "penalty_window": (0, math.inf),
    "mirostat": (0, 2),
    "context_size": (1, 2**31 - 1),
    "draft_tokens": (0, 256),
    **dict.fromkeys(_THREADS, (-math.inf, MAX_THREADS)),
}
_REALS = {
    **dict.fromkeys(["typical_p", "top_p", "min_p"], (0, 1)),
    **dict.fromkeys(["temperature", "repetition_penalty", "tau", "eta"], (0, _FLOAT32_MAX)),
    **dict.fromkeys(
        ["frequency_penalty", "presence_penalty", "guidance_scale"], (-_FLOAT32_MAX, _FLOAT32_MAX)
    ),
}
_OPTIONAL = ("penalty_window", "context_size", "draft_tokens", *_THREADS)
_ALIASES = {"mirostat_tau": "tau", "mirostat_eta": "eta"}  # llama.cpp's names.


class Threads(NamedTuple):
    """One model's threads. None leaves the number to `options`."""

    decode: int | None
    batch: int | None

    @classmethod
    def of(cls, decode: int | None, batch: int | None) -> "Threads":
        return cls(decode, decode if batch is None else batch)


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
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    penalty_window: int | None = None
    mirostat: int = 0
    tau: float = 5.0
    eta: float = 0.1
    seed: int = 0
    logit_bias: Mapping[int, float] | None = None
    negative_prompt: Any = None
    guidance_scale: float = 1.0
    chat: bool = False
    stop: str | Collection[str] | None = ()
    ignore_eos: bool = False
    context_size: int | None = None
    cache_dtype: DTypeLike | None = None
    draft: Model | Literal["ngram"] | None = None
    draft_tokens: int | None = None
    threads: int | None = None
    threads_batch: int | None = None
    threads_draft: int | None = None
    threads_batch_draft: int | None = None

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Settings":
        values = {_ALIASES.get(name, name): value for name, value in given.items()}
        if unknown := sorted(values.keys() - {field.name for field in dataclasses.fields(cls)}):
            raise TypeError(f"generation has no setting called {unknown[0]!r}")
        settings = cls(**values)
        settings._warn_of_idle_settings()
        return settings

    def _warn_of_idle_settings(self) -> None:
        filters = self.top_k > 0 or self.top_p < 1 or self.min_p > 0 or self.mirostat
        if filters and self.temperature == 0:
            _warn("top_k, top_p, min_p and mirostat do nothing at temperature 0, which is greedy")
        if self.negative_prompt is not None and not self.is_guided:
            _warn("negative_prompt does nothing while guidance_scale is 1")
        if self.draft_tokens and self.draft is None:
            _warn("draft_tokens does nothing without a draft")

    def __post_init__(self) -> None:
        for name, (least, most) in (_INTEGERS | _REALS).items():
            value = getattr(self, name)
            if value is not None or name not in _OPTIONAL:
                _check_number(name, value, least, most, integer=name in _INTEGERS)
        if self.repetition_penalty == 0:
            raise ValueError("repetition_penalty must be above 0; 1 turns it off")
        if not isinstance(self.draft, Model | None) and self.draft != "ngram":
            raise ValueError(f"draft must be a model from `load`, or 'ngram'; got {self.draft!r}")
        if not isinstance(self.logit_bias, Mapping | None):
            raise ValueError(f"logit_bias must map token ids to numbers, got {self.logit_bias!r}")
        for token, bias in (self.logit_bias or {}).items():
            _check_number("a token of logit_bias", token, 0, math.inf, integer=True)
            if bias != -math.inf:
                _check_number(f"logit_bias[{token}]", bias, -_FLOAT32_MAX, _FLOAT32_MAX)
        _ = self.stop_strings, self.kv_dtype

    @property
    def is_guided(self) -> bool:
        return bool(self.guidance_scale != 1)

    @property
    def target_threads(self) -> Threads:
        return Threads.of(self.threads, self.threads_batch)

    @property
    def draft_threads(self) -> Threads:
        decode = self.threads if self.threads_draft is None else self.threads_draft
        return Threads.of(decode, self.threads_batch_draft)

    @property
    def stop_strings(self) -> tuple[str, ...]:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or ()
        if not isinstance(stops, Collection) or not all(isinstance(s, str) and s for s in stops):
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


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=5)  # At the caller of `generate`.


def _check_number(name: str, value: Any, least: float, most: float, integer: bool = False) -> None:
    number = value.item() if getattr(value, "shape", None) == () else value
    is_right_kind = isinstance(number, numbers.Integral if integer else numbers.Real)
    if is_right_kind and least <= number <= most:
        return
    limits = [f"at least {least}"] * (least > -_FLOAT32_MAX)
    limits += [f"at most {most}"] * (most < _FLOAT32_MAX)
    expected = ", ".join(["an integer" if integer else "a finite number", *limits])
    raise ValueError(f"{name} must be {expected}; got {value!r}")
