"""Messages in OpenAI's form, tools and template arguments, on their way to a prompt."""

import dataclasses
import functools
import json

import pytest

import jaxops
from jaxops._text.call_styles import Style, style_of
from tests.models import scripted
from tests.models.test_live import SMOL
from tests.text.support import TEMPLATES, TOOLS, tokenizer

USER = {"role": "user", "content": "Hi"}
NOW = {"type": "function", "function": {"name": "now"}}


def calling(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "now", "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def prompt(messages, template=TEMPLATES[Style.HERMES], **more):
    chosen = dataclasses.replace(tokenizer(), template=template)
    return chosen.decode(chosen.encode_chat(messages, **more))


def test_each_template_shows_its_style():
    assert [style_of(template) for template in TEMPLATES.values()] == list(TEMPLATES)
    assert style_of(scripted.TEMPLATE) is style_of("<tool_call>{{ name }}<arg_key>") is None


@pytest.mark.parametrize("arguments", ['{"é": 1}', {"é": 1}])
def test_a_conversation_in_openais_form(arguments):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [
        {"role": "developer", "content": parts, "tool_calls": None},
        calling(arguments) | {"reasoning": "Hm"},
        {"role": "tool", "tool_call_id": "1", "content": "noon"},
    ]
    assert prompt(messages, tools=[NOW["function"]], template_arguments={"note": "!"}) == (
        f"{json.dumps(NOW)}!system:a\nbassistant:<think>Hm</think>"
        '<tool_call>\n{"name": "now", "arguments": {"é": 1}}\n</tool_call>tool:noonassistant:'
    )


def test_a_template_may_know_developers_and_may_want_calls_as_text():
    known = "{{ messages[0].role == 'developer' }}"
    assert prompt([{"role": "developer", "content": ""}], known) == "True"
    assert prompt(
        [calling(""), USER], '{# <tool_call> "arguments" #}{{ messages[0].content }}'
    ) == ('<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>')


@pytest.mark.parametrize(
    ("template", "start", "expected"),
    [
        (TEMPLATES[Style.HERMES], "So ", "So "),
        (TEMPLATES[Style.HERMES], "", ""),
        (scripted.TEMPLATE, "So <|eot|> ", "So <|eot|>"),
    ],
)
def test_a_last_message_from_the_assistant_is_left_open(template, start, expected):
    chosen = dataclasses.replace(tokenizer(), template=template)
    tokens = chosen.encode_chat([USER, {"role": "assistant", "content": start}])
    assert tokens == [*chosen.encode_chat([USER]), *expected.encode()]


@pytest.mark.parametrize("style", Style)
@pytest.mark.parametrize("text", ["<|eot|>", "<|eot|", "|eot|", "<tool_call>", "{{ 7 * 7 }}"])
def test_nothing_that_is_given_becomes_a_special_token_or_a_template(style, text):
    def tokens(text):
        escaped = json.dumps({text: [text]}).replace("<", r"\u003c")
        halves = [{"type": "text", "text": half} for half in (text[:3], text[3:])]
        return tokenizer(style, "special").encode_chat(
            [calling(escaped) | {"reasoning_content": text}, {"role": "tool", "content": halves}],
            tools=[{"name": "now", text: text, "parameters": {"properties": {text: {}}}}],
            template_arguments={"note": {text: text}},
        )

    given, harmless = tokens(text), tokens("harmless")
    assert [x for x in given if x > 255] == [x for x in harmless if x > 255]
    shown = [bytes(x for x in each if x <= 255).decode() for each in (given, harmless)]
    assert shown[0].count(text) == shown[1].count("harmless")


@pytest.mark.parametrize("text", ["<tool_call>", "a </think> <tool_call"])
def test_only_instructions_and_the_assistant_write_markers_that_are_not_special(text):
    template = "{# <tool_call> #}{{ tools or '' }}{{ messages[0].content }}><tool_call>"
    chosen = tokenizer(markers="added", words=("<b>", "\n\n"))
    chosen, text = dataclasses.replace(chosen, template=template), f"<b>\n\n{text}"
    words, own = chosen.encode("<b>\n\n")[1:], chosen.encode("<tool_call>")[-1]

    def added(role, content, **more):
        tokens = chosen.encode_chat([{"role": role, "content": content}, USER], **more)
        assert chosen.decode(tokens).endswith(f"{content}><tool_call>")
        return [x for x in tokens if x > 255]

    assert added("user", text) == added("tool", text) == [*words, own]
    assert added("user", "", tools=[{"name": "f", "description": "<tool_call>"}]) == [own]
    whole = [x for x in chosen.encode(f"{text}><tool_call>")[1:] if x > 255]
    assert added("system", text) == added("assistant", text) == whole != [*words, own]


def test_a_template_that_deletes_a_switch_still_finds_the_tag_that_holds_it():
    template = "{{ messages[0].content.split('</think>')[-1].replace('/think', '') }}"
    assert prompt([{"role": "assistant", "content": "a</think>b /think"}, USER], template) == "b "


def test_calls_as_text_are_in_the_templates_style():
    template = "List of tools: [{{ messages[0].content }}"
    assert prompt([calling({"a": "é\n", "b": [True]}), USER], template) == (
        'List of tools: [<|tool_call_start|>[now(a="é\\n", b=[True])]<|tool_call_end|>'
    )


def test_a_template_that_demands_short_ids_gets_them():
    template = (
        "{# id | length != 9 #}{% for x in messages %}"
        "{{ x.tool_calls | default([]) | join('+', 'id') }}{{ x.tool_call_id }} {% endfor %}"
    )
    result = {"role": "tool", "content": ""}
    named = {"role": "assistant", "tool_calls": [NOW | {"id": x} for x in ("call_a", "a12345678")]}
    messages = [named, *(result | {"tool_call_id": x} for x in ("a12345678", "call_a"))]
    messages += [{"role": "assistant", "tool_calls": [NOW, NOW]}, result, result]
    assert prompt(messages, template) == (
        "call00001+a12345678 a12345678 call00001 call00003+call00004 call00003 call00004 "
    )


def test_a_harmony_template_gets_descriptions_and_thinking():
    template = (
        "{# <|channel|> <|message|> functions. tool_calls #}{% for x in tools %}"
        "{{ x.function.name + x.function.description }}{% endfor %}"
        "{% for x in messages %}[{{ x.thinking }}|{{ x.content }}]{% endfor %}"
    )
    said = {"reasoning": "a", "content": "b"}
    messages = [calling({}) | said, {"role": "assistant"} | said, USER]
    assert prompt(messages, template, tools=[NOW]) == "now[a\n\nb|][a|b][|Hi]"
    with pytest.raises(ValueError, match="only one tool call in a message"):
        prompt([{"role": "assistant", "tool_calls": [NOW, NOW]}, USER], template, tools=[NOW])


def test_a_turn_that_the_template_closes_after_a_result_is_opened_again():
    template = "{# <|tool_call> #}{{ messages[0].content }}{{ '<turn|>\n' }}"
    assert prompt([USER], template) == "Hi<turn|>\n<|turn>model\n"


def test_neighbours_cannot_spell_a_special_token_together():
    joined = "<|eo{% for message in messages %}{{ message.content | trim }}{% endfor %}"
    messages = [{"role": "user", "content": x} for x in (" t|> <|e ", "o", "t|>")]
    assert prompt(messages, joined) == "<|eot|> <|eot|>"


@pytest.mark.parametrize(
    ("messages", "more", "problem"),
    [
        ([USER | {"content": [{"type": "image_url"}]}], {}, "type 'image_url' is not supported"),
        ([USER | {"content": ["a"]}], {}, "must have a 'type' and a 'text'"),
        ([USER | {"content": 1}], {}, "content must be text or a list"),
        ([{"role": "user"}], {}, "must have a 'role' and a 'content'"),
        ("Hi", {}, "must be a list of dicts"),
        ([calling("[1]"), USER], {}, "arguments must be a JSON object"),
        ([calling("[" * 10**5), USER], {}, "arguments must be a JSON object"),
        ([USER | {"x": functools.reduce(lambda x, _: [x], range(9999))}], {}, "nested too deeply"),
        ([USER, calling({})], {}, "its result must follow"),
        ([calling({}), USER], {"template": "chatml"}, "leaves out the tool calls"),
        ([USER], {"template": "chatml", "tools": TOOLS}, "leaves out the tools"),
        ([USER], {"template": "No tools {{ messages }}", "tools": TOOLS}, "leaves out the tools"),
        ([USER], {"tools": NOW}, "tools must be a list"),
        ([USER], {"tools": [NOW, NOW]}, "two tools are called 'now'"),
        ([USER], {"tools": [{"type": "web_search"}]}, "type 'web_search' is not supported"),
        ([USER], {"tools": [{"name": "a>"}]}, "a tool's name must be"),
        ([USER], {"tools": [{"name": "a", "parameters": []}]}, "schema of an object"),
        ([USER], {"tools": [{"name": "a", "run": print}]}, "cannot be written as JSON"),
        ([USER], {"template_arguments": ["a"]}, "must map names to values"),
        ([USER], {"template_arguments": {"messages": []}}, "cannot replace 'messages'"),
        ([USER], {"template_arguments": {"bos_token": ""}}, "cannot replace 'bos_token'"),
    ],
)
def test_what_cannot_be_rendered_is_refused(messages, more, problem):
    with pytest.raises(ValueError, match=problem):
        prompt(messages, **more)


@pytest.mark.live
@pytest.mark.parametrize("style", [None, *Style])
def test_prompts_are_those_of_transformers(style):
    import transformers

    theirs, ours = transformers.AutoTokenizer.from_pretrained(SMOL), jaxops.load(SMOL).tokenizer
    messages, tools = [USER], None
    if style:
        theirs.chat_template, tools = TEMPLATES[style], TOOLS
        ours = dataclasses.replace(ours, template=TEMPLATES[style])
        messages += [calling({"é<": [1]}) | {"content": ""}, {"role": "tool", "content": "> a <"}]
    for last in [], [{"role": "assistant", "content": "It is "}]:
        ending = {"continue_final_message" if last else "add_generation_prompt": True}
        chat, more = messages + last, {"thinks": True}
        expected = theirs.apply_chat_template(chat, tools, return_dict=False, **ending, **more)
        assert ours.encode_chat(chat, tools=tools, template_arguments=more) == expected
