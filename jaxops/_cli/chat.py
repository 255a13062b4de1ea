"""Talks with a model: each line of input is a message."""

import argparse
import contextlib
import signal
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from jaxops._cli import generate, output, prompt_text, text_file

if TYPE_CHECKING:
    from jaxops._engine.conversation import Conversation

_EXITS, _CLEAR = ("/exit", "/quit"), "/clear"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    generate.add_shared_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    from jaxops._engine.conversation import Conversation

    system = prompt_text.join(arguments.system, arguments.escape)
    model, settings = generate.prepare(arguments)
    if model.tokenizer and model.tokenizer.template is None:
        raise ValueError(f"{arguments.model} has no chat template")
    conversation = Conversation(model, system, **settings)
    is_typed, reasoning = sys.stdin.isatty(), output.Reasoning()
    for message in filter(None, _typed_messages() if is_typed else text_file.stdin_lines()):
        if message.strip() in _EXITS:
            return
        if message.strip() == _CLEAR:
            conversation.clear()
            continue
        try:
            text = prompt_text.join([message], arguments.escape)
            pieces = reasoning.before(conversation.reply_to(text, reasoning.show))
        except ValueError as error:
            if not is_typed:
                raise
            output.report(error)
            continue
        if count := conversation.dropped_turns:
            turns = "turn was" if count == 1 else f"{count} turns were"
            output.note(f"The context (-c) is full, so the oldest {turns} dropped.")
        # Someone who types may stop a reply before it begins, and still has a chat to lose.
        with _stopped_by_ctrl_c(conversation, lambda: is_typed or conversation.has_text):
            output.show_reply(pieces)
        assert conversation.completion
        output.show_ending(conversation.completion, model, settings)


def _typed_messages() -> Iterator[str]:
    from jaxops._cli import line_editor  # Slow to import, and only a terminal needs it.

    output.note("Alt-Enter adds a line, Ctrl-C stops a reply, and /exit or Ctrl-D ends the chat.")
    return line_editor.messages(commands=[*_EXITS, _CLEAR])


@contextlib.contextmanager
def _stopped_by_ctrl_c(
    conversation: "Conversation", may_stop: Callable[[], bool]
) -> Iterator[None]:
    """The first Ctrl-C lets the running program end, which has the cache. A second ends all."""
    previous = signal.getsignal(signal.SIGINT)

    def stop(number: int, _: object) -> None:
        signal.signal(number, previous)
        if may_stop():
            conversation.interrupt()
        else:
            signal.raise_signal(number)

    if previous != signal.SIG_IGN:
        signal.signal(signal.SIGINT, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
