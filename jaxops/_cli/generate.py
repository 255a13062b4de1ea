"""Writes a model's reply to a prompt."""

import argparse
import dataclasses
import functools
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jaxops
from jaxops._cli import loading, output, prompt_text, setting_flags, text_file
from jaxops._engine.settings import Settings

if TYPE_CHECKING:
    from jaxops._models import Model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_part = functools.partial(add, dest="prompt", action="append", default=[])
    add_part("-p", "--prompt", metavar="TEXT", help="the user's message, or a part of it")
    add_part("-f", "--file", metavar="FILE", type=Path, help="a file that holds one; - is stdin")
    add(
        *("--raw", "-no-cnv", "--no-conversation"),
        action="store_true",
        help="continue the prompt, without the chat template",
    )
    add("--json", action="store_true", help="print the completion as one JSON object")
    add_shared_arguments(parser)


def add_shared_arguments(parser: argparse.ArgumentParser) -> None:
    """Those that `chat` has too."""
    add = parser.add_argument
    add_part = functools.partial(add, dest="system", action="append", default=[])
    add_part("-sys", "--system-prompt", metavar="TEXT", help="the chat's system message")
    add_part(
        "-sysf", "--system-prompt-file", metavar="FILE", type=Path, help="a file that holds it"
    )
    add("-e", "--escape", action="store_true", help=r"read \n, \t, \xNN and the like as escapes")
    add("--no-escape", dest="escape", action="store_false", help="leave them (the default)")
    add_draft_arguments(parser)
    loading.add_arguments(parser)
    setting_flags.add_arguments(parser)


def add_draft_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_mutually_exclusive_group().add_argument
    add(
        *("-md", "--model-draft", "--spec-draft-model"),
        metavar="DRAFT",
        help="a smaller model, or ngram, to speculate with",
    )
    add(
        *("-hfd", "-hfrd", "--hf-repo-draft", "--spec-draft-hf"),
        dest="model_draft",
        metavar="REPO[:TYPE]",
        help="or its hub id",
    )


def prepare(arguments: argparse.Namespace) -> tuple["Model", dict[str, Any]]:
    limit = {"max_new_tokens": Settings.max_new_tokens}
    return load(arguments, limit | setting_flags.read(arguments))


def load(arguments: argparse.Namespace, chosen: dict[str, Any]) -> tuple["Model", dict[str, Any]]:
    """The model, which has a tokenizer, and the settings with their draft."""
    with jaxops.options(threads=chosen.get("threads_batch", chosen.get("threads"))):
        model = loading.load(arguments)
        if model.tokenizer is None:
            raise ValueError(f"{arguments.model} has no tokenizer")
        if arguments.model_draft == "ngram":
            chosen["draft"] = "ngram"
        elif arguments.model_draft is not None:
            chosen["draft"] = loading.load(arguments, arguments.model_draft)
    return model, chosen


def run(arguments: argparse.Namespace) -> None:
    system = prompt_text.join(arguments.system, arguments.escape)
    if arguments.raw and system:
        raise ValueError("-sys needs the chat template, which --raw leaves out")
    if not arguments.prompt and sys.stdin.isatty():
        raise ValueError("give a prompt with -p or -f, or pipe one in")
    parts = arguments.prompt or [text_file.STDIN]
    prompt: Any = prompt_text.join(parts, arguments.escape, required=True, keep_ending=True)
    model, chosen = prepare(arguments)
    has_template = model.tokenizer and model.tokenizer.template is not None
    chosen["chat"] = bool(not arguments.raw and (has_template or system))
    if system:
        prompt = [{"role": "system", "content": system}, {"role": "user", "content": prompt}]
    elif not arguments.raw and not has_template:
        output.note("The model has no chat template, so it continues the prompt.")

    if arguments.json:
        completion = jaxops.generate(model, prompt, **chosen)
        fields = dataclasses.asdict(completion) | {"tool_calls": completion.tool_calls or None}
        fields = {name: value for name, value in fields.items() if value is not None}
        print(json.dumps(fields), flush=True)
    else:
        pieces, reasoning = jaxops.stream(model, prompt, **chosen), output.Reasoning()
        pieces.on_reasoning = reasoning.show
        output.show_reply(reasoning.before(pieces))
        completion = pieces.completion
    output.show_ending(completion, model, chosen)
    if text_file.stdin_has_unread_text():
        output.report(
            "the text on stdin was not read; add `-f -` to put it in the prompt", "warning"
        )
