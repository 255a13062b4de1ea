"""A report of what is installed and what will run."""

from typing import Any

import jax
import jaxlib

from jaxops._core import native, options, records
from jaxops._core.op import Op
from jaxops._core.records import VERSION

_ADVICE = "run jaxops.tune() or `jaxops tune` once: until then the {} runs only plain JAX"


def info() -> dict[str, Any]:
    """Describes this installation. It starts JAX's backends, to test the kernels on them.

    Returns:
        A dict with "versions"; the CPU instruction set in use, "isa", and all that this CPU can
        run, "isas"; the "threads" of a CPU kernel; the forced "implementation", if any; each
        platform's "kernels"; the "defaults" among those, which run unasked (on a GPU, where `tune`
        saw them win), while the others need `implementation="native"`; under "missing", the reason
        for each platform that has none; and "advice" if a GPU is worth tuning, or else None.
    """
    chosen = options.current()
    isas = native.isas()
    backends = {platform: native.backend(platform) for platform in native.PLATFORMS}
    untuned = " and the ".join(card.model for card in records.untuned())
    return {
        "versions": {"jaxops": VERSION, "jax": jax.__version__, "jaxlib": jaxlib.__version__},
        "implementation": chosen.implementation,
        "isa": chosen.isa or next(iter(isas), None),
        "isas": isas,
        "threads": chosen.threads or native.available_cpus(),
        "kernels": {platform: sorted(backend.kernels) for platform, backend in backends.items()},
        "defaults": {
            platform: [n for n in sorted(b.kernels) if _is_default(n, platform)]
            for platform, b in backends.items()
        },
        "missing": {
            platform: backend.problem for platform, backend in backends.items() if backend.problem
        },
        "advice": _ADVICE.format(untuned) if untuned else None,
    }


def _is_default(op: str, platform: str) -> bool:
    needs_tuning = Op.declared[op].kernel(platform).kind is not None
    return not needs_tuning or records.current().has_winner(platform, op, "native")
