"""Talks with a model: each line of input is a message."""

import argparse
import contextlib
import signal
import sys
from collections.abc import Callable, Iterator

from jaxops._cli import generate, output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    generate.add_shared_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    from jaxops._generation.conversation import Conversation

    model, settings = generate.prepare(arguments)
    if model.tokenizer and model.tokenizer.template is None:
        raise ValueError(f"{arguments.model} has no chat template")
    conversation = Conversation(model, arguments.system_prompt, **settings)
    for message in _messages():
        with _on_ctrl_c(conversation.interrupt):
            output.show_reply(conversation.reply_to(message))
        assert conversation.completion
        output.show_speed(conversation.completion.stats, has_draft="draft" in settings)


def _messages() -> Iterator[str]:
    is_typed = sys.stdin.isatty() and sys.stdout.isatty()
    if is_typed:
        import readline  # noqa: F401  # Importing it gives `input` line editing and history.

        print("Ctrl-C stops a reply, and Ctrl-D ends the chat.", file=sys.stderr)
    with contextlib.suppress(EOFError):
        while True:
            line = input("> " if is_typed else "")
            if message := line.removeprefix("\N{BYTE ORDER MARK}").removesuffix("\r"):
                yield message


@contextlib.contextmanager
def _on_ctrl_c(action: Callable[[], None]) -> Iterator[None]:
    """An exception could come between a program's taking of the cache and its return."""
    previous = signal.signal(signal.SIGINT, lambda *_: action())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
