"""Writes a model's reply to a prompt."""

import argparse
import dataclasses
import io
import json
import re
import secrets
import sys
from typing import Any

import jaxops
from jaxops._cli import loading

# Flags that are settings of `jaxops.generate` under another name: (spellings, type, help).
_PLAIN_FLAGS = {
    "temperature": (["--temp", "--temperature"], float, "0, the default, is greedy"),
    "top_k": (["--top-k"], int, "keep the likeliest N tokens (default: 0, all)"),
    "typical_p": (
        ["--typical", "--typical-p"],
        float,
        "locally typical sampling (default: 1, off)",
    ),
    "top_p": (["--top-p"], float, "keep this much of the probability (default: 1, all)"),
    "min_p": (["--min-p"], float, "drop tokens below this share of the likeliest (default: 0)"),
    "threads": (["-t", "--threads"], int, "for decoding; 0 or less means every available CPU"),
    "threads_batch": (["-tb", "--threads-batch"], int, "for reading the prompt (default: -t)"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-p", "--prompt", required=True, metavar="TEXT", help="the user's message")
    add("--raw", action="store_true", help="continue the prompt, without the chat template")
    add("--json", action="store_true", help="print the completion as one JSON object")
    loading.add_arguments(parser)

    add = parser.add_argument_group("length").add_argument
    add(
        "-n",
        "--n-predict",
        type=int,
        default=256,
        metavar="N",
        help="most new tokens; -1: no limit",
    )
    add("-c", "--ctx-size", type=int, default=0, metavar="N", help="context size; 0: the model's")
    add("-r", "--stop", action="append", default=[], metavar="TEXT", help="end here; repeatable")
    add("--ignore-eos", action="store_true", help="ban the model's end tokens")

    add = parser.add_argument_group("sampling and speed").add_argument
    for name, (spellings, kind, summary) in _PLAIN_FLAGS.items():
        add(*spellings, dest=name, type=kind, metavar="N" if kind is int else "X", help=summary)
    add("--temp-last", action="store_true", help="apply the temperature after the filters")
    add("-s", "--seed", type=int, default=0, metavar="N", help="default: 0; -1 picks one at random")
    add(
        "-l",
        "--logit-bias",
        type=_logit_bias,
        action="append",
        default=[],
        metavar="ID+X",
        help="such as 198+1.5 or 198-inf; repeatable",
    )
    add("-ctk", "--cache-type-k", metavar="TYPE", help="f16 (the default), bf16, f32 or q8_0")
    add("-ctv", "--cache-type-v", metavar="TYPE", help="the same: keys and values share one type")


def _logit_bias(text: str) -> tuple[int, float]:
    match = re.fullmatch(r"(\d+)([-+](?:inf|(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?))", text, re.I)
    if not match:
        raise argparse.ArgumentTypeError(f"expected the like of 198+1.5 or 198-inf, got {text!r}")
    return int(match[1]), float(match[2])


def _settings(arguments: argparse.Namespace) -> dict[str, Any]:
    given = {name: value for name in _PLAIN_FLAGS if (value := vars(arguments)[name]) is not None}
    return given | {
        "max_new_tokens": sys.maxsize if arguments.n_predict == -1 else arguments.n_predict,
        "context_size": arguments.ctx_size or None,
        "stop": arguments.stop,
        "ignore_eos": arguments.ignore_eos,
        "temperature_last": arguments.temp_last,
        "seed": secrets.randbits(64) if arguments.seed == -1 else arguments.seed,
        "logit_bias": dict(arguments.logit_bias),
        "cache_dtype": loading.cache_type(arguments),
    }


def run(arguments: argparse.Namespace) -> None:
    from jaxops._generation.settings import Settings  # `jaxops info` runs without the extra.

    settings = _settings(arguments)
    Settings(**settings)  # Refuses a bad setting before the wait for the model.
    model = loading.load(arguments)
    if model.tokenizer is None:
        raise ValueError(f"{arguments.model} has no tokenizer.json")
    chat = not arguments.raw and model.tokenizer.template is not None
    if not chat and not arguments.raw:
        print("The model has no chat template, so it continues the prompt.", file=sys.stderr)

    if arguments.json:
        completion = jaxops.generate(model, arguments.prompt, chat=chat, **settings)
        print(json.dumps(dataclasses.asdict(completion)), flush=True)
    else:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")  # Not every terminal has every character.
        pieces = jaxops.stream(model, arguments.prompt, chat=chat, **settings)
        for piece in pieces:
            print(piece, end="", flush=True)
        print(flush=True)
        completion = pieces.completion
    print(_speed(completion.stats), file=sys.stderr)


def _speed(stats: dict[str, float]) -> str:
    def phase(name: str) -> str:
        tokens, seconds = stats[f"{name}_tokens"], stats[f"{name}_seconds"]
        return f"{name}: {tokens} tokens" + (
            f", {tokens / seconds:.1f} tokens/s" if seconds else ""
        )

    return f"{phase('prompt')}; {phase('decode')}"
