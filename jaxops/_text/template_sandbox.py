"""The program that runs chat templates: a line of JSON in, a line of JSON out.

Jinja's sandbox limits what a template can reach, but not its time or memory, and one expression can
use up either. So templates run in this process of their own, where the system limits both. It
imports nothing of jaxops, and starts in a few hundredths of a second.
"""

import contextlib
import datetime
import functools
import json
import re
import resource
import signal
import sys
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

_MAX_MEMORY = 512 << 20
# This block only marks the assistant's words for training.
_GENERATION_TAG = re.compile(r"({%[-+]?\s*)(end)?generation(\s*[-+]?%})")


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter escapes for HTML, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


@functools.lru_cache(maxsize=8)
def _compile(template: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda layout: datetime.datetime.now().strftime(layout)
    return environment.from_string(
        _GENERATION_TAG.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if 1") + tag[3], template)
    )


def _render(template: str, variables: dict[str, Any], seconds: float, characters: int) -> str:
    signal.setitimer(signal.ITIMER_PROF, seconds)  # Of CPU time, so a busy machine fails nothing.
    parts = []
    for part in _compile(template).generate(variables):
        parts.append(part)
        if (characters := characters - len(part)) < 0:
            raise jinja2.TemplateError("it writes far more text than the messages hold")
    return "".join(parts)


def _answer(request: str) -> str:
    try:
        return json.dumps({"text": _render(**json.loads(request))})
    except MemoryError:
        return json.dumps({"error": f"it needs over {_MAX_MEMORY >> 20} MiB of memory"})
    except Exception as error:  # A template is a program, and can fail in any way.
        return json.dumps({"error": f"{error!s:.400}"})


if __name__ == "__main__":
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # It ends the process, whatever that is doing.
    with contextlib.suppress(ValueError):  # The limit is lower already.
        resource.setrlimit(resource.RLIMIT_AS, (_MAX_MEMORY, _MAX_MEMORY))
    for line in sys.stdin:
        print(_answer(line), flush=True)
