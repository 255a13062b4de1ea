import json

import pytest
from tokenizers import AddedToken, normalizers, pre_tokenizers

import jaxops
from jaxops._models.saving import save_gguf
from tests.files import samples, vocabularies
from tests.files.samples import gguf
from tests.files.vocabularies import AWKWARD, PROSE
from tests.models.scripted import BOS, END_OF_TEXT, END_OF_TURN, HEADER


def load(tmp_path, keys):
    return jaxops.load(samples.write(tmp_path / "model.gguf", keys=keys))


def pieces(tokenizer, text):
    return [tokenizer.decode([token]) for token in tokenizer.encode(text, add_special_tokens=False)]


@pytest.mark.parametrize(
    ("pre", "expected"), [("dbrx", ["202", "3"]), ("gpt-2", ["20", "23"]), ("smollm", [*"2023"])]
)
def test_the_files_own_splitting_rule_is_used(tmp_path, pre, expected):
    keys = samples.byte_vocabulary([("2", "0"), ("2", "3"), ("20", "2")], pre)
    assert pieces(load(tmp_path, keys).tokenizer, "2023") == expected


def test_a_chat_has_one_bos_and_messages_stay_text(tmp_path):
    tokenizer = load(tmp_path, samples.byte_vocabulary()).tokenizer
    assert tokenizer.encode("a<|eot|>") == [BOS, *b"a", END_OF_TURN]
    turn = [HEADER, *"user:é<|eot|>".encode(), END_OF_TURN]
    chat = tokenizer.encode_chat([{"role": "user", "content": "é<|eot|>"}])
    assert chat == [BOS, *turn, HEADER, *b"assistant:"]


@pytest.mark.parametrize("adds_bos", [True, False])
@pytest.mark.parametrize("start", ["", "{{ bos_token }}"])
def test_a_chat_has_one_bos_if_the_file_or_its_template_asks_for_it(tmp_path, adds_bos, start):
    keys = samples.byte_vocabulary() | {
        "tokenizer.ggml.add_bos_token": adds_bos,
        "tokenizer.chat_template": start + "{{ messages[0].content }}",
    }
    chat = load(tmp_path, keys).tokenizer.encode_chat([{"role": "user", "content": "<|bos|>"}])
    assert chat == [BOS] * bool(adds_bos or start) + [*b"<|bos|>"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("mistral-v1", " [INST] S\n\nU [/INST] A </s> [INST] V [/INST]"),
        ("mistral-v3", "[INST] S\n\nU[/INST] A</s>[INST] V[/INST]"),
        ("mistral-v3-tekken", "[INST]S\n\nU[/INST]A </s>[INST]V[/INST]"),
        ("mistral-v7", "[SYSTEM_PROMPT] S[/SYSTEM_PROMPT][INST] U[/INST] A </s>[INST] V[/INST]"),
        ("mistral-v7-tekken", "[SYSTEM_PROMPT]S[/SYSTEM_PROMPT][INST]U[/INST]A </s>[INST]V[/INST]"),
        (
            "chatml",
            "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nU<|im_end|>\n<|im_start|>assistant\n"
            "A <|im_end|>\n<|im_start|>user\nV<|im_end|>\n<|im_start|>assistant\n",
        ),
    ],
)
def test_a_template_may_be_given_by_its_name(tmp_path, name, expected):
    keys = samples.byte_vocabulary() | {"tokenizer.chat_template": name}
    turns = [("system", "S"), ("user", "U"), ("assistant", "A "), ("user", "V")]
    messages = [{"role": role, "content": content} for role, content in turns]
    assert load(tmp_path, keys).tokenizer.encode_chat(messages) == [BOS, *expected.encode()]


def test_a_marker_that_llama_cpp_knows_is_special_whatever_its_type(tmp_path):
    keys = samples.byte_vocabulary()
    keys["tokenizer.ggml.tokens"] += ["<|im_end|>", "<|fim_prefix|>", "Ġé"]
    keys["tokenizer.ggml.token_type"] += [1, 4, 4]
    tokenizer = load(tmp_path, keys).tokenizer
    assert tokenizer.encode("<|im_end|><|fim_prefix|>Ġé") == [BOS, 260, 261, 262]
    assert tokenizer.decode([260, 261, 262]) == "Ġé"


def test_no_merge_makes_a_control_token_of_a_message(tmp_path):
    tokens = ["<unk>", "<s>", "</s>", "▁", "<", "/", "s", ">", "</", "s>"]
    keys = {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [2, 3, 3] + [1] * 7,
        "tokenizer.chat_template": "{{ messages[0].content }}",
    }
    chat = load(tmp_path, keys).tokenizer.encode_chat([{"role": "user", "content": "</s>"}])
    assert [tokens[token] for token in chat] == ["<s>", "▁", "</", "s>"]


def test_end_tokens_are_known_by_their_keys_and_by_their_spellings(tmp_path):
    keys = samples.byte_vocabulary()
    assert load(tmp_path, keys).config.end_tokens == (END_OF_TEXT, END_OF_TURN)
    keys["tokenizer.ggml.tokens"][HEADER] = "<|eot_id|>"
    assert load(tmp_path, keys).config.end_tokens == (END_OF_TEXT, END_OF_TURN, HEADER)


def test_sentencepiece_joins_the_best_pair_first_and_falls_back_to_bytes(tmp_path):
    scores = {"▁": -9, "a": -9, "b": -9, "c": -9, "ab": -2, "bc": -1, "▁a": -3, "▁▁": -5, "▁▁▁": -5}
    tokens = ["<unk>", "<s>", "</s>", "<0xC3>", "<0xA9>", *scores]
    keys = {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.scores": [float(scores.get(text, 0)) for text in tokens],
        "tokenizer.ggml.token_type": [2, 3, 3, 6, 6] + [1] * len(scores),
    }
    model = load(tmp_path, keys)
    ids = model.tokenizer.encode("abc    é")
    assert [tokens[i] for i in ids] == ["<s>", "▁a", "bc", "▁▁▁", "▁", "<0xC3>", "<0xA9>"]
    assert (model.tokenizer.decode(ids), model.config.end_tokens) == ("abc    é", (2,))


@pytest.mark.parametrize("kind", vocabularies.KINDS)
def test_a_written_tokenizer_gets_its_name_and_gives_the_same_tokens(tmp_path, kind):
    original, path = vocabularies.tokenizer(kind), tmp_path / "model.gguf"
    save_gguf(vocabularies.folder(tmp_path, original), path, "f32")
    models = {"sentencepiece": "llama", "gemma4": "gemma4"}
    key, name = ("model", models[kind]) if kind in models else ("pre", kind)
    assert gguf.GGUFReader(path).fields[f"tokenizer.ggml.{key}"].contents() == name
    copy = jaxops.load(path).tokenizer
    for text in (AWKWARD, PROSE, ""):
        tokens = original.encode(text).ids
        assert copy.encode(text) == tokens
        assert copy.decode([*tokens, vocabularies.VOCAB - 1]) == original.decode(tokens)


def test_a_gemma4_vocabulary_always_adds_bos(tmp_path):
    original = vocabularies.tokenizer("gemma4")
    original.post_processor = None
    folder, bos = vocabularies.folder(tmp_path, original), original.token_to_id("<s>")
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>"}))
    save_gguf(folder, tmp_path / "written.gguf", "f32")
    assert jaxops.load(tmp_path / "written.gguf").tokenizer.encode("") == [bos]
    keys = {"model": "gemma4", "tokens": [*"ab▁", "a▁"], "merges": ["a ▁"], "bos_token_id": 1}
    keys = {f"tokenizer.ggml.{x}": value for x, value in (keys | {"add_bos_token": False}).items()}
    assert load(tmp_path, keys).tokenizer.encode("a a") == [1, 3, 0]


@pytest.mark.parametrize(("name", "strips"), [("tuned", True), ("Phi-3", True), ("phi3", False)])
def test_the_name_says_whether_markers_swallow_spaces(tmp_path, name, strips):
    original, path = vocabularies.tokenizer("sentencepiece"), tmp_path / "model.gguf"
    original.add_special_tokens(["<unk>", "<|endoftext|>"])
    each = ["</s>", "<|end|>", "<think>"]
    original.add_special_tokens([AddedToken(x, rstrip=strips, normalized=False) for x in each])
    (tmp_path / name).mkdir()
    save_gguf(vocabularies.folder(tmp_path / name, original), path, "f32")
    copy = jaxops.load(path).tokenizer
    assert copy.encode(AWKWARD) == original.encode(AWKWARD).ids
    assert (copy.encode("<|end|>\na") == copy.encode("<|end|>a")) == strips


@pytest.mark.parametrize("name", ["chat_template.json", "processor_config.json"])
def test_a_processors_template_counts_if_the_tokenizer_has_none(tmp_path, name):
    folder = vocabularies.folder(tmp_path, vocabularies.tokenizer("gpt-2"))
    for file in name, "tokenizer_config.json":
        (folder / file).write_text(json.dumps({"chat_template": file}))
        assert jaxops.load(folder).tokenizer.template == file


def test_spacing_that_gguf_cannot_hold_gets_a_warning(tmp_path):
    original = vocabularies.tokenizer("gpt-2")
    original.add_special_tokens([AddedToken("<|user|>", rstrip=True)])
    with pytest.warns(UserWarning, match="the spaces beside '<.user.>'"):
        save_gguf(vocabularies.folder(tmp_path, original), tmp_path / "model.gguf", "f32")


@pytest.mark.parametrize(
    ("part", "value", "message"),
    [
        ("pre_tokenizer", pre_tokenizers.Whitespace(), "its pre-tokenizer has no known name"),
        ("normalizer", normalizers.Lowercase(), "it would give other tokens"),
    ],
)
def test_a_tokenizer_that_gguf_cannot_hold_is_refused(tmp_path, part, value, message):
    original = vocabularies.tokenizer("gpt-2")
    setattr(original, part, value)
    with pytest.raises(ValueError, match=message):
        save_gguf(vocabularies.folder(tmp_path, original), tmp_path / "model.gguf", "f32")
