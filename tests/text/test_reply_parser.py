"""A reply's text, reasoning and calls, however it is cut."""

import json
import random
import time

import pytest

from jaxops._text.call_styles import Style
from jaxops._text.markers import Reasoning
from jaxops._text.reply_form import Opening, ReplyForm
from jaxops._text.reply_parser import ReplyParser
from tests.text.support import (
    ANALYSIS,
    ASIDE,
    FINAL,
    MARKERS,
    NEXT,
    OWN_MARKERS,
    TO_NOW,
    form_of,
    written,
)

FORMS = list(map(form_of, Style))
XML, HERMES, LLAMA, HARMONY, FENCED, PYTHON, NAMED, OPEN_LIST, TAGGED_LIST = FORMS
PLAIN, THINKING = ReplyForm(Opening()), ReplyForm(Opening(is_thinking=True))
NOW = {"name": "now", "arguments": {}}
CALL = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'


def parsed(form, pieces):
    parser = ReplyParser(form)
    text, reasoning, calls = zip(*map(parser.add, pieces), parser.add("", True), strict=True)
    return "".join(text), "".join(reasoning), [call for each in calls for call in each]


def however_cut(form, reply):
    whole = parsed(form, [reply])
    assert parsed(form, reply) == whole
    assert all(parsed(form, [reply[:n], reply[n:]]) == whole for n in range(len(reply)))
    return whole


@pytest.mark.parametrize(
    ("form", "reply", "expected"),
    [
        (PLAIN, "\n<think>\na \n b\n</think>\n\nc \n", ("c \n", "a \n b", [])),
        (PLAIN, "<think>a</thin", ("", "a</thin", [])),
        (THINKING, "a</think>b</think>", ("b</think>", "a", [])),
        (THINKING, "<think>a</think>", ("", "a", [])),
        (ReplyForm(Opening(True, True)), " a</think> b", ("b", " a", [])),
        (ReplyForm(Opening(False, True)), "<think>a", ("<think>a", "", [])),
        (HERMES, f"<think>{CALL}</think>\n{CALL}\n{CALL}\n", ("", CALL, [NOW, NOW])),
        (HERMES, f"a\n{CALL}\nb ", ("a\nb ", "", [NOW])),
        (HERMES, f'<tool_call>"\n</tool_call>{CALL}', ('<tool_call>"\n</tool_call>', "", [NOW])),
        (HERMES, '<tool_call>{"name": "now", "arguments": "{}"}', ("", "", [NOW])),
        (HERMES, '<tool_call>{"name": "now"}</tool_call>', ("", "", [NOW])),
        (ReplyForm(Opening(), Style.HERMES, is_parallel=False), f"{CALL}a{CALL}", ("", "", [NOW])),
        (LLAMA, '<|python_tag|> {"name": "now", "arguments": {}}\n', ("", "", [NOW])),
        (HARMONY, f"{ANALYSIS}a {NEXT}{FINAL} b\n", (" b\n", "a", [])),
        (HARMONY, f"{ANALYSIS}a{NEXT}{ANALYSIS}b{NEXT}<|channel|>fin", ("", "a\n\nb", [])),
        (HARMONY, f"{ASIDE}a{NEXT}<|channel|>commentary{FINAL}b{NEXT}c", ("a\n\nb", "", [])),
        (HARMONY, f"{ANALYSIS}a{NEXT}{ASIDE}b{NEXT}{TO_NOW}{{}}", ("b", "a", [NOW])),
        (HARMONY, "<|channel|>final <|constrain|>json<|message|>{}", ("{}", "", [])),
        (HARMONY, "<|channel|>commentary to=assistant<|message|>a", ("a", "", [])),
        (form_of(Style.HARMONY, False, True), " a ", (" a ", "", [])),
        (form_of(Style.HARMONY, True, True), f"a{NEXT}{FINAL}b", ("b", "a", [])),
        (FENCED, "<|channel>thought\na\n<channel|>b", ("b", "a", [])),
        (FENCED, "<|channel>thought\na<|tool_call>call:now{}<tool_call|>", ("", "a", [NOW])),
        (ReplyForm(Opening(reasoning=Reasoning.BRACKETS)), "[THINK]a[/THINK]b", ("b", "a", [])),
        (PYTHON, "<|tool_call_start|>[now(), now( )]<|tool_call_end|>a", ("a", "", [NOW, NOW])),
        (NAMED, "a[TOOL_CALLS]now[CALL_ID]a12345678[ARGS]{}", ("a", "", [NOW])),
        (OPEN_LIST, '[TOOL_CALLS] [{"name": "now", "id": "a12345678"}]', ("", "", [NOW])),
    ],
)
def test_a_reply_is_split(form, reply, expected):
    assert however_cut(form, reply) == expected


@pytest.mark.parametrize(
    ("form", "reply"),
    [
        (PLAIN, f" \n a <think>b</think> {CALL} "),
        (PLAIN, " <thin"),
        (HERMES, " a <tool_cal"),
        (HERMES, 'a\n<tool_call>\n{"name": "now", "argu'),
        (HERMES, '<tool_call>{"name": "now", "arguments": [1]}</tool_call> '),
        (HERMES, '<tool_call>{"name": "now", "arguments": {"a": NaN}}</tool_call>'),
        (HERMES, r'<tool_call>{"name": "\ud800"}</tool_call>'),
        (XML, CALL),
        (XML, "<tool_call><function=now><parameter=a>1</function></tool_call>"),
        (XML, "<tool_call><function=now>a</function></tool_call>"),
        (LLAMA, ' {"name": "Ann", "parameters": {}}'),
        (LLAMA, '{"name": "now"}'),
        (LLAMA, "<|python_tag|> print(1)"),
        (HARMONY, " tomorrow"),
        (HARMONY, f'{TO_NOW}{{"a'),
        (HARMONY, TO_NOW),
        (HARMONY, "<|channel|>analysis to=python<|message|>print(1)"),
        (ReplyForm(HARMONY.opening), f"{TO_NOW}{{}}"),
        (FENCED, '<|tool_call>call:now{a:<|"|>b}<tool_call|>'),
        (FENCED, "<|tool_call>call:now{a:b}<tool_call|>"),
        (FENCED, "<|tool_call>call:now"),
        (PYTHON, "<|tool_call_start|>[now(), now(1)]<|tool_call_end|>"),
        (PYTHON, "<|tool_call_start|>[now(a=1 + 1)]<|tool_call_end|>"),
        (PYTHON, "<|tool_call_start|>[]<|tool_call_end|>"),
        (NAMED, "[TOOL_CALLS]now[TOOL_CALLS]now[ARGS][]"),
        (NAMED, "[TOOL_CALLS]now[ARGS]"),
        (TAGGED_LIST, '<TOOLCALL>[{"name": "now"}, 1]</TOOLCALL>'),
    ],
)
def test_what_is_no_call_stays_as_it_is(form, reply):
    assert however_cut(form, reply) == (reply, "", [])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "arguments",
    [
        {"city": '\n é\\"</tool_call>\\\n', "days": 2, "rain": True, "zip": None},
        {"city": "12", "unit": "1", "zip": "12", "hours": [1], "other": 1.5},
        {"city": '"null"', "zip": ""},
        {"city": "f(a=True, 'b'):<|end|>[TOOL_CALLS]<tool_call|>", "x": {"y z": [-1e-9, "'"]}},
    ],
)
def test_a_call_is_read_as_the_template_writes_it(form, arguments):
    call = {"name": "weather", "arguments": arguments}
    assert however_cut(form, written(form.style, "weather", **arguments)) == ("", "", [call])


@pytest.mark.parametrize("style", [x for x in Style if x not in (Style.LLAMA, Style.HARMONY)])
@pytest.mark.parametrize(("is_parallel", "count"), [(True, 2), (False, 1)])
def test_several_calls_are_read_if_they_are_allowed(style, is_parallel, count):
    form = form_of(style, is_parallel=is_parallel)
    assert however_cut(form, written(style, "now", times=2)) == ("", "", [NOW] * count)


@pytest.mark.parametrize("value", ["'\"\\\n", "\0é\U000e0001\u200b", [None, {"a": (), "b": False}]])
def test_pythons_own_spelling_of_a_value_is_read(value):
    reply = f"<|tool_call_start|>[a.b-c(from = {value!r})]<|tool_call_end|>"
    expected = {"name": "a.b-c", "arguments": {"from": json.loads(json.dumps(value))}}
    assert however_cut(PYTHON, reply) == ("", "", [expected])


@pytest.mark.parametrize("form", FORMS)
def test_no_jumble_of_markers_depends_on_its_cuts(form):
    words = [*MARKERS, "<parameter=a>", "</parameter>", *'\\"{<a \n', written(form.style, "now")]
    words += [*OWN_MARKERS.get(form.style, []), "'", "<|end|>", ANALYSIS, "<|channel>thought"]
    rng = random.Random(0)
    for _ in range(300):
        reply = "".join(rng.choices(words, k=8))
        assert parsed(form, reply) == parsed(form, [reply])


def test_text_and_reasoning_are_not_held_back():
    parser = ReplyParser(HERMES)
    assert parser.add("<think>a <") == ("", "a", [])
    assert parser.add("/think>b <tool") == ("b", "", [])
    assert parser.add(CALL[5:]) == ("", "", [NOW])
    parser = ReplyParser(HARMONY)
    assert parser.add(f"{ANALYSIS}a") == ("", "a", [])
    assert parser.add(f"{NEXT}{FINAL}b") == ("b", "", [])


@pytest.mark.parametrize(
    ("start", "piece"), [("", " "), ("a", "\n"), ('<tool_call>"', "</tool_call>"), ("", CALL)]
)
def test_work_is_linear_in_the_reply(start, piece):
    def seconds(count):
        before = time.process_time()
        parsed(HERMES, [start, *[piece * 20] * count, piece * count * 20])
        return time.process_time() - before

    count = 4000 // len(piece) // 16
    assert seconds(16 * count) < 64 * max(seconds(count), 1e-3)
