"""A client's mistake gets a 4xx that names it, and only those who may call are answered."""

import json
import re

import openai
import pytest

from jaxops._server import limits
from jaxops._server.call import ROUTES
from jaxops._server.guard import Guard
from tests.models.scripted import REPLY, VOCAB
from tests.server.support import CHAT, CONTEXT, HELLO, NAME, TEXT, Server

GOOD = {CHAT: {"messages": HELLO}, TEXT: {"prompt": ":"}, "/tokenize": {}, "/detokenize": {}}
LARGE = "a" * limits.GRAMMAR_CHARACTERS


def refusal(server, *request, **details):
    status, body = server.ask(*request, **details)
    assert body["error"].keys() == {"message", "type", "param", "code"}
    return status, body["error"]["message"]


MISTAKES = [
    (CHAT, {"messages": None}, "messages: Field required"),
    (CHAT, {"messages": []}, "messages: .* at least 1"),
    (CHAT, {"messages": HELLO * (limits.MESSAGES + 1)}, "messages: .* at most 4096"),
    (CHAT, {"messages": [{"content": "a"}]}, "'role'"),
    (CHAT, {"n": 0}, "n: "),
    (CHAT, {"n": limits.REPLIES + 1}, "n: .* 128"),
    (TEXT, {"n": 64, "prompt": [*"abc"]}, "limit of 128"),
    (CHAT, {"temperature": -1}, "temperature must be"),
    (CHAT, {"temperature": "hot"}, "temperature: "),
    (CHAT, {"top_p": 2, "stream": True}, "top_p must be"),
    (CHAT, {"max_tokens": -2}, "max_tokens: "),
    (CHAT, {"max_tokens": True}, "max_tokens: "),
    (CHAT, {"top_logprobs": 2}, "needs logprobs"),
    (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs: .* 20"),
    (CHAT, {"logit_bias": {"the": 1}}, "logit_bias.*'the'"),
    (CHAT, {"logit_bias": {VOCAB: 1}}, "outside the vocabulary"),
    (CHAT, {"stop": ["a"] * (limits.STOPS + 1)}, "stop: .* at most 64"),
    (CHAT, {"stop": "a" * (limits.STOP_CHARACTERS + 1)}, "stop.0: .* at most 256"),
    (CHAT, {"response_format": {"type": "xml"}}, "response_format.type"),
    (CHAT, {"response_format": {"type": "json_schema"}}, "json_schema is missing"),
    (CHAT, {"json_schema": {"const": LARGE}}, "json_schema: .* limit of 65536"),
    (CHAT, {"response_format": {"type": "json_schema", "json_schema": {"schema": {"a": LARGE}}}},
     "json_schema.schema: .* limit of 65536"),
    (CHAT, {"grammar": LARGE}, "grammar: .* limit"),
    (CHAT, {"tools": [{"name": LARGE}] * 4}, "tools: .* limit of 262144"),
    (CHAT, {"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
    (CHAT, {"regex": "("}, "regex"),
    (CHAT, {"tool_choice": "required"}, "none of the tools"),
    (CHAT, {"tools": [{"type": "web_search"}]}, "web_search"),
    (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
    (CHAT, {"chat_template_kwargs": {"bos_token": "a"}}, "cannot replace 'bos_token'"),
    (CHAT, {"functions": [{"name": "f"}]}, "functions is not supported"),
    (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template is not supported"),
    (CHAT, {"echo": True}, "echo is not supported"),
    (CHAT, {"samplers": ["top_k"]}, "samplers is not supported"),
    (CHAT, {"tools": [1] * 10**6}, "tools.0: Input should be"),
    (CHAT, {"logit_bias": {"one": 1}}, "must map token ids to numbers"),
    (CHAT, {"response_format": {"type": "json_schema", "json_schema": {}}}, "schema: Field req"),
    (CHAT, {"messages": [{"role": "assistant", "content": "a"}], "continue_final_message": False},
     "always continued"),
    (TEXT, {"suffix": "end"}, "suffix is not supported"),
    (TEXT, {"best_of": 3}, "best_of is not supported"),
    (TEXT, {"prompt": []}, "empty"),
    (TEXT, {"prompt": [1, "a"]}, "prompt: must be a text"),
    (TEXT, {"prompt": [HELLO]}, "prompt: must be a text"),
    (TEXT, {"prompt": [10**30]}, "outside the vocabulary"),
    (TEXT, {"prompt": [1] * CONTEXT}, "fills the context"),
    (TEXT, {"prompt": "a" * CONTEXT, "echo": True, "logprobs": 1}, "more than the context"),
    ("/tokenize", {}, "give a content"),
    ("/detokenize", {"tokens": [VOCAB]}, "outside the vocabulary"),
]  # fmt: skip


@pytest.mark.parametrize(("path", "mistake", "cause"), MISTAKES, ids=[x[2] for x in MISTAKES])
def test_a_mistake_is_named(server, path, mistake, cause):
    status, message = refusal(server, path, GOOD[path] | mistake)
    assert status == 400 and re.search(cause, message), message


@pytest.mark.parametrize(
    "data",
    [b"", b"{", b"[]", b"\xff", b'{"prompt": "\\ud800"}', b'{"prompt": NaN}', b"[" * 100_000],
    ids=lambda data: repr(data[:20]),
)
def test_a_body_that_is_no_json_object(server, data):
    assert {refusal(server, path, data)[0] for path in GOOD} == {400}


def test_no_value_of_any_field_is_the_servers_fault(server):
    nested = json.loads("[" * 150 + "]" * 150)
    values = [-1, 0, 1e-45, 3e38, -3e38, 10**40, True, "", "\0", [[]], [{}], {"a": nested}]
    for path, form in ROUTES.items():
        good = GOOD[path] | {"n_predict": 2, "temperature": 1}
        for name, field in form.model_fields.items():
            name = getattr(field.validation_alias, "choices", [name])[0]
            for value in values:
                status = server.fetch(path, good | {name: value}).status
                assert status in (200, 400, 404), (name, value)


def test_an_overlong_prompt_has_openais_code(client):
    with pytest.raises(openai.BadRequestError) as caught:
        client.completions.create(model=NAME, prompt="a" * 100_000, stream=True)
    assert caught.value.code == "context_length_exceeded"


def test_a_large_body_is_refused_before_it_has_come(server):
    announced = {"Content-Length": limits.BODY_BYTES + 1}
    assert refusal(server, CHAT, b"", announced) == (
        413,
        "the request is larger than the limit of 8 MiB",
    )
    assert refusal(server, CHAT, iter([b" " * (1 << 20)] * 9))[0] == 413


def test_a_body_that_breaks_off_or_stalls(server, monkeypatch):
    before = server.metrics().get("responses_total_400", 0)
    server.send(CHAT, b"{", {"Content-Length": 9}).close()
    server.wait_for(responses_total_400=before + 1)
    monkeypatch.setattr(limits, "STALL_SECONDS", 0.05)
    assert refusal(server, CHAT, b"{", {"Content-Length": 9})[0] == 408


def test_other_routes_and_methods(server):
    assert refusal(server, "/v1/embeddings", {}) == (404, "there is no route POST '/v1/embeddings'")
    assert refusal(server, CHAT)[0] == 405


@pytest.mark.parametrize(
    ("host", "status"),
    [
        *((host, 200) for host in ("localhost", "LOCALHOST:80", "127.0.0.2:1", "[::1]:8080")),
        *((host, 403) for host in ("a.test", "localhost.a.test", "127.0.0.1.a.test:1", "[", "")),
    ],
)
def test_only_loopbacks_names_are_hosts(server, host, status):
    assert server.ask("/v1/models", headers={"Host": host})[0] == status


@pytest.mark.parametrize("origin", ["https://a.test", "null", "http://127.0.0.1:1"])
def test_a_web_page_may_not_call(server, origin):
    simple = {"Origin": origin, "Content-Type": "text/plain"}  # A browser would not ask first.
    asking = {"Origin": origin, "Access-Control-Request-Method": "POST"}
    for response in (
        server.fetch(CHAT, GOOD[CHAT], simple),
        server.fetch(CHAT, None, asking, "OPTIONS"),
    ):
        assert response.status == 403 and "access-control-allow-origin" not in response.headers


def test_keys_and_the_pages_and_names_that_are_allowed(service):
    guard = Guard(hosts=["proxy.test"], origins=["https://chat.test"], keys=["first", "second"])
    with Server(service, guard) as server:
        reply = server.client.chat.completions.create(model=NAME, messages=HELLO)
        assert reply.choices[0].message.content == REPLY
        for key in "firs", "firstt", "FIRST":
            with pytest.raises(openai.AuthenticationError):
                server.client.with_options(api_key=key).models.list()
        for path in *GOOD, "/metrics", "/v1/models", "/tokenizer_info", "/other":
            assert refusal(server, path, GOOD.get(path), {"Authorization": "Bearer é"})[0] == 401
        assert server.ask("/health")[0] == 200

        page = {"Origin": "https://chat.test", "Host": "proxy.test:443"}
        asking = {"Access-Control-Request-Method": "POST"}
        asking["Access-Control-Request-Headers"] = "authorization"
        for response, status in [
            (server.fetch(CHAT, None, page | asking, "OPTIONS"), 200),
            (server.fetch(CHAT, GOOD[CHAT], page | {"Authorization": "bearer second"}), 200),
            (server.fetch(CHAT, GOOD[CHAT], page), 401),
        ]:
            assert response.status == status
            assert response.headers["access-control-allow-origin"] == page["Origin"]
        assert server.ask("/health", headers={"Origin": "https://a.test"})[0] == 403
