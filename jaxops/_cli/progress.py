"""A progress bar on stderr, if that is a terminal."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

_PATIENCE_SECONDS = 0.5  # Work that ends sooner is spared the import of `rich`.


@contextlib.contextmanager
def bar(title: str) -> Iterator[Callable[[float], None]]:
    """Gives a function that takes the fraction done."""
    due = time.monotonic() + _PATIENCE_SECONDS
    display = None

    def show(fraction: float) -> None:
        nonlocal display
        # Not before the first call: a download draws its own bars.
        if display is None and time.monotonic() >= due and sys.stderr.isatty():
            display = _started(title)
        if display is not None:
            display.update(display.task_ids[0], completed=fraction)

    try:
        yield show
    finally:
        if display is not None and display.live.is_started:
            display.stop()


def _started(title: str) -> Any:
    from rich.console import Console
    from rich.progress import Progress

    display = Progress(console=Console(stderr=True), transient=True)
    display.add_task(title, total=1.0)
    if display.console.is_interactive:
        display.start()
        display.console.show_cursor()  # A signal would leave it hidden.
    return display
