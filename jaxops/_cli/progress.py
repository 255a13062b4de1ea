"""A progress bar on stderr, if that is a terminal."""

import contextlib
import sys
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def bar(title: str) -> Iterator[Callable[[float], None]]:
    """Gives a function that takes the fraction done."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    is_shown = sys.stderr.isatty() and console.is_interactive
    display = Progress(console=console, transient=True, disable=not is_shown)
    task = display.add_task(title, total=1.0)

    def show(fraction: float) -> None:
        # Not before: a download draws its own bars.
        if is_shown and not display.live.is_started:
            display.start()
            console.show_cursor()  # A signal would leave it hidden.
        display.update(task, completed=fraction)

    try:
        yield show
    finally:
        if display.live.is_started:
            display.stop()
