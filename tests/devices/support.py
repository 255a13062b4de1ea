import re

import jax
import numpy as np
from jax.sharding import AxisType


def make_mesh(kind=AxisType.Explicit, **sizes):
    devices = jax.devices("cpu")[: np.prod(list(sizes.values()))]
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), (kind,) * len(sizes), devices=devices)


def collectives(program):
    """Each collective of a compiled program, with the shape of its result."""
    pattern = r"\[([\d,]*)\]\S* (all-gather|all-reduce|all-to-all|collective-permute)(?:-start)?\("
    found = re.findall(pattern, program.as_text())
    return [(name, tuple(map(int, re.findall(r"\d+", shape)))) for shape, name in found]
