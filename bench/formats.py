"""Prints each format's size, perplexity and speed, which docs/performance.md draws on."""

import argparse
import dataclasses
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

import jaxops
from bench import timing
from bench.case import OURS
from bench.models.work import TEXT
from bench.suites import linear
from jaxops._cli import text_file
from jaxops._models import perplexity
from jaxops._quant.formats import FORMATS

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DENSE = "bfloat16"
HEADER = """\
| Format | Block | Bits per weight | Perplexity | Change | 1 row, ms | 512 rows, ms |
|---|--:|--:|--:|--:|--:|--:|"""


def bits(kind: str) -> float:
    return 16 if kind == DENSE else 8 * FORMATS[kind].block_bytes / FORMATS[kind].block_size


def rounded(model: Any, kind: str) -> Any:
    """The model with the values that `kind` keeps of each matrix in its layers.

    Its rows are 576 long, which no K format divides, so blocks run on from one row to the next.
    """

    @jax.jit
    def round_trip(x: jax.Array) -> jax.Array:
        return jaxops.dequantize(jaxops.quantize(x.reshape(-1, 256), kind)).reshape(x.shape)

    def convert(x: jax.Array) -> jax.Array:
        return x.astype(jnp.float32) if kind == DENSE or x.ndim == 1 else round_trip(x)

    blocks = jax.tree.map(convert, model.weights.blocks)
    return dataclasses.replace(model, weights=model.weights._replace(blocks=blocks))


def score(model: Any, kind: str, text: str, chunks: int) -> float | None:
    if kind != DENSE and kind not in linear.QUANTIZED:
        return None
    return perplexity.measure(rounded(model, kind), text, max_chunks=chunks).perplexity


def milliseconds(kind: str, rounds: int) -> list[float]:
    cases = linear.case(kind, 1, 14336, 4096), linear.case(kind, 512, 2048, 2048)
    alone = (dataclasses.replace(x, contenders={OURS: x.contenders[OURS]}) for x in cases)
    return [1e3 * timing.measure(case, rounds).ours for case in alone]


def row(kind: str, found: float | None, baseline: float | None, times: list[float]) -> str:
    name, block = ("BF16", 1) if kind == DENSE else (kind.upper(), FORMATS[kind].block_size)
    quality = [f"{found:.2f}", f"{found / baseline - 1:+.1%}"] if found and baseline else ["", ""]
    cells = [name, str(block), f"{bits(kind):.2f}", *quality, *(f"{x:.2f}" for x in times)]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.formats", description=__doc__)
    parser.add_argument("-f", "--file", type=Path, help="the text; Python's own help by default")
    parser.add_argument("--chunks", type=int, default=4, help="chunks of 512 tokens to score")
    parser.add_argument("--rounds", type=int, default=5, help="timings of each product")
    arguments = parser.parse_args()
    model, text = jaxops.load(MODEL), text_file.read(arguments.file) if arguments.file else TEXT
    print(HEADER)
    baseline = None
    for kind in sorted([DENSE, *FORMATS], key=bits, reverse=True):
        found = score(model, kind, text, arguments.chunks)
        baseline = baseline or found
        print(row(kind, found, baseline, milliseconds(kind, arguments.rounds)), flush=True)


if __name__ == "__main__":
    main()
