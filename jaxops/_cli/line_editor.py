"""Takes the messages that are typed on a terminal."""

import contextlib
import itertools
from collections.abc import Collection, Iterator

from prompt_toolkit import PromptSession
from prompt_toolkit.enums import DEFAULT_BUFFER
from prompt_toolkit.filters import has_focus
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output
from prompt_toolkit.output.vt100 import Vt100_Output

_KEYS_AHEAD = 256  # Looking at all would make a long paste quadratic.


def _keys(commands: Collection[str]) -> KeyBindings:
    keys = KeyBindings()

    @keys.add("escape", "enter")
    def break_line(event: KeyPressEvent) -> None:
        event.current_buffer.newline(copy_margin=False)

    @keys.add("tab")
    def insert_tab(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\t")

    @keys.add("enter", filter=has_focus(DEFAULT_BUFFER))
    def send_unless_pasted(event: KeyPressEvent) -> None:
        """A terminal marks no paste made during a reply. There, more text is already waiting."""
        waiting = event.key_processor.input_queue
        waiting.extend(event.app.input.read_keys())
        ahead = "".join(key.data for key in itertools.islice(waiting, _KEYS_AHEAD))
        following = ahead.lstrip().splitlines()
        lines = {event.current_buffer.text.strip(), *following[:1]}
        if following and following[0][0].isprintable() and lines.isdisjoint(commands):
            break_line(event)
        else:
            event.current_buffer.validate_and_handle()

    return keys


def messages(commands: Collection[str]) -> Iterator[str]:
    """Until Ctrl-D. Ctrl-C clears what has been typed; only with nothing to clear is it raised."""
    screen = create_output(always_prefer_tty=True)  # stdout may be a file that keeps the replies.
    if isinstance(screen, Vt100_Output):
        screen.enable_cpr = False  # Only menus need the cursor's place, and not all terminals tell.
    session: PromptSession[str] = PromptSession(
        "> ", output=screen, key_bindings=_keys(commands), enable_suspend=True
    )
    with contextlib.suppress(EOFError):
        while True:
            try:
                yield session.prompt()
            except KeyboardInterrupt:
                if not session.default_buffer.text:
                    raise
