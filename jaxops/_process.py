"""The signals and standard streams of the `jaxops` command. The library touches neither.

It lies outside `_cli`, and needs only the standard library, so that it can act before JAX loads.
"""

import contextlib
import functools
import os
import shutil
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any, NoReturn

_temporary_paths: list[str] = []


def is_command() -> bool:
    """Whether Python was started as `jaxops` or as `python -m jaxops`."""
    program = os.path.basename("".join(sys.argv[:1]))
    if program == "-m":  # Until the module's package has been imported.
        program = sys.orig_argv[-len(sys.argv)].removeprefix("-m")
    return program == "jaxops"


@functools.cache
def take_over() -> None:
    """From here on, Ctrl-C ends the process, and a closed standard stream is /dev/null."""
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, _end)
    sys.addaudithook(_note_temporary_path)
    for name, mode in ("stdin", "r"), ("stdout", "w"), ("stderr", "w"):
        if getattr(sys, name) is None:
            # It gets the stream's descriptor, the lowest that is free, before a real file can.
            setattr(sys, name, open(os.devnull, mode, errors="replace"))  # noqa: SIM115


@contextlib.contextmanager
def tidy_when_killed() -> Iterator[None]:
    """Treats SIGTERM and SIGHUP as Ctrl-C, while there may be temporary files to remove."""
    is_main = threading.current_thread() is threading.main_thread()
    with contextlib.ExitStack() as stack:
        for number in signal.SIGTERM, signal.SIGHUP:
            if is_main and signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, _end)
                stack.callback(signal.signal, number, signal.SIG_DFL)
        yield


def _note_temporary_path(event: str, details: tuple[Any, ...]) -> None:
    """Python announces each file before it is made, so no signal can come in between."""
    if event in ("tempfile.mkdtemp", "tempfile.mkstemp"):
        _temporary_paths.append(details[0])
    elif event == "open" and details[1] == "w" and str(details[0]).endswith(".incomplete"):
        _temporary_paths.append(details[0])  # A download from the hub, which is never resumed.


def _end(number: int, _: object) -> NoReturn:
    """Raises nothing: imports and callbacks swallow exceptions, downloads would be waited for,
    and XLA crashes if Python shuts down while it compiles.
    """
    try:
        for path in _temporary_paths:
            with contextlib.suppress(OSError):
                (shutil.rmtree if os.path.isdir(path) else os.remove)(path)
        if os.isatty(2):
            os.write(2, b"\n")
    finally:
        os._exit(128 + number)
