"""An op's value and all its gradients, from the loss `sum(op(inputs) * weights)`."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from bench.case import Run, import_torch, jax_run, to_torch
from bench.slots import Arrays


def _joined(gradients: Any) -> np.ndarray:
    return np.concatenate([np.ravel(gradient) for gradient in gradients])


def with_jax(
    op: Callable[..., Any], inputs: Arrays, weights: np.ndarray, implementation: str, note: str = ""
) -> Run:
    def loss(arrays: list[Any], weights: Any) -> Any:
        return (op(**dict(zip(inputs, arrays, strict=True))) * weights).sum()

    return jax_run(
        jax.value_and_grad(loss),
        list(inputs.values()),
        weights,
        implementation=implementation,
        answer=lambda result: _joined(result[1]),
        note=note,
    )


def with_torch(op: Callable[..., Any], inputs: Arrays, weights: np.ndarray, note: str = "") -> Run:
    torch, factors = import_torch(), to_torch(weights)
    tensors = [to_torch(x).requires_grad_() for x in inputs.values()]

    def call() -> Any:
        with torch.enable_grad():
            return torch.autograd.grad((op(*tensors) * factors).sum(), tensors)

    return Run(call, lambda gradients: _joined(x.numpy() for x in gradients), note=note)
