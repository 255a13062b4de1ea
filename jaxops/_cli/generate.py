"""Writes a model's reply to a prompt."""

import argparse
import dataclasses
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jaxops
from jaxops._cli import loading, output, settings, text_file

if TYPE_CHECKING:
    from jaxops._models import Model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("-p", "--prompt", metavar="TEXT", help="the user's message")
    add("-f", "--file", type=Path, help="or a file that holds it")
    add = parser.add_argument
    add("--raw", action="store_true", help="continue the prompt, without the chat template")
    add("--json", action="store_true", help="print the completion as one JSON object")
    add_shared_arguments(parser)


def add_shared_arguments(parser: argparse.ArgumentParser) -> None:
    """Those that `chat` has too."""
    add = parser.add_argument
    add("-sys", "--system-prompt", metavar="TEXT", help="the chat's system message")
    add(
        "-md", "--model-draft", metavar="DRAFT", help="a smaller model, or ngram, to speculate with"
    )
    loading.add_arguments(parser)
    settings.add_arguments(parser)


def prepare(arguments: argparse.Namespace) -> tuple["Model", dict[str, Any]]:
    """The model, which has a tokenizer, and the settings with their draft."""
    chosen = settings.read(arguments)
    model = loading.load(arguments)
    if model.tokenizer is None:
        raise ValueError(f"{arguments.model} has no tokenizer")
    if arguments.model_draft == "ngram":
        chosen["draft"] = "ngram"
    elif arguments.model_draft is not None:
        chosen["draft"] = loading.load(arguments, arguments.model_draft)
    return model, chosen


def run(arguments: argparse.Namespace) -> None:
    if arguments.raw and arguments.system_prompt:
        raise ValueError("-sys needs the chat template, which --raw leaves out")
    prompt: Any = text_file.read(arguments.file) if arguments.file else arguments.prompt
    model, chosen = prepare(arguments)
    has_template = model.tokenizer and model.tokenizer.template is not None
    chosen["chat"] = bool(not arguments.raw and (has_template or arguments.system_prompt))
    if arguments.system_prompt:
        messages = {"system": arguments.system_prompt, "user": prompt}
        prompt = [{"role": role, "content": content} for role, content in messages.items()]
    elif not arguments.raw and not has_template:
        print("The model has no chat template, so it continues the prompt.", file=sys.stderr)

    if arguments.json:
        completion = jaxops.generate(model, prompt, **chosen)
        print(json.dumps(dataclasses.asdict(completion)), flush=True)
    else:
        pieces = jaxops.stream(model, prompt, **chosen)
        output.show_reply(pieces)
        completion = pieces.completion
    output.show_speed(completion.stats, has_draft="draft" in chosen)
