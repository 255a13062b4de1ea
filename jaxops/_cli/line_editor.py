"""Takes the messages that are typed on a terminal."""

import contextlib
from collections.abc import Iterator

from prompt_toolkit import PromptSession
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output
from prompt_toolkit.output.vt100 import Vt100_Output

_KEYS = KeyBindings()


@_KEYS.add("escape", "enter")
def _break_line(event: KeyPressEvent) -> None:
    event.current_buffer.newline(copy_margin=False)


def messages() -> Iterator[str]:
    """Until Ctrl-D. Ctrl-C clears what has been typed; only with nothing to clear is it raised."""
    screen = create_output(always_prefer_tty=True)  # stdout may be a file that keeps the replies.
    if isinstance(screen, Vt100_Output):
        screen.enable_cpr = False  # Only menus need the cursor's place, and not all terminals tell.
    session: PromptSession[str] = PromptSession(
        "> ", output=screen, key_bindings=_KEYS, enable_suspend=True
    )
    with contextlib.suppress(EOFError):
        while True:
            try:
                yield session.prompt()
            except KeyboardInterrupt:
                if not session.default_buffer.text:
                    raise
