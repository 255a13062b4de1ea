"""The grammar of a chat's reply: the end of its reasoning, then tool calls or an answer."""

from jaxops._text import argument_grammar
from jaxops._text.call_styles import ARGUMENTS, CALL_ID, Style
from jaxops._text.lark import Lark, literal
from jaxops._text.markers import CHANNEL, CONSTRAIN, FUNCTIONS, MESSAGE, START, Reasoning
from jaxops._text.reply_form import Opening, ReplyForm
from jaxops._text.tokenizer import Tokenizer

_ID = "/[0-9A-Za-z]{9}/"


def definition(form: ReplyForm, answer: str | None, tokenizer: Tokenizer) -> str | None:
    """In Lark, as `answer` is, which a reply that calls no tool must match."""
    opening = form.opening
    is_harmony = opening.reasoning is Reasoning.HARMONY
    needs_header = is_harmony and (opening.is_thinking or not opening.is_continued)
    if not form.forced and not (answer and (form.style or opening.is_thinking or needs_header)):
        return answer
    lark, choices = Lark(tokenizer), []
    if answer is not None and not form.forced:
        header = lark.marked(f"{CHANNEL}final{MESSAGE}") * needs_header
        choices.append(f"{header} {lark.include(answer)}")
    if form.style:
        # A call is a message of its own, so one that is open ends first.
        ending = _next_message(lark) if is_harmony and not needs_header else ""
        choices.append(f"{ending} {_calls(lark, form, form.style)}")
    return lark.finished(f"{_reasoning(lark, opening)} ({' | '.join(choices)})")


def _reasoning(lark: Lark, opening: Opening) -> str:
    tags = opening.reasoning
    if tags is not Reasoning.HARMONY:
        return rf"{lark.text_to(tags.end)} /\n{{1,2}}/?" if opening.is_thinking else ""
    rest = f"{lark.text_to(tags.end)} {lark.marked(f'{START}assistant')}"
    if opening.is_continued:
        return rest if opening.is_thinking else ""
    return f"({lark.marked(tags.start)} {rest})?"


def _next_message(lark: Lark) -> str:
    return lark.marked(f"{Reasoning.HARMONY.end}{START}assistant")


def _calls(lark: Lark, form: ReplyForm, style: Style) -> str:
    call = lark.rule(" | ".join(_call(lark, form, name) for name in form.forced or form.schemas))
    start, end = lark.marked(style.start), lark.marked(style.end)

    def several(one: str, separator: str) -> str:
        return f"{one} ({separator} {one})*" if form.is_parallel else one

    match style:
        case Style.LLAMA | Style.HARMONY:  # Their templates take one call in a message.
            return call
        case Style.HERMES | Style.XML:
            return several(lark.rule(rf'{start} "\n" {call} "\n" {end}'), r'"\n"')
        case Style.FENCED | Style.NAMED:
            return several(lark.rule(f"{start} {call} {end}"), "")
    listed = several(call, '", "')
    return f'{start} " "? "[" {listed} "]" {end}'


def _call(lark: Lark, form: ReplyForm, name: str) -> str:
    assert form.style
    arguments = argument_grammar.of(lark, form.style, name, form.schemas[name])
    match form.style:
        case Style.XML:
            opening = literal(f"<function={name}>\n")
            return f'{opening} {arguments} "</function>"'
        case Style.FENCED:
            return f'{literal(f"call:{name}{{")} {arguments} "}}"'
        case Style.PYTHON:
            return f'{literal(f"{name}(")} {arguments} ")"'
        case Style.NAMED:
            identity = f"({lark.marked(CALL_ID)} {_ID})?"
            return f"{literal(name)} {identity} {lark.marked(ARGUMENTS)} {arguments}"
        case Style.HARMONY:  # Models put the recipient after the channel, and templates before it.
            to, channel = f" to={FUNCTIONS}{name}", f"{CHANNEL}commentary"
            headers = f"{channel}{to} {CONSTRAIN}json", f"{to}{channel} json"
            either = " | ".join(map(lark.marked, headers))
            return f"({either}) {lark.marked(MESSAGE)} {arguments}"
    key = "parameters" if form.style is Style.LLAMA else "arguments"
    opening = literal(f'{{"name": "{name}", "{key}": ')
    identity = rf'(", \"id\": \"" {_ID} "\"")?' if form.style is Style.OPEN_LIST else ""
    return f'{opening} {arguments} {identity} "}}"'
