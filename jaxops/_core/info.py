"""A report of what is installed and what will run."""

from typing import Any

import jax
import jaxlib

from jaxops._core import native, options
from jaxops._core.op import Op

VERSION = "0.1.0"


def info() -> dict[str, Any]:
    """Describes this installation. It starts JAX's backends, to test the kernels on them.

    Returns:
        A dict with "versions"; the CPU instruction set in use, "isa", and all that this CPU can
        run, "isas"; the "threads" of a CPU kernel; the forced "implementation", if any; each
        platform's "kernels"; the "defaults" among those, which run unasked at the shapes where they
        were measured to win, while the others need `implementation="native"`; and under "missing",
        the reason for each platform that has none.
    """
    chosen = options.current()
    isas = native.isas()
    backends = {platform: native.backend(platform) for platform in native.PLATFORMS}
    return {
        "versions": {"jaxops": VERSION, "jax": jax.__version__, "jaxlib": jaxlib.__version__},
        "implementation": chosen.implementation,
        "isa": chosen.isa or next(iter(isas), None),
        "isas": isas,
        "threads": chosen.threads or native.available_cpus(),
        "kernels": {platform: sorted(backend.kernels) for platform, backend in backends.items()},
        "defaults": {
            platform: [n for n in sorted(b.kernels) if Op.declared[n].kernel(platform).preferred]
            for platform, b in backends.items()
        },
        "missing": {
            platform: backend.problem for platform, backend in backends.items() if backend.problem
        },
    }
