"""Which replies a forced choice of tool allows, and a grammar after reasoning."""

import dataclasses
import itertools

import pytest

from jaxops._text import grammar, reply_grammar
from jaxops._text.call_styles import Style, schemas_of
from jaxops._text.reply_form import Opening, ReplyForm
from tests.models import scripted
from tests.text.support import ANALYSIS, FINAL, NEXT, TO_NOW, TOOLS, form_of, tokenizer, written

each_kind_of_marker = pytest.mark.parametrize("markers", ["text", "added", "special"])


def judge(form, markers="text", answer=None):
    chosen = tokenizer(form.style or Style.HARMONY, markers)
    definition = reply_grammar.definition(form, answer, chosen)
    matcher = grammar.Matcher(definition, chosen, scripted.VOCAB, (scripted.END_OF_TURN,))

    def allows(reply):
        tokens = chosen.encode(f"{reply}<|eot|>", add_special_tokens=False)
        return matcher.count_allowed(tokens) == len(tokens)

    return allows


@each_kind_of_marker
@pytest.mark.parametrize("style", Style)
def test_a_forced_call_has_the_models_style_and_its_tools_schema(style, markers):
    form = form_of(style, forced=["weather", "now"])
    allows, now = judge(form, markers), written(style, "now")
    assert allows(now) and not allows("") and not allows("Hi") and not allows(f"{now}a")
    for good in {}, {"days": 9, "unit": "C", "zip": "1"}, {"hours": []}, {"rain": True}:
        assert allows(written(style, "weather", city='<a\n"é', **good))
    for bad in {"days": 10}, {"days": "a"}, {"unit": "F"}, {"code": "123"}, {"other": 1}:
        assert not allows(written(style, "weather", city="a", **bad))
    for name, arguments in ("weather", {}), ("now", {"a": 1}), ("other", {}):
        assert not allows(written(style, name, **arguments))

    assert not judge(dataclasses.replace(form, forced=["weather"]), markers)(now)
    if style in (Style.LLAMA, Style.HARMONY):
        assert not allows(f"{now}\n{now}") and not allows(now * 2)
    else:
        assert allows(twice := written(style, "now", times=2))
        assert not judge(dataclasses.replace(form, is_parallel=False), markers)(twice)


@pytest.mark.parametrize("style", [Style.FENCED, Style.PYTHON])
def test_any_of_the_optional_arguments_may_be_left_out(style):
    for required in [], ["b c"]:
        schema = {"properties": dict.fromkeys(["a", "b c", "d"], True), "required": required}
        allows = judge(ReplyForm(Opening(), style, {"f": schema}, ["f"]))
        for keys in itertools.product(["", "a"], ["", "b c"], ["", "d"]):
            call = written(style, "f", **dict.fromkeys(filter(None, keys), 1))
            assert allows(call.replace("b c", '"b c"')) == ({*required} <= {*keys})


def test_pythons_strings_may_have_single_quotes():
    allows = judge(form_of(Style.PYTHON, forced=["weather"]))
    call = r"<|tool_call_start|>[weather(city='a\'\n', hours=['C', '1'])]<|tool_call_end|>"
    assert (
        allows(call) and not allows(call.replace("C", "F")) and not allows(call.replace("\\", ""))
    )


@each_kind_of_marker
def test_strings_are_fenced_at_any_depth(markers):
    record = {"type": "object", "properties": {"b": {"type": "string"}, "c": {"enum": ["x", 1]}}}
    schema = {"properties": {"a": {"type": "array", "items": record}}}
    allows = judge(ReplyForm(Opening(), Style.FENCED, {"f": schema}, ["f"]), markers)
    assert allows(written(Style.FENCED, "f", a=[{"b": "", "c": "x"}, {"c": 1}]))
    assert not any(allows(written(Style.FENCED, "f", a=[x])) for x in ({"b": 1}, {"c": "1"}, "b"))


@each_kind_of_marker
def test_in_harmony_an_answer_or_a_call_has_a_header_and_may_follow_reasoning(markers):
    one, call = grammar.definition(regex="1"), f"{TO_NOW}{{}}"
    for form in form_of(Style.HARMONY), ReplyForm(form_of(Style.HARMONY).opening):
        allows = judge(form, markers, one)
        assert allows(f"{FINAL}1") and allows(f"{ANALYSIS}a <{NEXT}{FINAL}1")
        assert not any(map(allows, ["1", f"{FINAL}2", f"{ANALYSIS}1", f"{ANALYSIS}{NEXT}1"]))
        assert allows(f"{ANALYSIS}a{NEXT}{call}") == allows(call) == bool(form.style)
    allows = judge(form_of(Style.HARMONY, is_continued=True), markers, one)
    assert allows("1") and allows(NEXT + call) and not allows(call)
    assert judge(form_of(Style.HARMONY, True, True), markers, one)(f"a{NEXT}{FINAL}1")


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
