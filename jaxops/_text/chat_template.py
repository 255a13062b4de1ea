"""Renders chat templates. They come with a model, so they run in a sandbox, within limits."""

import atexit
import contextlib
import functools
import importlib.util
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxops._text.named_templates import NAMED_TEMPLATES

_MAX_SECONDS = 3
_SECONDS_PER_MESSAGE = 0.01  # On top. Some templates compare each message with every other.
_MAX_OWN_CHARACTERS = 1 << 20  # What a template may write beyond `_MAX_COPIES` of the messages.
_MAX_COPIES = 4


def render(
    template: str, messages: Sequence[Mapping[str, Any]], named_tokens: Mapping[str, str]
) -> str:
    """The text of a conversation, up to where the assistant's reply begins."""
    template = NAMED_TEMPLATES.get(template.strip(), template)
    given = {"messages": messages, "add_generation_prompt": True, "tools": None, "documents": None}
    answer = _sandbox_of(os.getpid()).ask(
        template=template,
        variables={**named_tokens, **given},
        seconds=_MAX_SECONDS + _SECONDS_PER_MESSAGE * len(messages),
        characters=_MAX_OWN_CHARACTERS + _MAX_COPIES * len(json.dumps(messages)),
    )
    if "error" in answer:
        raise ValueError(f"the chat template failed: {answer['error']}")
    if "messages" not in template and any(message.get("content") for message in messages):
        raise ValueError(
            f"the chat template {template!r:.80} leaves out the messages. If it is a template's "
            f"name, only these are supported: {', '.join(NAMED_TEMPLATES)}"
        )
    return answer["text"]


def prepare() -> None:
    """Has the sandbox start while the caller does other work."""
    _sandbox_of(os.getpid()).prepare()


class _Sandbox:
    """The process of `template_sandbox`, which is started when there is none."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: subprocess.Popen[bytes] | None = None
        atexit.register(self._close)

    def prepare(self) -> None:
        with self._lock:
            self._idle = self._idle or _start()

    def ask(self, **request: Any) -> dict[str, str]:
        with self._lock:
            # Only one with no open request is used again, so no interruption can mix up answers.
            process, self._idle = self._idle, None
            if process is None or process.poll() is not None:
                process = _start()
            try:
                answer = _exchange(process, request)
            except BaseException:
                _end(process)
                raise
            self._idle = process
            return answer

    def _close(self) -> None:
        if self._idle:
            _end(self._idle)


@functools.cache
def _sandbox_of(process_id: int) -> _Sandbox:
    """A forked process must not share its parent's."""
    return _Sandbox()


def _start() -> subprocess.Popen[bytes]:
    if importlib.util.find_spec("jinja2") is None:  # Only the sandbox spends time on importing it.
        raise ModuleNotFoundError("No module named 'jinja2'", name="jinja2")
    return subprocess.Popen(
        [sys.executable, "-P", "-S", Path(__file__).with_name("template_sandbox.py")],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # The terminal's Ctrl-C is for the caller to act on.
    )


def _exchange(process: subprocess.Popen[bytes], request: Mapping[str, Any]) -> dict[str, str]:
    assert process.stdin and process.stdout
    with contextlib.suppress(BrokenPipeError):
        process.stdin.write(f"{json.dumps(request)}\n".encode())
        process.stdin.flush()
    if (line := process.stdout.readline()).endswith(b"\n"):
        return json.loads(line)
    if process.wait() == -signal.SIGPROF:
        seconds = request["seconds"]
        raise ValueError(f"the chat template failed: it ran for over {seconds:.0f} seconds")
    raise ValueError(f"the chat template failed: its process ended with status {process.wait()}")


def _end(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(BrokenPipeError), process:
        process.kill()
