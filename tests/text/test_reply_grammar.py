"""Which replies a forced choice of tool allows, and a grammar after reasoning."""

import dataclasses

import pytest

from jaxops._text import grammar, reply_grammar
from jaxops._text.call_styles import Style, schemas_of
from jaxops._text.reply_form import Opening, ReplyForm
from tests.models import scripted
from tests.text.support import TOOLS, tokenizer, written

each_kind_of_marker = pytest.mark.parametrize("markers", ["text", "added", "special"])


def judge(form, markers="text", answer=None):
    chosen = tokenizer(markers=markers)
    definition = reply_grammar.definition(form, answer, chosen)
    matcher = grammar.Matcher(definition, chosen, scripted.VOCAB, (scripted.END_OF_TURN,))

    def allows(reply):
        tokens = chosen.encode(f"{reply}<|eot|>", add_special_tokens=False)
        return matcher.count_allowed(tokens) == len(tokens)

    return allows


@each_kind_of_marker
@pytest.mark.parametrize("style", Style)
def test_a_forced_call_has_the_models_style_and_its_tools_schema(style, markers):
    form = ReplyForm(Opening(), style, schemas_of(TOOLS), forced=["weather", "now"])
    allows, now = judge(form, markers), written(style, "now")
    assert allows(now) and not allows("") and not allows("Hi") and not allows(f"{now}a")
    for good in {}, {"days": 9, "unit": "C", "zip": "1"}, {"hours": []}:
        assert allows(written(style, "weather", city='<a\n"é', **good))
    for bad in {"days": 10}, {"days": "a"}, {"unit": "F"}, {"code": "123"}, {"other": 1}:
        assert not allows(written(style, "weather", city="a", **bad))
    for name, arguments in ("weather", {}), ("now", {"a": 1}), ("other", {}):
        assert not allows(written(style, name, **arguments))

    assert allows(f"{now}\n{now}") == (style is not Style.LLAMA)
    assert not judge(dataclasses.replace(form, is_parallel=False), markers)(f"{now}\n{now}")
    assert not judge(dataclasses.replace(form, forced=["weather"]), markers)(now)


def test_an_argument_with_rules_is_json_in_the_xml_style():
    allows = judge(ReplyForm(Opening(), Style.XML, schemas_of(TOOLS), forced=["weather"]))
    assert allows(written(Style.XML, "weather", city="", code='"12"', hours='["C", "1"]'))
    assert not allows(written(Style.XML, "weather", city="", hours='["F"]'))


@each_kind_of_marker
@pytest.mark.parametrize(
    "given", [{"regex": "[12]"}, {"grammar": 'root ::= "1"'}, {"json_schema": {"type": "integer"}}]
)
def test_open_reasoning_is_finished_before_any_grammar(markers, given):
    allows = judge(ReplyForm(Opening(is_thinking=True)), markers, grammar.definition(**given))
    assert allows("a < b\n</think>\n\n1") and allows("</think>1")
    assert not any(map(allows, ["1", "a</think>", "a</think>b", "</think>a</think>1"]))


def test_a_reply_with_a_grammar_and_tools_is_an_answer_or_a_call():
    form, answer = (
        ReplyForm(Opening(), Style.HERMES, schemas_of(TOOLS)),
        grammar.definition(regex="1"),
    )
    allows = judge(form, answer=answer)
    assert allows("1") and allows(written(Style.HERMES, "now")) and not allows("2")
    assert not judge(dataclasses.replace(form, forced=["now"]), answer=answer)("1")
    assert reply_grammar.definition(form, None, tokenizer()) is None
