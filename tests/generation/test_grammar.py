"""Replies that must match. Python's own `json` and `re` are the judges."""

import dataclasses
import json
import re

import numpy as np
import pytest

import jaxops
from tests.models import scripted

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 4},
        "sizes": {
            "type": "array",
            "items": {"type": "integer", "minimum": 0, "maximum": 99},
            "maxItems": 3,
        },
        "kind": {"enum": ["日", None]},
    },
    "required": ["name", "sizes", "kind"],
    "additionalProperties": False,
}
RANDOM = {"temperature": 30.0}
CHAIN = "start: a0\n" + "".join(f"a{i}: a{i + 1}\n" for i in range(3000)) + 'a3000: "a"'
PAIRS = r"\((ab|é)+\)\d{2}"


@pytest.fixture
def model(scripted_model):
    return scripted_model


def test_each_prompt_of_a_batch_keeps_to_its_own(model):
    kinds = [
        {"json_schema": SCHEMA},
        {"json_schema": json.dumps(SCHEMA)},
        {"regex": PAIRS},
        {"grammar": 'root ::= "(" ("ab" | "é")+ ")" [0-9] [0-9]'},
        {"grammar": 'start: "(" pair+ ")" /[0-9]{2}/\npair: "ab" | "é"'},
    ]
    overrides = [*(kind | {"n": 3} for kind in kinds), {"temperature": 0}]
    *groups, free = jaxops.generate(model, ["a:"] * 6, overrides=overrides, **RANDOM)
    assert free.text == scripted.REPLY
    assert {completion.finish_reason for group in groups for completion in group} == {"stop"}
    assert max(token for group in groups for x in group for token in x.tokens) < 256
    objects = [json.loads(completion.text) for completion in groups[0] + groups[1]]
    for value in objects:
        assert list(value) == SCHEMA["required"] and value["kind"] in ("日", None)
        assert len(value["name"]) <= 4 and all(0 <= size <= 99 for size in value["sizes"])
    assert len(set(map(str, objects))) > 3
    assert all(re.fullmatch(PAIRS, x.text) for group in groups[2:] for x in group)


def test_the_likeliest_allowed_token_is_taken_and_logprobs_stay_the_models(model):
    completion = jaxops.generate(model, "say:", regex=r"\[[a-z]\]!", logprobs=1)
    assert completion.text == "[b]!" and list(completion.top_logprobs[-1]) == ["é".encode()[0]]
    assert completion.logprobs[-1] < -5 < completion.logprobs[0]


@pytest.mark.parametrize("kind", ["ngram", "model"])
def test_drafts_change_nothing(model, kind):
    prompts = ["(abababéab)12:", ":" + scripted.REPLY + ":", "zz"]
    patterns = [r"\((ab){6}(ab|é)+\)\d{2}", r"\[b\]é\{y\} 日😀<s>", "z{9}a?"]
    overrides = [{"regex": pattern} for pattern in patterns]
    overrides[0] |= RANDOM
    settings = {"overrides": overrides, "keep_end_token": True, "max_new_tokens": 60}
    drafting = {"draft": model if kind == "model" else kind, "draft_tokens": 7}
    plain, drafted = (jaxops.generate(model, prompts, **settings, **x) for x in ({}, drafting))
    assert [x.tokens for x in plain] == [x.tokens for x in drafted]
    assert all(re.fullmatch(pattern, x.text) for pattern, x in zip(patterns, drafted, strict=True))
    assert drafted[1].stats["accepted"] > 5


@pytest.mark.parametrize(
    ("settings", "text", "reason"),
    [
        ({"regex": "abc", "ignore_eos": True, "max_new_tokens": 3}, "abc", "stop"),
        ({"regex": "abc", "min_new_tokens": 9}, "abc", "stop"),
        ({"regex": "abc", "max_new_tokens": 2}, "ab", "length"),
        ({"regex": "a+", "logit_bias": {scripted.END_OF_TEXT: 99}}, "a", "stop"),
        ({"regex": ""}, "", "stop"),
        ({"regex": re.escape("<|eot|>")}, "<|eot|>", "stop"),  # As text.
        ({"json_schema": {"const": "<|eot|>"}}, '"<|eot|>"', "stop"),
        ({"regex": "a/\n\\/"}, "a/\n/", "stop"),
    ],
)
def test_where_it_ends(model, settings, text, reason):
    pieces = jaxops.stream(model, "say:", **settings)
    assert ("".join(pieces), pieces.completion.finish_reason) == (text, reason)


def test_a_reply_that_cannot_go_on_fails_alone(model):
    engine = jaxops.Engine(model)
    other = engine.stream("say:")
    with pytest.raises(ValueError, match="allows only banned tokens"):
        engine.generate("say:", regex="ab", logit_bias={ord("b"): -np.inf})
    assert "".join(other) == scripted.REPLY


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"regex": "a", "json_schema": {}}, "give only one of json_schema and regex"),
        ({"regex": "("}, "cannot be used: .*regex"),
        ({"regex": re.compile("a")}, "regex must be text"),
        ({"grammar": "root ::= missing"}, "cannot be used: .*missing"),
        ({"json_schema": "{"}, "json_schema is not valid JSON"),
        ({"json_schema": "[" * 10**5}, "json_schema is not valid JSON"),
        ({"json_schema": [1]}, "json_schema must be a dict"),
        ({"json_schema": {"const": {1}}}, "cannot be used: .*not JSON serializable"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "cannot be used: .*uniqueItems"),
        ({"json_schema": {"$ref": "other.json"}}, "cannot be used"),
        ({"grammar": CHAIN}, "too deep or too complex"),
        ({"grammar": CHAIN.replace("start:", "start: <|header|>")}, "too deep or too complex"),
        ({"regex": "a?" * 60000}, "too deep or too complex"),
        ({"regex": "a" * 2**20}, "has 1048576 characters, and the most is 262144"),
    ],
)
def test_a_bad_one_is_refused_at_once(model, settings, message):
    with pytest.raises(ValueError, match=f"(?s){message}"):
        jaxops.stream(model, "say:", **settings)


def test_it_needs_a_tokenizer(model):
    with pytest.raises(ValueError, match="no tokenizer, which regex needs"):
        jaxops.generate(dataclasses.replace(model, tokenizer=None), [1], regex="a")
