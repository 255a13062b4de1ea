"""The user's choice of implementation, threads and instruction set."""

import contextlib
import dataclasses
import functools
import operator
import os
from collections.abc import Iterator

import jax

from jaxops._core import native

IMPLEMENTATIONS = ("xla", "native")
MAX_THREADS = 1024


@dataclasses.dataclass(frozen=True)
class Options:
    """None leaves the choice to jaxops; so does a thread count of 0."""

    implementation: str | None = None
    threads: int = 0
    isa: str | None = None

    def updated(
        self, implementation: str | None, threads: int | None, isa: str | None
    ) -> "Options":
        """These options, with each setting that is not None checked and replaced."""
        if implementation not in (None, *IMPLEMENTATIONS):
            raise ValueError(f"implementation must be 'xla' or 'native', got {implementation!r}")
        if threads is not None and operator.index(threads) > MAX_THREADS:
            raise ValueError(f"threads must be at most {MAX_THREADS}, got {threads}")
        if isa is not None and isa not in native.isas():
            raise ValueError(f"isa must be one that this CPU runs {native.isas()}, got {isa!r}")
        return Options(
            implementation or self.implementation,
            self.threads if threads is None else max(int(threads), 0),
            isa or self.isa,
        )


# Thread-local, and part of jit's cache key.
_chosen = jax.make_user_context(None)


@functools.cache
def _from_environment() -> Options:
    implementation, threads, isa = (
        os.environ.get(f"JAXOPS_{name}") or None for name in ("IMPLEMENTATION", "THREADS", "ISA")
    )
    try:
        return Options().updated(implementation, int(threads) if threads else None, isa)
    except ValueError as error:
        raise ValueError(
            f"bad JAXOPS_IMPLEMENTATION, JAXOPS_THREADS or JAXOPS_ISA: {error}"
        ) from None


def current() -> Options:
    return _chosen.value or _from_environment()


def exactly(chosen: Options) -> contextlib.AbstractContextManager[None]:
    """These options, with no trace of the enclosing ones."""
    return _chosen(chosen)


@contextlib.contextmanager
def options(
    *, implementation: str | None = None, threads: int | None = None, isa: str | None = None
) -> Iterator[None]:
    """Sets how the ops called or traced inside the `with` block run, on this Python thread.

    A setting left out keeps its value from the enclosing block, or else from
    `JAXOPS_IMPLEMENTATION`, `JAXOPS_THREADS` or `JAXOPS_ISA`. Jitted functions retrace when the
    options change.

    Args:
        implementation: "xla" for plain JAX, or "native" for the kernels. Under "native", an op
            with no kernel for the platform still runs on "xla".
        threads: The most threads that one CPU kernel uses; 0 or less means every available CPU.
        isa: The CPU instruction set, one of `info()["isas"]`.
    """
    with _chosen(current().updated(implementation, threads, isa)):
        yield
