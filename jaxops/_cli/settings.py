"""The flags of `generate` and `chat` that are settings of `jaxops.generate`."""

import argparse
import re
import secrets
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jaxops._cli import texts

DEFAULT_NEW_TOKENS = 256
_KEY_TYPE, _VALUE_TYPE = "-ctk --cache-type-k", "-ctv --cache-type-v"


class _Flag(NamedTuple):
    spellings: str
    setting: str
    parse: Callable[[str], Any] | None  # None for a switch.
    help: str
    special: Mapping[int, Callable[[], Any]] | None = None  # Values that stand for others.
    repeats: bool = False


def _logit_bias(flag: str) -> tuple[int, float]:
    match = re.fullmatch(r"(\d+)([-+](?:inf|(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?))", flag, re.I)
    if not match:
        raise argparse.ArgumentTypeError(f"expected the like of 198+1.5 or 198-inf, got {flag!r}")
    return int(match[1]), float(match[2])


# fmt: off
_GROUPS = {
    "length": [
        _Flag("-n --predict --n-predict", "max_new_tokens", int,
              f"most new tokens (default: {DEFAULT_NEW_TOKENS}; -1: any)",
              special=dict.fromkeys([-1, -2], lambda: sys.maxsize)),
        _Flag("-c --ctx-size", "context_size", int, "context size (default: 0, the model's)",
              special={0: lambda: None}),
        _Flag("-r --reverse-prompt --stop", "stop", str,
              "end the reply before this text; repeatable", repeats=True),
        _Flag("--ignore-eos", "ignore_eos", None, "ban the model's end tokens"),
    ],
    "sampling": [
        _Flag("-s --seed", "seed", int, "default: 0; -1 picks one at random",
              special=dict.fromkeys([-1, 2**32 - 1], lambda: secrets.randbits(64))),
        _Flag("--temp --temperature", "temperature", float, "0, the default, is greedy"),
        _Flag("--top-k", "top_k", int, "keep the likeliest N tokens (default: 0, all)",
              special={-1: lambda: 0}),
        _Flag("--typical --typical-p", "typical_p", float, "typical sampling (default: 1, off)"),
        _Flag("--top-p", "top_p", float, "keep this much of the probability (default: 1, all)"),
        _Flag("--min-p", "min_p", float, "drop tokens below this share of the best (default: 0)"),
        _Flag("--temp-last", "temperature_last", None, "apply the temperature after the filters"),
        _Flag("--repeat-penalty", "repetition_penalty", float, "default: 1, off"),
        _Flag("--frequency-penalty", "frequency_penalty", float, "default: 0, off"),
        _Flag("--presence-penalty", "presence_penalty", float, "default: 0, off"),
        _Flag("--repeat-last-n", "penalty_window", int,
              "penalise the last N tokens, of the prompt too; -1: all",
              special={-1: lambda: sys.maxsize}),
        _Flag("--mirostat", "mirostat", int, "its version, 1 or 2; needs --temp (default: 0, off)"),
        _Flag("--mirostat-ent", "tau", float, "its target surprise, in bits (default: 5)"),
        _Flag("--mirostat-lr", "eta", float, "its learning rate (default: 0.1)"),
        _Flag("-l --logit-bias", "logit_bias", _logit_bias, "198+1.5 or 198-inf, say; repeatable",
              repeats=True),
        _Flag("--cfg-scale", "guidance_scale", float, "strength of guidance (default: 1, off)"),
        _Flag("--cfg-negative-prompt", "negative_prompt", str, "what guidance steers away from"),
        _Flag("--cfg-negative-prompt-file", "negative_prompt", Path, "or a file that holds it"),
    ],
    "speed and memory": [
        _Flag("--draft-max --draft --draft-n --spec-draft-n-max", "draft_tokens", int,
              "tokens to draft at a time (default: as many as pay)"),
        _Flag("-t --threads", "threads", int, "for decoding; 0 or less: every available CPU"),
        _Flag("-tb --threads-batch", "threads_batch", int, "for prompts and drafts (default: -t)"),
        _Flag("-td --threads-draft --spec-draft-threads", "threads_draft", int,
              "the draft model's -t (default: -t)"),
        _Flag("-tbd --threads-batch-draft --spec-draft-threads-batch", "threads_batch_draft", int,
              "its -tb (default: -td)"),
        _Flag(_KEY_TYPE, "cache_dtype", str, "f16 (the default), bf16, f32 or q8_0"),
        _Flag(_VALUE_TYPE, "cache_dtype", str, "must be the same as -ctk"),
    ],
}
# fmt: on
_METAVARS = {int: "N", float: "X", _logit_bias: "ID+X", Path: "FILE"}


def add_arguments(parser: argparse.ArgumentParser, only: str | None = None) -> None:
    """Every flag, or `only` those of one setting."""
    for title, flags in _GROUPS.items():
        group = parser.add_argument_group(title)
        for flag in (flag for flag in flags if only in (None, flag.setting)):
            form: dict[str, Any] = {"action": "store_const", "const": True}
            if flag.parse:
                action = "append" if flag.repeats else "store"
                metavar = _METAVARS.get(flag.parse, "TEXT")
                form = {"action": action, "type": flag.parse, "metavar": metavar}
            group.add_argument(*flag.spellings.split(), dest=flag.spellings, help=flag.help, **form)


def read(arguments: argparse.Namespace) -> dict[str, Any]:
    """The settings that were given. A bad one is refused here, before the wait for the model."""
    from jaxops._generation.settings import Settings  # `jaxops info` runs without the extra.

    _check_cache_types(arguments)
    settings: dict[str, Any] = {}
    names: dict[str, str] = {}
    for flag in (flag for flags in _GROUPS.values() for flag in flags):
        value, name = vars(arguments).get(flag.spellings), flag.spellings.split()[0]
        if value is None:
            continue
        value = _meaning(flag, value, escape=vars(arguments).get("escape", False))
        if settings.setdefault(flag.setting, value) not in [value]:
            raise ValueError(f"{names[flag.setting]} and {name} must be the same")
        names[flag.setting] = name
        try:
            Settings(**{flag.setting: value})
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
    return settings


def _meaning(flag: _Flag, value: Any, escape: bool) -> Any:
    if flag.special and value in flag.special:
        return flag.special[value]()
    if flag.setting == "logit_bias":
        biases: dict[int, float] = {}
        for token, bias in value:
            biases[token] = biases.get(token, 0) + bias
        return biases
    if flag.setting == "stop":
        return [texts.join([stop], escape) for stop in value]
    if flag.setting == "negative_prompt":
        return texts.join([value], escape, keep_ending=True)
    return value


def _check_cache_types(arguments: argparse.Namespace) -> None:
    """In llama.cpp, each of the two flags leaves the other half of the cache in f16."""
    keys, values = (vars(arguments)[flag] or "f16" for flag in (_KEY_TYPE, _VALUE_TYPE))
    if keys != values:
        raise ValueError(
            f"-ctk and -ctv must be the same, since keys and values share a type; "
            f"got -ctk {keys} and -ctv {values} (the default of each is f16)"
        )
