"""The settings of `generate` and `stream`, checked before any work is done."""

import dataclasses
import math
import numbers
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

import jax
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
_SWITCHES = ("temperature_last", "chat", "ignore_eos")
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
    """`generate` describes each one. They are kept in Python's types, whatever they came in."""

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
    stop: tuple[str, ...] = ()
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
        if len(values) < len(given):
            raise TypeError("give tau and eta by one name each, not also as mirostat_tau or _eta")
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
        given = vars(self) | {"seed": _key_as_number(self.seed)}
        plain: dict[str, Any] = {
            "logit_bias": _logit_bias(self.logit_bias),
            "stop": _stop_strings(self.stop),
        }
        plain |= {name: _switch(name, given[name]) for name in _SWITCHES}
        for name, (least, most) in (_INTEGERS | _REALS).items():
            if given[name] is not None or name not in _OPTIONAL:
                plain[name] = _number(name, given[name], least, most, integer=name in _INTEGERS)
        vars(self).update(plain)
        if np.float32(self.repetition_penalty) == 0:
            raise ValueError("repetition_penalty must be above 0; 1 turns it off")
        if not isinstance(self.draft, Model | None) and self.draft != "ngram":
            raise ValueError(f"draft must be a model from `load`, or 'ngram'; got {self.draft!r}")
        _ = self.kv_dtype

    @property
    def is_guided(self) -> bool:
        return self.guidance_scale != 1

    @property
    def target_threads(self) -> Threads:
        return Threads.of(self.threads, self.threads_batch)

    @property
    def draft_threads(self) -> Threads:
        decode = self.threads if self.threads_draft is None else self.threads_draft
        return Threads.of(decode, self.threads_batch_draft)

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


def _scalar(value: Any) -> Any:
    return value.item() if getattr(value, "shape", None) == () else value


def _number(name: str, value: Any, least: float, most: float, integer: bool = False) -> Any:
    number = _scalar(value)
    is_right_kind = isinstance(number, numbers.Integral if integer else numbers.Real)
    if is_right_kind and least <= number <= most:
        return int(number) if integer else float(number)
    limits = [f"at least {least}"] * (least > -_FLOAT32_MAX)
    limits += [f"at most {most}"] * (most < _FLOAT32_MAX)
    expected = ", ".join(["an integer" if integer else "a finite number", *limits])
    raise ValueError(f"{name} must be {expected}; got {value!r:.80}")


def _switch(name: str, value: Any) -> bool:
    if not isinstance(_scalar(value), int | None):  # The text "false" would count as true.
        raise ValueError(f"{name} must be True or False; got {value!r:.80}")
    return bool(value)


def _key_as_number(seed: Any) -> Any:
    """`jax.random.key(n)` and `jax.random.PRNGKey(n)` give n. Other values stay as they are."""
    if isinstance(seed, jax.Array) and jnp.issubdtype(seed.dtype, jax.dtypes.prng_key):
        if seed.shape:
            raise ValueError(f"seed must be one key, got {seed.size}; each row gets its own draws")
        seed = jax.random.key_data(seed)
    if isinstance(seed, jax.Array | np.ndarray) and seed.dtype == np.uint32 and seed.ndim == 1:
        return int.from_bytes(np.asarray(seed, ">u4").tobytes())
    return seed


def _logit_bias(given: Any) -> dict[int, float]:
    if not isinstance(given, Mapping | None):
        raise ValueError(f"logit_bias must map token ids to numbers, got {given!r:.80}")
    biases = {}
    for key, bias in (given or {}).items():
        token = _number("a token of logit_bias", key, 0, math.inf, integer=True)
        if isinstance(_scalar(bias), float) and bias == -math.inf:
            biases[token] = -math.inf
        else:
            biases[token] = _number(f"logit_bias[{token}]", bias, -_FLOAT32_MAX, _FLOAT32_MAX)
    return biases


def _stop_strings(given: Any) -> tuple[str, ...]:
    stop = () if given is None else _scalar(given)
    stops = tuple(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else (stop,)
    if not all(isinstance(text, str) and text for text in stops):
        raise ValueError(f"stop must be strings that are not empty, got {given!r:.80}")
    return stops
