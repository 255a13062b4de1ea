"""What the `openai` client gets. After a colon, the model writes REPLY and an end token."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

from jaxops._engine.programs import Kind
from tests.models.scripted import BOS, END_OF_TURN, HEADER, REPLY, VOCAB
from tests.server.support import CHAT, CONTEXT, HELLO, NAME, TEXT

BYTES = list(REPLY.encode())
HELLO_IDS = [BOS, HEADER, *b"user:Hello", END_OF_TURN, HEADER, *b"assistant:"]
# The one token that follows has the logit of a one-hot row after the norm, and the others have 0.
LOGIT = (1 / VOCAB + 1e-3) ** -0.5
UNLIKELY = -np.log(np.exp(LOGIT) + VOCAB - 1)
LIKELY = UNLIKELY + LOGIT


def chat(client, messages=HELLO, **settings):
    return client.chat.completions.create(model=NAME, messages=messages, **settings)


def complete(client, prompt=":", **settings):
    return client.completions.create(model=NAME, prompt=prompt, **settings)


def texts(response):
    assert [choice.index for choice in response.choices] == list(range(len(response.choices)))
    return [x.text if hasattr(x, "text") else x.message.content for x in response.choices]


def test_the_model_is_listed_and_healthy(server, client):
    [model] = client.models.list()
    assert (model.id, model.object, model.max_model_len) == (NAME, "model", CONTEXT)
    assert client.models.retrieve(NAME) == model
    assert server.ask("/health") == (200, {"status": "ok"})
    with pytest.raises(openai.NotFoundError, match=f"this server has '{NAME}'"):
        client.chat.completions.create(model="gpt-4o", messages=HELLO)


def test_a_chat(client):
    response = chat(client)
    openai.types.chat.ChatCompletion.model_validate(response.to_dict())
    [choice], usage = response.choices, response.usage
    assert (choice.message.role, choice.message.content) == ("assistant", REPLY)
    assert (response.model, choice.finish_reason, choice.logprobs) == (NAME, "stop", None)
    assert (usage.prompt_tokens, usage.completion_tokens) == (len(HELLO_IDS), len(BYTES) + 1)
    assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens
    assert response.timings["predicted_per_second"] > 0


def test_a_streamed_chat(client):
    *chunks, last = chat(client, n=2, stream=True, stream_options={"include_usage": True})
    for chunk in *chunks, last:
        openai.types.chat.ChatCompletionChunk.model_validate(chunk.to_dict())
    assert len({chunk.id for chunk in [*chunks, last]}) == 1
    for index in range(2):
        own = [x for chunk in chunks for x in chunk.choices if x.index == index]
        assert len(own) > 1 and own[0].delta.content
        assert "".join(x.delta.content or "" for x in own) == REPLY
        assert [x.delta.role for x in own] == ["assistant"] + [None] * (len(own) - 1)
        assert [x.finish_reason for x in own] == [None] * (len(own) - 1) + ["stop"]
    assert last.choices == [] and not any(chunk.usage for chunk in chunks)
    assert last.usage.prompt_tokens == len(HELLO_IDS)
    assert last.usage.completion_tokens == 2 * (len(BYTES) + 1)


def test_the_events_on_the_wire(server):
    response = server.fetch(TEXT, {"prompt": ":", "max_tokens": 99, "stream": True, "stop": None})
    assert response.headers["content-type"].startswith("text/event-stream")
    *events, done, rest = response.data.decode("ascii").split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == REPLY


def test_each_form_of_prompt(client):
    assert texts(complete(client, "a")) == texts(complete(client, [*b"a"])) == ["a" * 16]
    for prompts in ["a", "c"], [[*b"a"], [*b"c"]]:
        response = complete(client, prompts, n=2, max_tokens=3)
        openai.types.Completion.model_validate(response.to_dict())
        assert texts(response) == ["aaa", "aaa", "ccc", "ccc"]
        assert {choice.finish_reason for choice in response.choices} == {"length"}
    assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (2, 12)


@pytest.mark.parametrize(
    ("settings", "text", "reason"),
    [
        ({"max_tokens": 3}, "[b]", "length"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "[b", "length"),
        ({"max_tokens": 10**30}, REPLY, "stop"),
        ({"stop": "{x}"}, "[b]é", "stop"),
        ({"stop": ["", *"ABCDEF", "日😀"]}, "[b]é{x} ", "stop"),
        ({"logit_bias": {ord("Q"): 50}, "max_tokens": 2}, "QQ", "length"),
        ({"logit_bias": {ord("b"): -100, ord("."): 1}}, "[.!", "stop"),
        ({"extra_body": {"stop_token_ids": [ord("]")]}}, "[b", "stop"),
        ({"extra_body": {"top_k": -1, "n_predict": 1, "user": "me", "grammar": ""}}, "[", "length"),
        ({"extra_body": {"repeat_penalty": 1.0, "n": None, "new": 1, "seed": -5}}, REPLY, "stop"),
    ],
)
def test_what_ends_or_steers_a_reply(client, settings, text, reason):
    [choice] = chat(client, **settings).choices
    assert (choice.message.content, choice.finish_reason) == (text, reason)
    parts = [chunk.choices[0] for chunk in chat(client, stream=True, **settings)]
    assert ("".join(x.delta.content or "" for x in parts), parts[-1].finish_reason) == (
        text,
        reason,
    )


def test_a_reply_ends_with_the_context(client):
    response = complete(client, [*b"a"] * (CONTEXT - 2), max_tokens=50)
    assert texts(response) == ["aa"] and response.choices[0].finish_reason == "length"


def test_a_seed_decides_the_draws_and_is_otherwise_fresh(client, service):
    def draw(**seed):
        return texts(complete(client, temperature=50, max_tokens=12, n=2, **seed))

    with ThreadPoolExecutor(6) as threads:
        seeded = list(threads.map(lambda seed: draw(seed=seed), [1, 2] * 3))
    alone = service.engine.generate(":", temperature=50, max_new_tokens=12, n=2, seed=1)
    assert seeded == [[x.text for x in alone], seeded[1]] * 3
    assert len({*seeded[0], *seeded[1], *draw(), *draw()}) == 8


def test_cached_tokens_are_counted_once_for_a_prompt(client):
    first, second = (complete(client, "cached " * 20, n=3, max_tokens=1).usage for _ in range(2))
    assert first.prompt_tokens == second.prompt_tokens == 141
    assert first.prompt_tokens_details.cached_tokens == 0
    assert second.prompt_tokens_details.cached_tokens == 96


def test_a_chats_log_probabilities(client):
    content = chat(client, logprobs=True, top_logprobs=3).choices[0].logprobs.content
    assert [x.bytes for x in content] == [[byte] for byte in BYTES]
    assert [x.token for x in content[:5]] == [*"[b]", r"bytes:\xc3", r"bytes:\xa9"]
    for entry in content:
        assert entry.top_logprobs[0].token == entry.token
        found = [x.logprob for x in (entry, *entry.top_logprobs)]
        np.testing.assert_allclose(found, [LIKELY] * 2 + [UNLIKELY] * 2, atol=1e-5)
    chunks = chat(client, logprobs=True, top_logprobs=3, stream=True)
    assert [x for chunk in chunks for x in chunk.choices[0].logprobs.content] == content


def test_echo_scores_the_prompt(client):
    settings = {"prompt": "é:[]", "echo": True, "logprobs": 1, "max_tokens": 3}
    [choice] = complete(client, **settings).choices
    found, accent = choice.logprobs, [r"bytes:\xc3", r"bytes:\xa9"]
    assert choice.text == "é:[]é{"
    assert found.tokens == ["<|bos|>", *accent, *":[]", *accent, "{"]
    assert found.text_offset == [0, 0, 0, 1, 2, 3, 4, 4, 5]
    assert found.token_logprobs[0] is found.top_logprobs[0] is None
    is_likely = np.array([0, 1, 0, 1, 0, 1, 1, 1], bool)
    expected = np.where(is_likely, LIKELY, UNLIKELY)
    np.testing.assert_allclose(found.token_logprobs[1:], expected, atol=1e-5)
    # So lm-eval tells whether a continuation is the greedy one.
    pairs = zip(found.token_logprobs[1:], found.top_logprobs[1:], strict=True)
    assert [own == max(top.values()) for own, top in pairs] == list(is_likely)

    parts = [chunk.choices[0] for chunk in complete(client, stream=True, **settings)]
    assert "".join(x.text for x in parts) == choice.text
    for name, column in found:
        assert [x for part in parts for x in getattr(part.logprobs, name)] == column


def test_echo_of_ids_adds_no_bos_and_keeps_the_end_token(client):
    prompts = [[*b"." * count, *b"!"] for count in range(11)]
    choices = complete(client, prompts, echo=True, logprobs=1, max_tokens=1).choices
    assert [x.logprobs.tokens for x in choices] == [[*"." * n, "!", "<|eot|>"] for n in range(11)]
    [choice] = complete(client, [BOS, *b"a"], echo=True, logprobs=0, max_tokens=0).choices
    assert (choice.text, choice.logprobs.text_offset) == ("<|bos|>a", [0, 7])
    assert texts(complete(client, "a", echo=True, max_tokens=2)) == ["aaa"]


def test_tokenizing_in_llama_servers_and_vllms_words(server):
    def tokens(**body):
        return server.ask("/tokenize", body)[1]["tokens"]

    assert tokens(content="a<|eot|>") == [97, END_OF_TURN]
    assert tokens(content="<|eot|>", parse_special=False) == [*b"<|eot|>"]
    assert tokens(prompt="a") == tokens(content="a", add_special=True) == [BOS, 97]
    assert tokens(prompt="a", add_special_tokens=False) == [97]
    assert tokens(messages=HELLO) == HELLO_IDS
    assert [x["piece"] for x in tokens(content="aé", with_pieces=True)] == ["a", [0xC3], [0xA9]]
    text = f"<|bos|>{REPLY}"
    answer = server.ask("/detokenize", {"tokens": [BOS, *BYTES]})
    assert answer == (200, {"content": text, "prompt": text})
    assert server.ask("/tokenizer_info")[1]["eos_token"] == "<|end|>"


def test_the_metrics_count_requests_and_tokens(server, client):
    before = server.metrics()
    usage = chat(client, n=2).usage
    assert server.ask(CHAT, {})[0] == 400
    gain = {name: value - before.get(name, 0) for name, value in server.metrics().items()}
    assert gain["prompt_tokens_total"] == usage.prompt_tokens
    assert gain["completion_tokens_total"] == usage.completion_tokens
    assert gain["first_token_seconds_count"] == gain["request_seconds_count"] == 1
    assert gain["responses_total_400"] == 1
    assert 0 < gain["first_token_seconds_sum"] < gain["request_seconds_sum"]
    assert before["cache_pages"] > 0 and before["process_resident_memory_bytes"] > 0


def test_after_warming_up_no_usual_request_compiles(client, service):
    for count, length in enumerate((1, 100, 300, 1000, 20), start=1):
        prompts = [f"{count}{place}" + "a" * length for place in range(count)]
        complete(client, prompts, max_tokens=3, temperature=1, logprobs=2)
    later = service.engine._batcher.target._programs.keys() - service.warm_programs
    assert {kind for kind, _ in later} <= {Kind.SCORE}
