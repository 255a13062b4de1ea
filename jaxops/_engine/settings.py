"""Each setting of `generate`, declared once. The command imports this without the extras."""

import argparse
import dataclasses
import functools
import inspect
import itertools
import json
import math
import re
import secrets
import sys
import traceback
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

import jaxops
from jaxops._core.options import MAX_THREADS
from jaxops._engine.declaration import Flag, declare, declared, number, scalar
from jaxops._text.messages import checked_template_arguments, checked_tools

MAX_LOGPROBS = 20
_RANDOM = -1, 2**32 - 1  # The seeds for which llama.cpp draws one.
_OF_ENGINE = "speed and memory"  # The group of the settings that all of an engine's requests share.
# llama.cpp's names, beside which NumPy's are accepted.
_CACHE_DTYPES = {"f32": jnp.float32, "f16": jnp.float16, "bf16": jnp.bfloat16, "q8_0": jnp.int8}


def _stops(given: Any) -> tuple[str, ...]:
    stop = scalar(_or_else(given, ()))
    stops = tuple(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else (stop,)
    if not all(isinstance(text, str) and text for text in stops):
        raise ValueError(f"stop must be strings that are not empty, got {given!r:.80}")
    return stops


def _stop_ids(given: Any) -> tuple[int, ...]:
    ids = scalar(_or_else(given, ()))
    listed = ids if isinstance(ids, Iterable) else [ids]
    return tuple(number("a token of stop_token_ids", token, int, least=0) for token in listed)


def _schema(given: Any) -> dict[str, Any] | None:
    try:
        schema = json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError) as error:
        raise ValueError(f"json_schema is not valid JSON: {error}") from None
    if given is not None and not isinstance(schema, Mapping):
        raise ValueError(f"json_schema must be a dict, or a JSON object's text; got {given!r:.80}")
    return schema if schema is None else dict(schema)


def _tool_choice(given: Any) -> str | dict[str, Any]:
    match given:
        case None | "none" | "auto" | "required":
            return given or "auto"
        case str(name) | {"type": "function", "function": {"name": str(name)}}:
            return {"type": "function", "function": {"name": name}}
    raise ValueError(
        f"tool_choice must be 'none', 'auto', 'required' or a function's name; got {given!r:.80}"
    )


def _seed(seed: Any) -> Any:
    """`jax.random.key(n)` and `jax.random.PRNGKey(n)` give n, and None a fresh number."""
    if seed is None:
        return secrets.randbits(64)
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
        token = number("a token of logit_bias", key, int, least=0)
        is_ban = isinstance(scalar(bias), float) and bias == -math.inf
        biases[token] = -math.inf if is_ban else number(f"logit_bias[{token}]", bias, float)
    return biases


def _parse_bias(flag: str) -> tuple[int, float]:
    match = re.fullmatch(r"(\d+)([-+](?:inf|(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?))", flag, re.I)
    if not match:
        raise argparse.ArgumentTypeError(f"expected the like of 198+1.5 or 198-inf, got {flag!r}")
    return int(match[1]), float(match[2])


def _sum_biases(pairs: list[tuple[int, float]]) -> dict[int, float]:
    return {token: sum(bias for other, bias in pairs if other == token) for token, _ in pairs}


def _cache_dtype(given: Any) -> DTypeLike:
    for name, dtype in _CACHE_DTYPES.items():
        if _or_else(given, "f16") in (name, jnp.dtype(dtype).name, dtype, jnp.dtype(dtype).type):
            return dtype
    names = ", ".join(_CACHE_DTYPES)
    raise ValueError(f"cache_dtype must be one of {names}, or such a dtype; got {given!r}")


def _draft(given: Any) -> Any:
    if given is None or isinstance(given, jaxops.Model) or given == "ngram":
        return given
    raise ValueError(f"draft must be a model from `load`, or 'ngram'; got {given!r}")


def _or_else(given: Any, default: Any) -> Any:
    return default if given is None else given


_length = functools.partial(declare, "prompt and length")
_result = functools.partial(declare, "result")
_sampling = functools.partial(declare, "sampling")
_speed = functools.partial(declare, _OF_ENGINE)


class Threads(NamedTuple):
    """One model's threads. None leaves the number to `options`."""

    decode: int | None
    batch: int | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """In a setting's help, the command shows the `name` of another as its flag."""

    # fmt: off
    max_new_tokens: int = _length(
        256, "The most tokens in a reply.",
        Flag("-n --predict --n-predict", "-1: no limit.",
             lambda n: sys.maxsize if n in (-1, -2) else n), least=0)
    context_size: int | None = _length(
        None, "The most tokens in a prompt and its reply together; the model's by default.",
        Flag("-c --ctx-size", "0: the model's.", lambda n: n or None), least=1, most=2**31 - 1)
    chat: bool = _length(
        False, "Applies the chat template, with a text as the user's message. Without it, the "
        "spelling of a special token in a text stands for that token.")
    template_arguments: Any = _length(
        None, "A dict of more variables for the chat template, such as `enable_thinking`.",
        check=checked_template_arguments)
    tools: Any = _length(
        None, "The functions that the model may call in a chat, in OpenAI's form.",
        check=checked_tools)
    tool_choice: Any = _length(
        "auto", "'none' hides the tools, 'required' forces a call, and a tool's name a call to it.",
        check=_tool_choice)
    parallel_tool_calls: bool = _length(
        True, "False ends a reply with its first call.", check=lambda given: _or_else(given, True))
    stop: tuple[str, ...] = _length(
        (), "Strings that end a reply, and are left out of it. They may hold special tokens.",
        Flag("-r --reverse-prompt --stop", "Repeatable.", repeats=True, is_text=True), check=_stops)
    stop_token_ids: tuple[int, ...] = _length(
        (), "More tokens that end a reply, as the model's end tokens do.", check=_stop_ids)
    ignore_eos: bool = _length(False, "Bans the model's end tokens.", "--ignore-eos")
    min_new_tokens: int = _length(
        0, "Bans end tokens and ignores `stop` until a reply has this many tokens.",
        "--min-tokens", least=0)

    n: int = _result(
        1, "Replies to each prompt. More than one come as a list.", least=1, most=2**16)
    logprobs: int | None = _result(
        None, "Gives the log-probability of each token, and of this many of the likeliest.",
        least=0, most=MAX_LOGPROBS)
    keep_end_token: bool = _result(False, "Keeps the end token in `tokens` and `logprobs`.")
    json_schema: Any = _result(
        None, "The reply is JSON that matches this schema: a dict, or its text.",
        Flag("-j --json-schema", "{} allows any JSON.", metavar="SCHEMA"),
        Flag("-jf --json-schema-file", "Or a file that holds it.", parse=Path),
        check=_schema)
    regex: str | None = _result(
        None, "The whole reply matches this regular expression.", "--regex")
    grammar: str | None = _result(
        None, "The reply matches this grammar, in GBNF or Lark.", "--grammar",
        Flag("--grammar-file", "Or a file that holds it.", parse=Path))

    temperature: float = _sampling(
        0.0, "Divides the logits; 0 takes the likeliest token.", "--temp --temperature", least=0)
    top_k: int = _sampling(
        0, "Keeps this many of the likeliest tokens; 0 keeps all.",
        Flag("--top-k", meaning=lambda k: 0 if k == -1 else k), least=0)
    typical_p: float = _sampling(
        1.0, "Keeps the most typical tokens, up to this much probability.",
        "--typical --typical-p", least=0, most=1)
    top_p: float = _sampling(
        1.0, "Keeps the likeliest tokens, up to this much probability.", "--top-p", least=0, most=1)
    min_p: float = _sampling(
        0.0, "Drops tokens under this fraction of the best's chance.", "--min-p", least=0, most=1)
    temperature_last: bool = _sampling(
        False, "Applies the temperature after the filters.", "--temp-last")
    repetition_penalty: float = _sampling(
        1.0, "Above 1, discourages the tokens of prompt and reply.", "--repeat-penalty", least=0)
    frequency_penalty: float = _sampling(
        0.0, "Taken off a token's logit for each use in the reply.", "--frequency-penalty")
    presence_penalty: float = _sampling(
        0.0, "Taken off a token's logit once it is in the reply.", "--presence-penalty")
    penalty_window: int | None = _sampling(
        None, "Has all three penalties count this many of the last tokens, the prompt's too.",
        Flag("--repeat-last-n", "-1: all.", lambda n: sys.maxsize if n == -1 else n), least=0)
    mirostat: int = _sampling(
        0, "1 or 2 draws with that version of mirostat, after the filters. It needs a "
        "`temperature` above 0.", "--mirostat", least=0, most=2)
    tau: float = _sampling(
        5.0, "Mirostat's target surprise in bits.", "--mirostat-ent", least=0, alias="mirostat_tau")
    eta: float = _sampling(
        0.1, "Mirostat's learning rate.", "--mirostat-lr", least=0, alias="mirostat_eta")
    seed: int = _sampling(
        0, "Decides the random draws; each prompt of a batch has its own. None draws a fresh one.",
        Flag("-s --seed", "-1: a random one.", lambda n: _seed(None) if n in _RANDOM else n),
        least=0, check=_seed)
    logit_bias: Mapping[int, float] | None = _sampling(
        None, "For each token id, a number to add to its logit first; -inf bans it.",
        Flag("-l --logit-bias", "Such as 198+1.5 or 198-inf; repeatable.", _sum_biases, _parse_bias,
             "ID+X", repeats=True), check=_logit_bias)
    guidance_scale: float = _sampling(
        1.0, "Other than 1, steers away from `negative_prompt`.", "--cfg-scale")
    negative_prompt: Any = _sampling(
        None, "What guidance steers away from. By default, or if empty, the prompt's last token.",
        Flag("--cfg-negative-prompt", is_text=True),
        Flag("--cfg-negative-prompt-file", "Or a file that holds it.", parse=Path, is_text=True))

    max_sequences: int | None = _speed(
        None, "The most sequences that run at once; the others wait. Guidance takes two.",
        least=1, most=4096)
    cache_tokens: int | None = _speed(
        None, "The most tokens that the cache holds of all sequences together. By default it "
        "grows when one request needs more. With LongRoPE it also chooses the factors.",
        least=1, most=2**30)
    cache_dtype: DTypeLike = _speed(
        "f16", "The one type of keys and values: f16 (the default), bf16, f32 or q8_0 (int8).",
        # In llama.cpp, each of the two leaves the other half of the cache in f16.
        Flag("-ctk --cache-type-k", metavar="TYPE", default="f16"),
        Flag("-ctv --cache-type-v", "Must be the same as -ctk.", metavar="TYPE", default="f16"),
        check=_cache_dtype)
    draft: "jaxops.Model | Literal['ngram'] | None" = _speed(
        None, "A smaller model with the same vocabulary, or 'ngram', to propose tokens that the "
        "model checks several at a time. It changes the speed and, near-ties apart, not the text.",
        check=_draft)
    draft_tokens: int | None = _speed(
        None, "How many tokens a draft proposes at a time, up to 15; by default, as many as pay.",
        "--draft-max --draft --draft-n --spec-draft-n-max", least=0, most=256)
    threads: int | None = _speed(
        None, "Threads for decoding; 0 or less means every available CPU.", "-t --threads",
        most=MAX_THREADS)
    threads_batch: int | None = _speed(
        None, "For reading prompts and checking drafts; `threads` by default.",
        "-tb --threads-batch", most=MAX_THREADS)
    threads_draft: int | None = _speed(
        None, "For the draft model's decoding; `threads` by default.",
        "-td --threads-draft --spec-draft-threads", most=MAX_THREADS)
    threads_batch_draft: int | None = _speed(
        None, "For its reading of several tokens; `threads_draft` by default.",
        "-tbd --threads-batch-draft --spec-draft-threads-batch", most=MAX_THREADS)
    # fmt: on

    def __post_init__(self) -> None:
        for name, setting in declared(type(self)).items():
            vars(self)[name] = setting.checked(name, vars(self)[name])
        if np.float32(self.repetition_penalty) == 0:
            raise ValueError("repetition_penalty must be above 0; 1 turns it off")

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Settings":
        return cls(**cls._by_own_names(given))

    @classmethod
    def _by_own_names(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        values, settings = dict(given), declared(cls)
        for name, setting in settings.items():
            if setting.alias in values:
                if name in values:
                    raise TypeError(f"give {name} by one name, not also as {setting.alias}")
                values[name] = values.pop(setting.alias)
        if unknown := sorted(values.keys() - settings.keys(), key=str):
            raise TypeError(f"generation has no setting called {unknown[0]!r}")
        return values

    def overridden(self, given: Mapping[str, Any]) -> "Settings":
        """For one request of an engine that has these settings."""
        if shared := of_engine(given):
            raise TypeError(f"{next(iter(shared))} is a setting of the engine, not of one request")
        return dataclasses.replace(self, **self._by_own_names(given)) if given else self

    def check_together(self) -> None:
        if self.min_new_tokens > self.max_new_tokens:
            raise ValueError(
                f"min_new_tokens must be at most max_new_tokens, which is {self.max_new_tokens}; "
                f"got {self.min_new_tokens}"
            )
        if len(self.constraints) > 1:
            raise ValueError(f"give only one of {' and '.join(self.constraints)}")
        if (self.tools or self.template_arguments) and not self.chat:
            raise ValueError("tools and template_arguments need chat=True")
        if self.tool_choice not in ("none", "auto") and not self.forced_tools:
            raise ValueError(f"tool_choice {self.tool_choice!r:.200} matches none of the tools")
        filters = self.top_k > 0 or self.top_p < 1 or self.min_p > 0 or self.mirostat
        if filters and self.temperature == 0:
            warn("top_k, top_p, min_p and mirostat do nothing at temperature 0, which is greedy")
        if self.negative_prompt is not None and not self.is_guided:
            warn("negative_prompt does nothing while guidance_scale is 1")
        if self.draft_tokens and self.draft is None:
            warn("draft_tokens does nothing without a draft")

    @property
    def constraints(self) -> dict[str, Any]:
        given = {name: getattr(self, name) for name in ("json_schema", "regex", "grammar")}
        return {name: value for name, value in given.items() if value is not None}

    @property
    def shown_tools(self) -> list[dict[str, Any]] | None:
        return None if self.tool_choice == "none" else self.tools

    @property
    def forced_tools(self) -> list[str]:
        """The names of those of which the reply must call one."""
        names = [tool["function"]["name"] for tool in self.tools or ()]
        if isinstance(self.tool_choice, str):
            return names * (self.tool_choice == "required")
        return [name for name in names if name == self.tool_choice["function"]["name"]]

    @property
    def has_penalties(self) -> bool:
        return (self.repetition_penalty, self.frequency_penalty, self.presence_penalty) != (1, 0, 0)

    @property
    def is_guided(self) -> bool:
        return self.guidance_scale != 1

    @property
    def target_threads(self) -> Threads:
        return Threads(self.threads, _or_else(self.threads_batch, self.threads))

    @property
    def draft_threads(self) -> Threads:
        decode = _or_else(self.threads_draft, self.threads)
        return Threads(decode, _or_else(self.threads_batch_draft, decode))


def of_engine(given: Mapping[str, Any]) -> dict[str, Any]:
    """Those that `Engine` takes."""
    names = {name for name, setting in declared(Settings).items() if setting.group == _OF_ENGINE}
    return {name: value for name, value in given.items() if name in names}


def warn(message: str) -> None:
    """At the line that called the engine."""
    frames = traceback.walk_stack(inspect.currentframe())
    modules = (frame.f_globals.get("__name__", "") for frame, _ in frames)
    own = itertools.takewhile(lambda module: module.startswith(str(__package__)), modules)
    warnings.warn(message, stacklevel=len(list(own)) + 1)
