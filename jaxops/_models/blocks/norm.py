"""The norm before a block. A family that has another kind overrides the last two methods."""

import dataclasses
from typing import Any

from jax import Array

import jaxops
from jaxops._models.parameters import ONE_PLUS, Fold, Parameter


@dataclasses.dataclass(frozen=True)
class RMSNorm:
    name: str
    eps: float
    adds_one: bool = False  # To its weight.

    @property
    def fold(self) -> Fold | None:
        return ONE_PLUS if self.adds_one else None

    def parameters(self, width: int) -> Any:
        return Parameter(f"{self.name}.weight", (width,), fold=self.fold)

    def __call__(self, weights: Any, x: Array) -> Array:
        return jaxops.rms_norm(x, weights, eps=self.eps)


@dataclasses.dataclass(frozen=True)
class NoNorm(RMSNorm):
    name: str = ""
    eps: float = 0.0

    def parameters(self, width: int) -> None:
        return None

    def __call__(self, weights: None, x: Array) -> Array:
        return x
