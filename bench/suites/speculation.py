"""Greedy decoding with a draft, beside plain decoding in jaxops."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

import jaxops
from bench.case import OURS, Case, Run
from bench.models import files

_NEW_TOKENS = 192
_CODE = """\
def load_orders(path, currency):
    orders = []
    with open(path, encoding="utf-8") as file:
        for number, line in enumerate(file, start=1):
            fields = line.strip().split(",")
            if len(fields) != 3:
                raise ValueError(f"line {number} must have three fields")
            name, count, price = fields
            orders.append((name, int(count), convert(float(price), currency)))
    return orders


def total_by_name(orders):
    totals = {}
    for name, count, price in orders:
        totals[name] = totals.get(name, 0.0) + count * price
    return dict(sorted(totals.items(), key=lambda item: -item[1]))


def print_report(path, currency="EUR"):
    for name, total in total_by_name(load_orders(path, currency)).items():
        print(f"{name:<20} {total:>10.2f} {currency}")
"""
_PROMPTS = {
    "copy": f"Repeat this code exactly.\n\n```python\n{_CODE}```",
    "copy and edit": f"```python\n{_CODE}```\nRewrite this code with type hints on every function.",
    "code": "Write a Python class for a binary search tree, with insert, search and delete.",
    "prose": "Write a long story about a lighthouse keeper who finds a letter in a bottle.",
}


@functools.cache
def _load(name: str) -> Any:
    size, mix = name.split()
    return jaxops.load(files.gguf(f"HuggingFaceTB/SmolLM2-{size}-Instruct", mix))


def _run(target: str, prompt: str, draft: str | None) -> Run:
    model = _load(target)
    tokens = model.tokenizer.encode_chat([{"role": "user", "content": prompt}])
    settings = {"ignore_eos": True, "max_new_tokens": _NEW_TOKENS}
    drafter = draft if draft in (None, "ngram") else _load(draft)
    pieces: Any = None

    def read_prompt() -> None:
        nonlocal pieces
        pieces = jaxops.stream(model, tokens, draft=drafter, **settings)
        next(pieces)

    def regrets(_: Any) -> np.ndarray:
        """How far each token's logit is below the best. Near-ties can send two texts apart."""
        reply = pieces.completion.tokens
        logits = np.array(model([tokens + reply])[0][0, len(tokens) - 1 : -1])
        logits[:, model.config.end_tokens] = -np.inf
        return logits.max(axis=1) - logits[np.arange(len(reply)), reply]

    return Run(lambda: list(pieces), regrets, reset=read_prompt, note="`stream`, after the prompt")


def cases() -> Iterator[Case]:
    for target, draft, prompt in [
        *(("1.7B q4_k_m", "ngram", prompt) for prompt in ("copy", "copy and edit", "prose")),
        *(("1.7B q4_k_m", "135M q8_0", prompt) for prompt in ("code", "prose")),
        ("360M q8_0", "ngram", "copy and edit"),
        ("360M q8_0", "135M q8_0", "prose"),
    ]:
        run = functools.partial(_run, target, _PROMPTS[prompt])
        yield Case(
            f"SmolLM2-{target}, {draft} draft, {prompt}",
            {OURS: functools.partial(run, draft), "no draft": functools.partial(run, None)},
            tokens=_NEW_TOKENS - 1,
            tolerance=0.5,  # Rounding activations to int8 moves logits by a few tenths.
            error=lambda plain, drafted: float(max(plain.max(), drafted.max())),
        )
