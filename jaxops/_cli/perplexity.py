"""Measures a model's perplexity on a text, as llama-perplexity does."""

import argparse
import dataclasses
import json
from pathlib import Path

import jaxops
from jaxops._cli import loading, progress, prompt_text, setting_flags
from jaxops._engine.settings import Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-f", "--file", required=True, action="append", type=Path, help="the text; - is stdin")
    add("-c", "--ctx-size", type=int, default=512, metavar="N", help="tokens in a chunk (512)")
    add("--chunks", type=int, default=-1, metavar="N", help="stop after N chunks; -1: read all")
    add("--json", action="store_true", help="print one JSON object")
    loading.add_arguments(parser)
    setting_flags.add_arguments(parser, "cache_dtype", "threads")


def run(arguments: argparse.Namespace) -> None:
    from jaxops._models import perplexity

    if arguments.chunks < 1 and arguments.chunks != -1:
        raise ValueError(f"--chunks must be at least 1, or -1; got {arguments.chunks}")
    if arguments.ctx_size < 1:
        raise ValueError(f"-c must be the number of tokens in a chunk, got {arguments.ctx_size}")
    chosen = Settings(context_size=arguments.ctx_size, **setting_flags.read(arguments))
    text = prompt_text.join(arguments.file)
    with jaxops.options(threads=chosen.threads):
        model = loading.load(arguments)
        with progress.bar("Scoring") as show:
            result = perplexity.measure(
                model,
                text,
                context_size=arguments.ctx_size,
                max_chunks=None if arguments.chunks == -1 else arguments.chunks,
                cache_dtype=chosen.cache_dtype,
                progress=show,
            )
    if arguments.json:
        print(json.dumps(dataclasses.asdict(result)))
    else:
        print(
            f"perplexity: {result.perplexity:.4f} +/- {result.standard_error:.4f} "
            f"({result.tokens} tokens scored, in {result.chunks} chunks)"
        )
