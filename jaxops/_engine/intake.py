"""Checks a call's prompts and settings, and makes its requests."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxops._engine import prompts
from jaxops._engine.prompts import Prompt
from jaxops._engine.request import Request, Rules
from jaxops._engine.settings import Settings, warn
from jaxops._models import Model
from jaxops._text import call_styles, grammar, reply_grammar
from jaxops._text.messages import continued_text
from jaxops._text.reply_form import Opening, ReplyForm
from jaxops._text.tokenizer import Tokenizer


def for_replies(
    model: Model, given: Sequence[Prompt], common: Settings, overrides: Any
) -> list[list[Request]]:
    """For each prompt, its `n` requests."""
    each = _each_override(overrides, len(given))
    negatives = _each_negative(common.negative_prompt, len(given))
    shared = functools.cache(lambda: _rules(model, common))
    shared_after = functools.cache(lambda opening: _with_form(model, shared(), opening))
    seeds = functools.cache(_seeds)
    groups = []
    for place, (prompt, own, negative) in enumerate(zip(given, each, negatives, strict=True)):
        rules = _rules(model, common.overridden(own)) if own else shared()
        settings = rules.settings
        if "negative_prompt" in own:
            [negative] = _each_negative(settings.negative_prompt, 1)
        rows = _rows(model, settings, prompt, *[negative] * settings.is_guided)
        opening = _opening(model, settings, prompt, rows[0])
        rules = _with_form(model, rules, opening) if own else shared_after(opening)
        limit = min(settings.max_new_tokens, context_size(model, settings) - max(map(len, rows)))
        place, count = (0, 1) if "seed" in own else (place, len(given))
        keys = (seeds(settings.seed, reply, count)[place] for reply in range(settings.n))
        groups.append(
            [Request(model=model, prompts=rows, rules=rules, limit=limit, seed=key) for key in keys]
        )
    return groups


def for_scores(model: Model, given: Sequence[Prompt], settings: Settings) -> list[Request]:
    rules = _rules(model, settings)
    each = (_rows(model, settings, prompt) for prompt in given)
    return [
        Request(model=model, prompts=rows, rules=rules, limit=0, is_scored=True) for rows in each
    ]


def context_size(model: Model, settings: Settings) -> int:
    return settings.context_size or model.config.context_size


def _rules(model: Model, settings: Settings) -> Rules:
    settings.check_together()
    if settings.stop and model.tokenizer is None:
        raise ValueError("the model has no tokenizer, which stop strings need")
    if context_size(model, settings) > (made_for := model.config.context_size):
        warn(f"the model is made for a context of {made_for} tokens, so text past that may be poor")
    return Rules.of(
        settings, model.config, model.tokenizer.special_tokens if model.tokenizer else {}
    )


def _with_form(model: Model, rules: Rules, opening: Opening | None) -> Rules:
    """Adds the grammar, and in a chat the reply's form. Both depend on how the prompt ends."""
    tokenizer, config, settings = model.tokenizer, model.config, rules.settings
    if tokenizer is None:
        if needs := [*settings.constraints, *["tools"] * bool(settings.tools)]:
            raise ValueError(f"the model has no tokenizer, which {needs[0]} needs")
        return rules
    form = _form(tokenizer, settings, opening) if opening else None
    definition = grammar.definition(**settings.constraints) if settings.constraints else None
    if form:
        definition = reply_grammar.definition(form, definition, tokenizer)
    if definition is None:
        return dataclasses.replace(rules, form=form)
    matcher = grammar.Matcher(definition, tokenizer, config.vocab_size, config.end_tokens)
    return dataclasses.replace(rules, form=form, grammar=matcher)


def _opening(model: Model, settings: Settings, prompt: Prompt, row: list[int]) -> Opening | None:
    if not (settings.chat and model.tokenizer):
        return None
    return Opening.of(model.tokenizer, row, continued_text(prompts.messages_of(prompt)))


def _form(tokenizer: Tokenizer, settings: Settings, opening: Opening) -> ReplyForm:
    if not settings.shown_tools:
        return ReplyForm(opening)
    if style := call_styles.style_of(tokenizer.template or ""):
        is_parallel = settings.parallel_tool_calls and isinstance(settings.tool_choice, str)
        schemas = call_styles.schemas_of(settings.shown_tools)
        return ReplyForm(opening, style, schemas, settings.forced_tools, is_parallel)
    problem = "the model's chat template has an unknown style of tool calls"
    if settings.forced_tools:
        raise ValueError(f"{problem}, so tool_choice cannot force one")
    warn(f"{problem}, so they stay in the text")
    return ReplyForm(opening)


def _rows(model: Model, settings: Settings, prompt: Prompt, *negatives: Prompt) -> list[list[int]]:
    size = context_size(model, settings)
    encode = functools.partial(prompts.encode, model, settings=settings, context_size=size)
    if not (row := encode(prompt)):
        raise ValueError("the prompt is empty")
    return [row, *(encode(negative, name="negative prompt") or row[-1:] for negative in negatives)]


def _seeds(seed: int, reply: int, count: int) -> list[tuple[int, int]]:
    """For one reply to each of `count` prompts. A prompt's does not depend on the count."""
    words = np.random.SeedSequence(seed, spawn_key=[reply] if reply else []).generate_state(
        2 * count
    )
    return list(zip(words[::2].tolist(), words[1::2].tolist(), strict=True))


def _each_override(overrides: Any, count: int) -> list[Mapping[str, Any]]:
    if overrides is None:
        return [{}] * count
    each = prompts.plain(overrides, depth=1)
    if not isinstance(each, list) or not all(isinstance(own, Mapping | None) for own in each):
        raise ValueError(f"overrides must be a list of dicts, got {overrides!r:.80}")
    if len(each) != count:
        raise ValueError(f"overrides must have a dict for each of {count} prompts, got {len(each)}")
    return [own or {} for own in each]


def _each_negative(negative_prompt: Any, count: int) -> list[Prompt]:
    negatives, is_single = prompts.listed([] if negative_prompt is None else negative_prompt)
    if is_single or not negatives:
        return (negatives or [[]]) * count
    if len(negatives) != count:
        raise ValueError(
            f"negative_prompt must be one prompt or a list of {count}, got {len(negatives)}"
        )
    return negatives
