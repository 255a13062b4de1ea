"""What each route takes, and what that means to the engine, which checks the ranges."""

import json
import math
import sys
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
import pydantic_core
from pydantic import AfterValidator, AliasChoices, BeforeValidator, Field

from jaxops._engine.settings import MAX_LOGPROBS
from jaxops._server import errors, limits
from jaxops._server.errors import Refusal

# What OpenAI, vLLM or llama-server would act on and jaxops does not, with the values that do
# nothing. Any other unknown key is ignored.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "add_generation_prompt": (True,),
    "allowed_token_ids": (),
    "audio": (),
    "bad_words": ([],),
    "cache_salt": (),
    "chat_template": (),
    "documents": ([],),
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "grammar_lazy": (False,),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "include_stop_str_in_output": (False,),
    "lora": ([],),
    "modalities": (["text"],),
    "n_probs": (0,),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "reasoning_format": ("auto", "deepseek"),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "samplers": (),
    "skip_special_tokens": (True,),
    "structured_outputs": (),
    "suffix": ("",),
    "top_n_sigma": (-1, 0),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
    "web_search_options": (),
    "xtc_probability": (0,),
}
_NO_LIMIT = sys.maxsize


def parse(data: bytes) -> Any:
    errors.check_body_size(len(data))
    try:
        return pydantic_core.from_json(data, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        problem = str(error).replace("line 1 column", "column")  # It may be any line of a file.
        raise Refusal(400, "invalid_json", f"the request is not valid JSON: {problem}") from None


def _at_most(characters: int) -> AfterValidator:
    def check(value: Any) -> Any:
        if len(json.dumps(value, ensure_ascii=False, separators=(",", ":"))) > characters:
            raise ValueError(f"is larger than the limit of {characters} characters")
        return value

    return AfterValidator(check)


def _stops(given: Any) -> Any:
    stops = given if isinstance(given, list) else [given]
    return [stop for stop in stops if stop != ""]


def _prompts(given: Any) -> Any:
    prompts = given if isinstance(given, list) and given and type(given[0]) is not int else [given]
    for prompt in prompts:
        if not isinstance(prompt, str | list) or (
            isinstance(prompt, list) and any(type(token) is not int for token in prompt)
        ):
            raise ValueError("must be a text, a list of token ids, or a list of either")
    return prompts


def _biases(given: Any) -> Any:
    """Stops at the first mistake, which pydantic cannot do for a dict."""
    if not isinstance(given, dict):
        return given
    biases = {}
    for token, bias in given.items():
        try:
            biases[int(token)] = bias + 0.0
        except (TypeError, ValueError, OverflowError):
            message = f"must map token ids to numbers; got {token!r:.40}: {bias!r:.40}"
            raise ValueError(message) from None
    return biases


def _either(*names: str) -> Any:
    return Field(None, validation_alias=AliasChoices(*names))


_FAST = Field(fail_fast=True)  # Or a list of a million mistakes takes seconds to refuse.
_Schema = Annotated[dict[str, Any], _at_most(limits.GRAMMAR_CHARACTERS)]
_Grammar = Annotated[str, _at_most(limits.GRAMMAR_CHARACTERS)]
_Stop = Annotated[str, Field(max_length=limits.STOP_CHARACTERS)]
_Stops = Annotated[list[_Stop], Field(max_length=limits.STOPS), _FAST, BeforeValidator(_stops)]
_Top = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
_Messages = Annotated[list[dict[str, Any]], Field(min_length=1, max_length=limits.MESSAGES), _FAST]
_Tools = Annotated[list[dict[str, Any]], _FAST, _at_most(limits.TOOLS_CHARACTERS)]


class _Object(pydantic.BaseModel, strict=True):
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @pydantic.model_validator(mode="before")
    @classmethod
    def _null_means_absent(cls, given: Any) -> Any:
        is_object = isinstance(given, dict)
        return {key: x for key, x in given.items() if x is not None} if is_object else given

    @classmethod
    def of(cls, given: Any) -> Self:
        if not isinstance(given, dict):
            raise Refusal(400, "invalid_type", "the request's body must be a JSON object")
        for name, harmless in cls.unsupported.items():
            if given.get(name) not in (None, *harmless):
                raise Refusal(400, "unsupported_parameter", f"{name} is not supported", name)
        try:
            return cls.model_validate(given)
        except pydantic.ValidationError as error:
            first = error.errors(include_input=False)[0]
            param = ".".join(map(str, first["loc"]))
            problem = first["msg"].removeprefix("Value error, ")
            raise Refusal(400, "invalid_value", f"{param:.80}: {problem}", param) from None


class _StreamOptions(_Object):
    include_usage: bool = False


class _NamedSchema(_Object):
    definition: _Schema = Field(alias="schema")


class _ResponseFormat(_Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None
    definition: _Schema | None = Field(None, alias="schema")  # Where llama-server takes it.

    def wanted(self) -> dict[str, Any]:
        if self.json_schema is not None:
            return self.json_schema.definition
        if self.type == "json_schema" and self.definition is None:
            raise Refusal(400, "invalid_value", "json_schema is missing", "response_format")
        return self.definition or {"type": "object"}


class _Passed(_Object):
    """Those that the engine takes by these names."""

    n: int = Field(1, ge=1, le=limits.REPLIES)
    stop: _Stops | None = None
    stop_token_ids: list[int] | None = Field(None, max_length=limits.STOPS)
    ignore_eos: bool | None = None
    min_new_tokens: int | None = _either("min_tokens")
    temperature: float | None = None
    top_k: int | None = None
    typical_p: float | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = _either("repetition_penalty", "repeat_penalty")
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    penalty_window: int | None = _either("repeat_last_n")
    mirostat: int | None = None
    tau: float | None = _either("mirostat_tau")
    eta: float | None = _either("mirostat_eta")
    json_schema: _Schema | None = None
    regex: _Grammar | None = None
    grammar: _Grammar | None = None
    max_new_tokens: Annotated[int, Field(ge=-1)] | None = _either(
        "max_completion_tokens", "max_tokens", "n_predict"
    )


class Generation(_Passed):
    """What chats and completions have in common."""

    unsupported = _UNSUPPORTED
    default_length: ClassVar[int] = _NO_LIMIT

    model: str = ""
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    seed: int = -1
    logit_bias: Annotated[dict[int, float], BeforeValidator(_biases)] = {}
    response_format: _ResponseFormat | None = None
    best_of: int | None = None

    @property
    def prompts(self) -> list[Any]:
        raise NotImplementedError

    def settings(self) -> dict[str, Any]:
        """Those that the request gives."""
        given = {name: x for name in _Passed.model_fields if (x := getattr(self, name)) is not None}
        for name, meaning in (
            ("max_new_tokens", _NO_LIMIT),
            ("penalty_window", _NO_LIMIT),
            ("top_k", 0),
        ):
            if given.get(name) == -1:
                given[name] = meaning
        if self.grammar == "":  # As llama-server's clients say that they have none.
            del given["grammar"]
        if self.best_of not in (None, 1, self.n):
            raise Refusal(400, "unsupported_parameter", "best_of is not supported", "best_of")
        if self.response_format and self.response_format.type != "text":
            if self.json_schema is not None:
                raise Refusal(400, "invalid_value", "give response_format or json_schema, not both")
            given["json_schema"] = self.response_format.wanted()
        # OpenAI's documented way to ban a token.
        biases = {token: -math.inf if x <= -100 else x for token, x in self.logit_bias.items()}
        return given | {
            "logit_bias": biases,
            "seed": None if self.seed == -1 else self.seed % 2**64,
        }


class Completion(Generation):
    unsupported = _UNSUPPORTED | {"add_special_tokens": (True,), "tools": ([],)}
    default_length = 16

    prompt: Annotated[list[Any], BeforeValidator(_prompts)]
    echo: bool = False
    logprobs: _Top | None = None

    @property
    def prompts(self) -> list[Any]:
        if len(self.prompt) * self.n > limits.REPLIES:
            message = f"the number of prompts, times n, is over the limit of {limits.REPLIES}"
            raise Refusal(400, "invalid_value", message, "prompt")
        return self.prompt

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"logprobs": self.logprobs}


class Chat(Generation):
    unsupported = _UNSUPPORTED | {"add_special_tokens": (False,), "echo": (False,)}

    messages: _Messages
    logprobs: bool = False
    top_logprobs: _Top = 0
    tools: _Tools = []
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    continue_final_message: bool = True
    chat_template_kwargs: dict[str, Any] = {}

    @property
    def prompts(self) -> list[Any]:
        return [self.messages]

    def settings(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise Refusal(400, "invalid_value", "top_logprobs needs logprobs", "top_logprobs")
        if not self.continue_final_message and self.messages[-1].get("role") == "assistant":
            message = "a last message from the assistant is always continued"
            raise Refusal(400, "unsupported_parameter", message, "continue_final_message")
        arguments: dict[str, Any] = {}
        if effort := self.reasoning_effort:  # Templates know it by one name or the other.
            arguments = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        own = {
            "chat": True,
            "logprobs": self.top_logprobs if self.logprobs else None,
            "tools": self.tools or None,
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "template_arguments": arguments | self.chat_template_kwargs or None,
        }
        return super().settings() | {name: x for name, x in own.items() if x is not None}


class Tokenize(_Object):
    """`content` is llama-server's, and adds no BOS by default. `prompt` is vLLM's, and does."""

    content: str | None = None
    prompt: str | None = None
    messages: _Messages | None = None
    tools: _Tools = []
    chat_template_kwargs: dict[str, Any] = {}
    add_special_tokens: bool | None = _either("add_special_tokens", "add_special")
    parse_special: bool = True
    with_pieces: bool = False


class Detokenize(_Object):
    tokens: Annotated[list[int], _FAST]
