"""Reasoning and tool calls, from a model's tokens to its completion."""

import dataclasses

import pytest

import jaxops
from jaxops._engine.conversation import Conversation
from jaxops._text.call_styles import Style
from jaxops._text.markers import Reasoning
from tests.generation.support import streamed
from tests.models import scripted
from tests.text.support import TEMPLATES, tokenizer

BODY = '{"name": "now", "arguments": {}}'
NOW = {"name": "now", "arguments": {}}
TOOLS = [{"name": "now"}]
REPLY = f"<think>a\n</think>b<tool_call>{BODY}</tool_call>c"
ENDS = (scripted.END_OF_TURN,)  # Without <|end|>, which harmony has within a reply.
THINKS = {"template_arguments": {"thinks": True}}


@pytest.fixture
def speaker(scripted_model):
    def speaker(style=Style.HERMES, markers="special", **changes):
        chosen = dataclasses.replace(tokenizer(style, markers, (BODY,)), **changes)
        return dataclasses.replace(scripted_model, tokenizer=chosen)

    return speaker


def said(model, reply, prompt="Hi", **settings):
    tokens = model.tokenizer.encode(reply, add_special_tokens=False)
    stream, thoughts = streamed(model, prompt, tokens, **{"chat": True} | settings), []
    stream.on_reasoning = thoughts.append
    text, done = "".join(stream), stream.completion
    assert (text, "".join(thoughts) or None) == (done.text, done.reasoning)
    return done.text, done.reasoning, done.tool_calls


@pytest.mark.parametrize("markers", ["added", "special"])
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ("bc", "a", [NOW])),
        ({"parallel_tool_calls": False}, ("b", "a", [NOW])),
        ({"stop": ["\nx", "</tool_call>c"]}, ("b", "a", [NOW])),
        ({"stop": "</tool_call>"}, ("b", "a", [NOW])),
    ],
)
def test_text_leaves_out_reasoning_and_calls(speaker, markers, settings, expected):
    assert said(speaker(markers=markers), REPLY, tools=TOOLS, **settings) == expected


def test_calls_need_tools_and_reasoning_a_chat(speaker):
    model, answer = speaker(markers="added"), REPLY.partition("</think>")[2]
    assert said(model, REPLY) == (answer, "a", [])
    assert said(model, REPLY, tools=TOOLS, tool_choice="none") == (answer, "a", [])
    assert said(model, REPLY, chat=False) == (REPLY, None, [])


def test_only_the_template_or_the_assistant_opens_the_reasoning(speaker):
    model = speaker(markers="added")
    assert said(model, "a</think>b", **THINKS) == ("b", "a", [])
    assert said(model, "ab", "<think>") == ("ab", None, [])
    for start, expected in ("<think>So", ("b", " a", [])), ("So", (" a</think>b", None, [])):
        assert said(model, " a</think>b", [{"role": "assistant", "content": start}]) == expected


@pytest.mark.parametrize("style", Style)
def test_a_forced_call_follows_the_reasoning(speaker, style):
    model, reasoning = speaker(style), Reasoning.of(TEMPLATES[style])
    ended = model.tokenizer.special_tokens[reasoning.end]
    model = dataclasses.replace(model, config=dataclasses.replace(model.config, end_tokens=ENDS))
    schema = {"properties": {"n": {"enum": ["7"]}}, "required": ["n"]}
    tools = [{"name": "now"}, {"name": "f", "parameters": schema}]
    settings = {"chat": True, "logit_bias": {ord("["): 2e3, ended: 1e3}, "presence_penalty": 1e4}
    settings |= {"context_size": 512}
    named = jaxops.generate(model, "Hi", tools=tools, tool_choice="f", **THINKS, **settings)
    settings |= {"tool_choice": "required", "parallel_tool_calls": False}
    required = jaxops.generate(model, "Hi", tools=tools[:1], **settings)
    assert (named.reasoning, named.tool_calls) == ("[", [{"name": "f", "arguments": {"n": "7"}}])
    assert (required.reasoning, required.tool_calls) == (None, [NOW])
    assert {(x.text, x.finish_reason) for x in (named, required)} == {("", "stop")}


@pytest.mark.parametrize("markers", ["added", "special"])
def test_channels_are_read_in_a_chat_without_tools(speaker, markers):
    model = speaker(Style.FENCED, markers)
    assert said(model, "a<channel|>b", **THINKS) == ("b", "a", [])
    model = speaker(Style.HARMONY, markers)
    model = dataclasses.replace(model, config=dataclasses.replace(model.config, end_tokens=ENDS))
    assert said(model, "<|channel|>final<|message|>b") == ("b", None, [])
    assert said(model, "c<|end|><|start|><|channel|>final<|message|>b", **THINKS) == ("b", "c", [])


def test_a_conversation_gives_the_template_the_reasoning(speaker):
    model = speaker()
    reply = model.tokenizer.encode("<think>a</think>b", add_special_tokens=False)
    bias = {token: 1e3 * (4 - place) for place, token in enumerate(reply)}
    chat = Conversation(model, None, logit_bias=bias, presence_penalty=1e6, max_new_tokens=4)
    thoughts = []
    assert ["".join(chat.reply_to(text, thoughts.append)) for text in "xy"] == ["b", "b"]
    assert thoughts == ["a", "a"]
    assert chat.completion.stats["prompt_tokens"] == len(
        model.tokenizer.encode(
            "<|header|>user:x<|eot|><|header|>assistant:<think>a</think>b<|eot|>"
            "<|header|>user:y<|eot|><|header|>assistant:"
        )
    )


def test_calls_in_an_unknown_style_stay_text(speaker):
    model = speaker(template="{{ tools }}{{ messages }}")
    with pytest.warns(UserWarning, match="unknown style of tool calls"):
        assert said(model, BODY, tools=TOOLS) == (BODY, None, [])
    with pytest.raises(ValueError, match="cannot force one"):
        said(model, BODY, tools=TOOLS, tool_choice="required")


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"chat": False, "tools": TOOLS}, "need chat=True"),
        ({"tool_choice": "required"}, "matches none of the tools"),
        ({"tool_choice": "then", "tools": TOOLS}, "'then'.* matches none of the tools"),
        ({"tool_choice": {"type": "custom"}}, "tool_choice must be"),
        ({"tools": [{"name": "f", "description": "a" * 60_000}]}, "far more tokens"),
        ({"template_arguments": {"unused": "a" * 60_000}}, "far more tokens"),
        ({"tools": [{"name": "f", "parameters": {"required": 1}}], "tool_choice": "f"}, "be used"),
    ],
)
def test_bad_settings_are_refused(speaker, settings, problem):
    with pytest.raises(ValueError, match=problem):
        jaxops.generate(speaker(), "Hi", **{"chat": True, "context_size": 512} | settings)
