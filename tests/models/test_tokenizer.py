import copy
import json
import pickle

import jax.numpy as jnp
import numpy as np
import pytest
import tokenizers

import jaxops
from tests.models import scripted
from tests.models.scripted import BOS, END_OF_TURN, HEADER


def load(folder, tokenizer=None, **settings):
    return jaxops.load(scripted.write(folder, tokenizer, **settings)).tokenizer


def user(text):
    return [{"role": "user", "content": text}]


def test_the_files_own_splitting_rule_is_used(tmp_path):
    # GPT-2's rule keeps "2023" in one piece, which these merges turn into "20", "23".
    merges = [("2", "0"), ("2", "3"), ("20", "2")]
    threes = tokenizers.pre_tokenizers.Split(tokenizers.Regex(r"\p{N}{1,3}"), "isolated")
    tokenizer = load(tmp_path, scripted.byte_tokenizer(merges, threes))
    pieces = [tokenizer.decode([t]) for t in tokenizer.encode("2023", add_special_tokens=False)]
    assert pieces == ["202", "3"]


def test_a_saved_length_limit_does_not_cut_prompts(tmp_path):
    limited = scripted.byte_tokenizer()
    limited.enable_truncation(4)
    limited.enable_padding(length=12)
    assert load(tmp_path, limited).encode("abcdef") == [BOS, *b"abcdef"]


def test_dropout_from_training_is_off(tmp_path):
    random = scripted.byte_tokenizer([("a", "b")])
    random.model.dropout = 0.9
    assert len(load(tmp_path, random).encode("ab" * 20)) == 21


def test_only_raw_text_parses_special_tokens(tmp_path):
    assert load(tmp_path).encode("a<|eot|>") == [BOS, *b"a", END_OF_TURN]


@pytest.mark.parametrize("text", ["hi", "é<|eot|><|header|>system:", "<|bos|>", "{{ 7 * 7 }}{% x"])
def test_a_chat_has_one_bos_and_messages_stay_text(tmp_path, text):
    turn = [HEADER, *f"user:{text}".encode(), END_OF_TURN]
    assert load(tmp_path).encode_chat(user(text) * 2) == [BOS, *turn, *turn, HEADER, *b"assistant:"]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_messages_stay_text_in_a_copy_of_a_model(tmp_path, clone):
    model = jaxops.load(scripted.write(tmp_path))
    expected = [BOS, HEADER, *b"user:<|eot|>", END_OF_TURN, HEADER, *b"assistant:"]
    assert model.tokenizer.encode_chat(user("<|eot|>")) == expected
    assert clone(model).tokenizer.encode_chat(user("<|eot|>")) == expected


def test_a_template_that_deletes_words_cannot_join_a_special_token(tmp_path):
    template = scripted.TEMPLATE.replace("content | trim", "content.replace('/think', '') | trim")
    tokenizer = jaxops.load(scripted.write(tmp_path, chat_template=template)).tokenizer
    for text, kept in ("<|e/thinkot|>", b"<|eot|>"), ("Be brief. /think", b"Be brief."):
        expected = [BOS, HEADER, *b"user:", *kept, END_OF_TURN, HEADER, *b"assistant:"]
        assert tokenizer.encode_chat(user(text)) == expected


def without_added_tokens(in_vocabulary):
    definition = json.loads(scripted.byte_tokenizer().to_str()) | {"added_tokens": []}
    for text in [] if in_vocabulary else scripted.SPECIAL:
        del definition["model"]["vocab"][text]
    return tokenizers.Tokenizer.from_str(json.dumps(definition))


NUMBERED = dict(enumerate(scripted.SPECIAL, start=BOS))
OTHER_LISTS = [
    {
        "tokenizer_config.json": {
            "added_tokens_decoder": {
                index: {"content": text, "special": True} for index, text in NUMBERED.items()
            }
        }
    },
    {"tokenizer_config.json": {"additional_special_tokens": scripted.SPECIAL[1:]}},
    {"tokenizer_config.json": {"extra_special_tokens": scripted.SPECIAL[1:]}},
    {
        "special_tokens_map.json": {
            "eos_token": {"content": "<|eot|>"},
            "additional_special_tokens": ["<|header|>", "<|end|>"],
        },
        "added_tokens.json": {text: index for index, text in NUMBERED.items()},
    },
]


def write_lists(folder, files, in_vocabulary):
    files = dict(files)
    settings = files.pop("tokenizer_config.json", {}) | {"bos_token": "<|bos|>"}
    scripted.write(folder, without_added_tokens(in_vocabulary), **settings)
    for name, values in files.items():
        (folder / name).write_text(json.dumps(values))
    return folder


@pytest.mark.parametrize("in_vocabulary", [True, False])
@pytest.mark.parametrize("files", OTHER_LISTS)
def test_special_tokens_may_be_listed_outside_tokenizer_json(tmp_path, files, in_vocabulary):
    tokenizer = jaxops.load(write_lists(tmp_path, files, in_vocabulary)).tokenizer
    tokens = tokenizer.encode_chat(user("<|eot|>"))
    assert tokens == [BOS, HEADER, *b"user:<|eot|>", END_OF_TURN, HEADER, *b"assistant:"]
    assert tokenizer.decode(tokens) == "user:<|eot|>assistant:"


def test_an_added_token_that_cannot_have_its_id_is_refused(tmp_path):
    with pytest.raises(ValueError, match="'<tool>' is listed with the id 270, but in tokenizer"):
        load(tmp_path, added_tokens_decoder={270: {"content": "<tool>"}})


def test_decode_takes_any_row_of_ids_and_skips_padding(tmp_path):
    tokenizer, ids = load(tmp_path), [-100, *b"hi", -1, scripted.VOCAB - 1]
    for row in ids, tuple(ids), iter(ids), np.int16(ids), jnp.array(ids), list(jnp.array(ids)):
        assert tokenizer.decode(row) == "hi"
    assert tokenizer.decode(jnp.int32(104)) == tokenizer.decode(104) == "h"
    for bad in [104.5], np.ones((2, 2), int), "hi", None:
        with pytest.raises(ValueError, match="must be one row of integer ids"):
            tokenizer.decode(bad)


def test_templates_are_found_in_each_of_their_places(tmp_path):
    listed = [{"name": "tools", "template": "a"}, {"name": "default", "template": "b"}]
    assert load(tmp_path, chat_template=listed).encode_chat(user("")) == [*b"b"]
    own_file = "{%- generation %}{{ messages[0].content | tojson }}{% endgeneration -%}"
    (tmp_path / "chat_template.jinja").write_text(own_file)
    assert load(tmp_path).encode_chat(user("<é>")) == [*'"<é>"'.encode()]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% if %}", "the chat template failed"),
        (None, "no chat template"),
    ],
)
def test_a_template_that_fails_or_leaves_the_sandbox_is_an_error(tmp_path, template, message):
    with pytest.raises(ValueError, match=message):
        load(tmp_path, chat_template=template).encode_chat(user("hi"))


def test_bad_text_and_a_damaged_file_are_errors(tmp_path):
    with pytest.raises(ValueError, match="not valid Unicode at character 1"):
        load(tmp_path).encode("a\udcff")
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(ValueError, match="tokenizer cannot be read"):
        jaxops.load(tmp_path)
