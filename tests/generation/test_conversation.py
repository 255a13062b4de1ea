import dataclasses

import pytest
import tokenizers

import jaxops
from jaxops._generation.conversation import Conversation
from jaxops._text.tokenizer import Tokenizer
from tests.generation.support import EXACT, perturbed
from tests.models import tiny

TEMPLATE = "{% for message in messages %}{{ message.content | trim }}!{% endfor %}"


def with_letters(model):
    """Each token is a character, so a reply is encoded as it was drawn."""
    letters = {chr(ord("!") + token): token for token in range(tiny.VOCAB)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(letters, []))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    return dataclasses.replace(model, tokenizer=Tokenizer(tokenizer.to_str(), TEMPLATE))


@pytest.mark.parametrize(("name", "drafts"), [("llama", True), ("hybrid", False)])
def test_a_turn_reads_only_what_is_new_and_answers_as_a_fresh_start_would(load, name, drafts):
    model = with_letters(load(name))
    settings = EXACT | {"temperature": 0.5}
    draft = perturbed(model, 0.15) if drafts else None
    conversation = Conversation(model, "AB", draft=draft, draft_tokens=3, **settings)
    messages = [{"role": "system", "content": "AB"}]
    # The last token of a reply is still unread, and then come "!", the message and "!".
    for text, read in [("CDE", 7), ("FG", 5), ("H", 4)]:
        messages.append({"role": "user", "content": text})
        reply = "".join(conversation.reply_to(text))
        assert reply == jaxops.generate(model, messages, chat=True, **settings).text
        assert conversation.completion.stats["prompt_tokens"] == read
        messages.append({"role": "assistant", "content": reply})


@pytest.mark.parametrize(
    ("name", "reply", "read"),
    [("llama", 12, 2), ("hybrid", 12, 4), ("mistral", 25, 2), ("mistral", 40, 4)],
)
def test_tokens_that_the_template_drops_are_forgotten(load, name, reply, read):
    """A long reply overwrites the beginning in a sliding window's ring of 36."""
    model = with_letters(load(name))
    questions_only = TEMPLATE.replace("in messages", "in messages if message.role == 'user'")
    tokenizer = dataclasses.replace(model.tokenizer, template=questions_only)
    model = dataclasses.replace(model, tokenizer=tokenizer)
    settings = EXACT | {"temperature": 0.5, "logit_bias": {33: -99}}  # "B"
    settings["max_new_tokens"] = reply
    conversation = Conversation(model, None, **settings)
    replies = ["".join(conversation.reply_to(text)) for text in "AB"]
    assert replies[1] == jaxops.generate(model, "A!B!", **settings).text
    assert conversation.completion.stats["prompt_tokens"] == read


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
