"""A low-rank adapter, as users hold it."""

import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core import checks
from jaxops._core.op import public
from jaxops._files import locating
from jaxops._models.adapters import modules, peft
from jaxops._models.adapters.modules import Module
from jaxops._models.decoder import Config
from jaxops._models.pytrees import pytree, static

if TYPE_CHECKING:
    from jaxops._models.model import Model


@pytree
class LoRA:
    """Adds `alpha / rank * B @ A` to some of a model's matrices. Its only leaves are A and B.

    Attributes:
        weights: By PEFT's name for each matrix [out, in], its "A" [rank, in] and "B" [out, rank].
        alphas: Pairs of such a name and its alpha.
        rslora: Whether alpha is divided by the square root of the rank instead.
    """

    weights: dict[str, dict[str, Array]]
    alphas: tuple[tuple[str, float], ...] = static()
    rslora: bool = static()

    def __repr__(self) -> str:
        return f"LoRA({len(self.alphas)} matrices)"

    @classmethod
    @public
    def create(
        cls,
        rng: Array,
        model: "Model",
        rank: int = 8,
        alpha: float = 16,
        targets: str | Iterable[str] = ("q_proj", "v_proj"),
        *,
        rslora: bool = False,
    ) -> "LoRA":
        """A float32 adapter that changes nothing yet: A is drawn as PEFT draws it, and B is zero.

        Args:
            targets: Endings of PEFT's names, such as "q_proj" or "layers.0.mlp.up_proj"; a regular
                expression for whole names; or "all-linear", which leaves out the head and any
                routed experts.
        """
        op = "LoRA.create"
        rank, alpha = checks.static_int(op, "rank", rank), checks.static_float(op, "alpha", alpha)
        if rank < 1 or not 0 < alpha < math.inf:
            raise ValueError(f"{op}: rank and alpha must be positive, got {rank} and {alpha}")
        chosen = _chosen(model.config, targets)
        weights = {}
        for module, key in zip(chosen, jax.random.split(rng, len(chosen)), strict=True):
            out, width = module.parameter.shape
            a = jax.random.uniform(key, (rank, width), jnp.float32, -(width**-0.5), width**-0.5)
            weights[module.name] = {"A": a, "B": jnp.zeros((out, rank), jnp.float32)}
        return cls(weights, tuple((name, alpha) for name in sorted(weights)), bool(rslora))

    @classmethod
    def load(
        cls, source: str | os.PathLike[str], model: "Model", *, revision: str | None = None
    ) -> "LoRA":
        """Reads PEFT's files for `model`, from a folder or a hub id, as float32.

        Raises:
            FileNotFoundError: The adapter, or a file of it, is missing.
            ValueError: It is damaged, is for another model, or has a setting that is not supported.
        """
        return read(locating.adapter(source, revision), model.config)

    def save(self, folder: str | os.PathLike[str], *, base_model: str | None = None) -> None:
        """Writes PEFT's two files, in the place of an earlier adapter's. Other files stay.

        Args:
            base_model: The hub id or folder that PEFT's `AutoPeftModel` and vLLM load it onto.
        """
        weights = jax.tree.map(np.asarray, self.weights)
        path = Path(os.path.expanduser(folder))
        peft.write(path, weights, dict(self.alphas), self.rslora, base_model)


def read(folder: Path, config: Config) -> LoRA:
    weights, alphas, rslora = peft.read(folder, config)
    return LoRA(jax.device_put(weights), tuple(sorted(alphas.items())), rslora)


def _chosen(config: Config, targets: str | Iterable[str]) -> list[Module]:
    every, chosen = modules.every(config), set()
    listed = [targets] if isinstance(targets, str) else list(targets)
    for target in listed or [""]:
        found = {x for x in every if x.is_among([target])}
        if isinstance(targets, str):
            found |= {x for x in every if x.is_among(target)}
        if not found:
            raise ValueError(
                f"LoRA.create: the target {target!r:.80} names nothing that an adapter can change; "
                + modules.hint(config)
            )
        chosen |= found
    return [module for module in every if module in chosen]


def check(lora: LoRA, config: Config) -> None:
    if not isinstance(lora, LoRA):
        raise TypeError(f"with_adapter: lora must be a LoRA, got {type(lora).__name__}")
    for name, pair in lora.weights.items():
        out, width = modules.find(config, name).parameter.shape
        checks.shape("with_adapter", f"A of {name}", pair["A"].shape, "rank", width)
        checks.shape("with_adapter", f"B of {name}", pair["B"].shape, out, pair["A"].shape[0])


def factors(lora: LoRA, config: Config) -> Iterator[tuple[Module, Any, Any]]:
    """Float32 a and b for each module, whose product is its change in the model's own order."""
    for name, alpha in lora.alphas:
        a, b = (lora.weights[name][x].astype(np.float32) for x in "AB")
        module = modules.find(config, name)
        if module.order:
            axis, indices = module.order
            a, b = (a[:, indices], b) if axis == -1 else (a, b[indices])
        yield module, a, b * np.float32(alpha / len(a) ** (0.5 if lora.rslora else 1))
