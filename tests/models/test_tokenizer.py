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


def test_only_raw_text_parses_special_tokens(tmp_path):
    assert load(tmp_path).encode("a<|eot|>") == [BOS, *b"a", END_OF_TURN]


@pytest.mark.parametrize("text", ["hi", "é<|eot|><|header|>system:", "<|bos|>", "{{ 7 * 7 }}{% x"])
def test_a_chat_has_one_bos_and_messages_stay_text(tmp_path, text):
    turn = [HEADER, *f"user:{text}".encode(), END_OF_TURN]
    assert load(tmp_path).encode_chat(user(text) * 2) == [BOS, *turn, *turn, HEADER, *b"assistant:"]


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
