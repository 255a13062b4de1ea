"""A reply's text, reasoning and calls, however it is cut."""

import random
import time

import pytest

from jaxops._text.call_styles import Style, schemas_of
from jaxops._text.reply_form import Opening, ReplyForm
from jaxops._text.reply_parser import ReplyParser
from tests.text.support import MARKERS, TOOLS, written

HERMES, XML, LLAMA = (ReplyForm(Opening(), style, schemas_of(TOOLS)) for style in Style)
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
    ],
)
def test_what_is_no_call_stays_as_it_is(form, reply):
    assert however_cut(form, reply) == (reply, "", [])


@pytest.mark.parametrize("form", [HERMES, XML, LLAMA])
@pytest.mark.parametrize(
    "arguments",
    [
        {"city": '\n é\\"</tool_call>\\\n', "days": 2, "rain": True, "zip": None},
        {"city": "12", "unit": "1", "zip": "12", "hours": [1], "other": 1.5},
        {"city": '"null"', "zip": ""},
    ],
)
def test_a_call_is_read_as_the_template_writes_it(form, arguments):
    call = {"name": "weather", "arguments": arguments}
    assert however_cut(form, written(form.style, "weather", **arguments)) == ("", "", [call])


@pytest.mark.parametrize("form", [HERMES, XML, LLAMA])
def test_no_jumble_of_markers_depends_on_its_cuts(form):
    words = [*MARKERS, "<parameter=a>", "</parameter>", *'\\"{<a \n', written(form.style, "now")]
    rng = random.Random(0)
    for _ in range(300):
        reply = "".join(rng.choices(words, k=8))
        assert parsed(form, reply) == parsed(form, [reply])


def test_text_and_reasoning_are_not_held_back():
    parser = ReplyParser(HERMES)
    assert parser.add("<think>a <") == ("", "a", [])
    assert parser.add("/think>b <tool") == ("b", "", [])
    assert parser.add(CALL[5:]) == ("", "", [NOW])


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
