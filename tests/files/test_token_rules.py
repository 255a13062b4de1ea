"""Which tokens end a reply and which are banned: in a folder, in GGUF, and once converted."""

import json

import pytest

import jaxops
from jaxops._models.saving import save_gguf
from tests.files import samples
from tests.models import scripted, tiny
from tests.models.scripted import BOS, END_OF_TEXT, END_OF_TURN, HEADER, REPLY

SPELLED = {END_OF_TEXT, END_OF_TURN}
ADDED = HEADER + 1


def folder(path, generation, added=(), config=(), **tokenizer_config):
    tokenizer = scripted.byte_tokenizer()
    tokenizer.add_special_tokens(list(added))
    path = scripted.write(path / "model", tokenizer, **tokenizer_config)
    (path / "generation_config.json").write_text(json.dumps(generation))
    settings = json.loads((path / "config.json").read_text())
    (path / "config.json").write_text(json.dumps(settings | dict(config)))
    return path


def as_gguf(source):
    save_gguf(source, source.with_suffix(".gguf"), "f32")
    return source.with_suffix(".gguf")


def test_the_reply_ends_at_the_tokenizers_eos_and_a_suppressed_token_never_comes(tmp_path):
    model = jaxops.load(
        folder(tmp_path, {"eos_token_id": BOS, "suppress_tokens": [ord("a")]}, eos_token="!")
    )
    favoured = {ord("a"): 5.0}  # Too little to turn the script, but it wins over any other token.
    scripted_reply, other = jaxops.generate(
        model, ["say:", "a"], logit_bias=favoured, max_new_tokens=32
    )
    assert (scripted_reply.text, scripted_reply.finish_reason) == (REPLY[:-1], "stop")
    assert len(other.tokens) == 32 and ord("a") not in other.tokens


@pytest.mark.parametrize(
    ("files", "ends"),
    [
        ({"generation": {}}, {2}),
        ({"eos_token": {"content": "<|header|>"}}, {7, HEADER}),
        ({"config": {"eos_token_id": [HEADER, 9]}}, {7, HEADER}),  # 9 is an ordinary token.
        ({"generation": {"eos_token_id": 7, "stop_strings": "<|header|>"}}, {7, HEADER}),
        ({"added": ["<|im_end|>", "<|im_start|>", "<|file_sep|>"]}, {7, ADDED, ADDED + 2}),
        ({"added": ["</s>", "<|tool_response>"]}, {7, ADDED + 1}),
        ({"added": ["</s>", "<end_of_turn>"]}, {7, ADDED + 1}),
        ({"generation": {"eos_token_id": [5, 6, 7, 8, 9]}}, {5, 6, 7, 8, 9}),
    ],
)
def test_every_end_token_of_a_folder_is_found_and_written(tmp_path, files, ends):
    source = folder(tmp_path, **{"generation": {"eos_token_id": 7}} | files)
    for path in (source, as_gguf(source)):
        assert set(jaxops.load(path).config.end_tokens) == ends | SPELLED


def test_end_tokens_get_the_names_that_llama_cpp_reads_while_there_are_any(tmp_path):
    source = folder(tmp_path, {"eos_token_id": [*range(10, 16)]}, ["<|file_sep|>"], eos_token="!")
    with pytest.warns(UserWarning, match="no place for 2 of the end tokens, such as 14"):
        path = as_gguf(source)
    fields = samples.gguf.GGUFReader(path).fields
    names = ["eos", "eot", "eom", "fim_pad", "fim_rep"]
    ids = [fields[f"tokenizer.ggml.{name}_token_id"].contents() for name in names]
    assert ids == [ord("!"), 10, 11, 12, 13]
    assert "tokenizer.ggml.fim_sep_token_id" not in fields  # The vocabulary has its own.
    assert set(jaxops.load(path).config.end_tokens) == {*ids, 14, 15, ADDED, *SPELLED}


def test_a_gguf_file_ends_where_llama_cpp_does(tmp_path):
    keys = samples.byte_vocabulary() | {"tokenizer.ggml.fim_sep_token_id": 9}
    keys["tokenizer.ggml.tokens"][200:202] = ["<turn|>", "<reponame>"]  # Whatever their type.
    model = jaxops.load(samples.write(tmp_path / "m.gguf", keys=keys))
    assert set(model.config.end_tokens) == {9, 200, 201, *SPELLED}


def test_what_ends_only_a_part_of_a_reply_is_no_end_token_and_html_is_text(tmp_path):
    keys = samples.byte_vocabulary()
    keys["tokenizer.ggml.tokens"][200:204] = ["<|return|>", "<|call|>", "<end_of_turn>", "</s>"]
    model = jaxops.load(samples.write(tmp_path / "m.gguf", keys=keys))
    assert set(model.config.end_tokens) == {200, 201, 202, END_OF_TURN}  # Though <|end|> is named.
    assert model.tokenizer.decode([202, 203]) == "</s>"


def test_banned_tokens_are_read_from_each_place_and_written(tmp_path):
    source = tiny.write(tmp_path / "model", "llama", suppress_tokens=[3])
    assert jaxops.load(source).config.suppressed_tokens == (3,)
    generation = {"suppress_tokens": [5, 4], "bad_words_ids": [[6], [2]], "temperature": 0.6}
    (source / "generation_config.json").write_text(json.dumps(generation))
    for path in (source, as_gguf(source)):
        assert jaxops.load(path).config.suppressed_tokens == (5, 4, 6)  # 2 is EOS.
    written = samples.gguf.GGUFReader(path).fields["tokenizer.ggml.suppress_tokens"]
    assert written.types[-1] == samples.gguf.GGUFValueType.INT32  # llama.cpp takes no other.


@pytest.mark.parametrize(
    ("key", "harmless", "value"),
    [
        ("begin_suppress_tokens", [], [5]),
        ("bad_words_ids", [], [[5, 6]]),
        ("sequence_bias", None, [[[5], -2.0]]),
        ("forced_bos_token_id", None, 0),
        ("stop_strings", [], ["User:"]),
    ],
)
def test_other_rules_are_refused_by_name(tmp_path, key, harmless, value):
    assert jaxops.load(folder(tmp_path, {key: harmless})).config.suppressed_tokens == ()
    with pytest.raises(ValueError, match=f"generation_config.json: {key}"):
        jaxops.load(folder(tmp_path, {key: value}))


def test_a_taste_in_length_or_repetition_does_not_keep_a_model_from_loading(tmp_path):
    source = folder(tmp_path, {"no_repeat_ngram_size": 3, "min_length": -1, "min_new_tokens": 8})
    with pytest.warns(UserWarning, match="suggests no_repeat_ngram_size, min_new_tokens, which"):
        assert jaxops.load(source).tokenizer
