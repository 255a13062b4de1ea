"""Writes a model as a GGUF file that llama.cpp runs too."""

import argparse
import collections
import math
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from jaxops import _process
from jaxops._cli import progress

if TYPE_CHECKING:
    from jaxops._models.saving import Written


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a hub id, a folder or a GGUF file")
    parser.add_argument("output", metavar="OUT.gguf", type=Path, help="the file to write")
    parser.add_argument("mix", metavar="TYPE", help="such as q4_k_m, q8_0, iq4_xs or f16")


def run(arguments: argparse.Namespace) -> None:
    from jaxops._models import saving

    with _process.tidy_when_killed(), progress.bar("Quantising") as show:
        written = saving.save_gguf(arguments.model, arguments.output, arguments.mix, show)
    print(*_summary(written, arguments.output), sep="\n")


def _summary(written: "Written", path: Path) -> Iterator[str]:
    tensors = written.tensors.values()
    size, weights = sum(x.nbytes for x in tensors), sum(math.prod(x.shape) for x in tensors)
    yield (
        f"{path}: {size / 2**20:.1f} MiB of weights, from {written.old_bytes / 2**20:.1f} MiB; "
        f"{8 * size / weights:.2f} bits per weight"
    )
    for kind, count in collections.Counter(x.kind for x in tensors).most_common():
        part = sum(x.nbytes for x in tensors if x.kind == kind)
        yield f"  {kind.upper():<7}{count:>5} tensors {part / 2**20:>9.1f} MiB"
    fallbacks = collections.Counter(
        (choice, written.tensors[name].width)
        for name, choice in written.choices.items()
        if choice.kind != choice.wanted
    )
    for ((wanted, kind), width), count in fallbacks.most_common():
        yield (
            f"{count} of {len(written.choices)} matrices fell back from {wanted.upper()} to "
            f"{kind.upper()}: their rows of {width} do not divide into its blocks"
        )
