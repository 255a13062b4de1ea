import dataclasses

import pytest

import jaxops
from jaxops._engine.conversation import Conversation
from tests.generation.support import EXACT, TEMPLATE, perturbed, with_letters


@pytest.mark.parametrize(("name", "drafts"), [("llama", True), ("hybrid", False)])
def test_a_turn_reads_only_what_is_new_and_answers_as_a_fresh_start_would(load, name, drafts):
    model = with_letters(load(name))
    settings = EXACT | {"temperature": 0.5}
    drafting = {"draft": perturbed(model, 0.15), "draft_tokens": 3} if drafts else {}
    conversation = Conversation(model, "AB" * 20, **drafting, **settings)
    messages = [{"role": "system", "content": "AB" * 20}]
    for text, cached in [("CDE" * 15, 0), ("FG" * 9, 96), ("H" * 20, 128)]:
        messages.append({"role": "user", "content": text})
        reply = "".join(conversation.reply_to(text))
        assert reply == jaxops.generate(model, messages, chat=True, **settings).text
        assert conversation.completion.stats["cached_tokens"] == cached
        messages.append({"role": "assistant", "content": reply})


@pytest.mark.parametrize("name", ["llama", "hybrid", "mistral"])
def test_tokens_that_the_template_drops_are_forgotten(load, name):
    model = with_letters(load(name))
    questions_only = TEMPLATE.replace("in messages", "in messages if message.role == 'user'")
    tokenizer = dataclasses.replace(model.tokenizer, template=questions_only)
    model = dataclasses.replace(model, tokenizer=tokenizer)
    settings = EXACT | {"temperature": 0.5, "max_new_tokens": 70}
    conversation = Conversation(model, None, **settings)
    replies = ["".join(conversation.reply_to(text * 55)) for text in "AB"]
    assert replies[1] == jaxops.generate(model, f"{'A' * 55}!{'B' * 55}!", **settings).text
    assert conversation.completion.stats["cached_tokens"] == 32


@pytest.mark.parametrize("name", ["llama", "hybrid"])
def test_a_full_context_drops_the_oldest_turns_and_keeps_the_system_message(load, name):
    model = with_letters(load(name))
    settings = EXACT | {"temperature": 0.5, "max_new_tokens": 4, "context_size": 32}
    conversation = Conversation(model, "AB", **settings)
    history, drops = [], []
    for text in "CDEFGH":
        with pytest.raises(ValueError, match="context size"):
            conversation.reply_to("I" * 30)
        reply = "".join(conversation.reply_to(text))
        drops.append(conversation.dropped_turns)
        history = [*history[2 * drops[-1] :], {"role": "user", "content": text}]
        messages = [{"role": "system", "content": "AB"}, *history]
        assert reply == jaxops.generate(model, messages, chat=True, **settings).text
        assert len(reply) == 4
        history.append({"role": "assistant", "content": reply})
    assert drops == [0, 0, 0, 0, 2, 0]
