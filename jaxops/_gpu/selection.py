"""top_k and the sampling ops."""

import functools
import math
from typing import Any

from jax import Array

from jaxops._core import native
from jaxops._core.dispatch import Kernel
from jaxops._ops import guidance, sampling, speculative, top_k

_MAX_VOCABULARY = 1 << 27  # A row's weights are summed in 64-bit fixed point.


def _rows(x: Array, core_rank: int = 1) -> int:
    return math.prod(x.shape[:-core_rank])


def _top_k_scratch(platform: str, x: Array, k: int, sorted: bool, **_: Any) -> int:
    sizes = {"rows": _rows(x), "n": x.shape[-1], "itemsize": x.dtype.itemsize}
    return native.scratch_bytes(platform, "top_k", k=k, sorted=sorted, **sizes)


def _misfit(logits: Array, **_: Any) -> str | None:
    fits = logits.shape[-1] <= _MAX_VOCABULARY
    return None if fits else f"the vocabulary must be at most {_MAX_VOCABULARY}"


def _guidance_scratch(logits: Array, **_: Any) -> int:
    sizes = {"rows": _rows(logits), "vocabulary": logits.shape[-1]}
    return native.scratch_bytes("cuda", "apply_guidance", **sizes)


def _verification_scratch(target_logits: Array, **_: Any) -> int:
    places, vocabulary = target_logits.shape[-2:]
    sizes = {"rows": _rows(target_logits, 2), "drafts": places - 1, "vocabulary": vocabulary}
    return native.scratch_bytes("cuda", "speculative_verify", **sizes)


CUDA = {
    top_k._op: Kernel(misfit=top_k.misfit, scratch=functools.partial(_top_k_scratch, "cuda")),
    sampling._filter_op: Kernel(misfit=_misfit),
    sampling._sample_op: Kernel(misfit=_misfit, scratch=lambda logits, **_: 4 * logits.size),
    guidance._op: Kernel(misfit=_misfit, scratch=_guidance_scratch),
    speculative._op: Kernel(
        misfit=lambda target_logits, **_: _misfit(target_logits), scratch=_verification_scratch
    ),
}

ROCM = {
    top_k._op: Kernel(
        misfit=top_k.misfit, preferred=None, scratch=functools.partial(_top_k_scratch, "rocm")
    )
}
