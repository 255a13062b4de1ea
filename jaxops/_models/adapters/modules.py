"""The matrices that an adapter can change, as PEFT sees them."""

import dataclasses
import functools
import re
from collections.abc import Sequence

import jax
import numpy as np

from jaxops._models import families
from jaxops._models.decoder import Config
from jaxops._models.huggingface import names
from jaxops._models.parameters import Parameter

ALL_LINEAR = "all-linear"


@dataclasses.dataclass(frozen=True, eq=False)
class Module:
    """One of transformers' linear layers.

    Attributes:
        parameter: Its matrix, which is some `rows` of the `whole` that a model holds.
        order: As `Family.order` gives it.
        is_linear: Whether ALL_LINEAR stands for it.
    """

    name: str
    parameter: Parameter
    whole: Parameter
    rows: slice
    order: tuple[int, np.ndarray] | None
    is_linear: bool

    def is_among(self, targets: str | Sequence[str], name: str | None = None) -> bool:
        """By PEFT's rules: a text is a pattern for its whole `name`, and a list has endings."""
        if not isinstance(targets, str):
            return any(f".{name or self.name}".endswith(f".{x}") for x in targets)
        return self.is_linear if targets == ALL_LINEAR else matches(targets, name or self.name)


def matches(pattern: str, name: str) -> bool:
    try:
        return bool(re.fullmatch(pattern, name))
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"{pattern!r:.80} is no regular expression: {error}") from None


@functools.lru_cache(maxsize=8)
def by_spelling(config: Config) -> dict[str, Module]:
    """Tables of tokens, the head and the matrices of routed experts are not among them."""
    family, found = families.in_transformers(config), dict[str, Module]()
    for whole in filter(_is_map, jax.tree.leaves(config.declared)):
        first = 0
        for parameter, tensors in names.as_held(family, whole):
            spelled = [name.removesuffix(".weight") for name in tensors]
            name = re.sub(r"^model\b", config.module, spelled[-1])
            rows = slice(first, first := first + parameter.shape[0])
            is_linear = not whole.name.endswith(tuple(family.not_linear))
            module = Module(
                name, parameter, whole, rows, family.order(config, parameter), is_linear
            )
            found |= dict.fromkeys(names.with_prefixes(spelled), module)
    return found


def every(config: Config) -> list[Module]:
    return list(dict.fromkeys(by_spelling(config).values()))


def find(config: Config, name: str) -> Module:
    if name not in (known := by_spelling(config)):
        raise ValueError(
            f"the model has no {name!r:.200} that an adapter can change; {hint(config)}"
        )
    return known[name]


def hint(config: Config) -> str:
    endings = dict.fromkeys(module.name.rpartition(".")[2] for module in every(config))
    return f"in its {len(config.layers)} layers, those are {', '.join(endings)}"


def _is_map(whole: Parameter) -> bool:
    is_table = whole.name == "output.weight" or whole.name.endswith("token_embd.weight")
    return (
        len(whole.dims) == 2 and not is_table and not whole.is_filter and ".bias" not in whole.name
    )
