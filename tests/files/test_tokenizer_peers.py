"""Encoding, decoding and streaming, against llama.cpp for GGUF and transformers for folders."""

import contextlib
import itertools
import json
import random
import socket
import subprocess
import time
import urllib.request

import pytest
from tokenizers import AddedToken, pre_tokenizers

import jaxops
from jaxops._models.saving import save_gguf
from tests.files import vocabularies
from tests.files.vocabularies import AWKWARD
from tests.generation.support import streamed
from tests.models.test_tokenizer import OTHER_LISTS, user, write_lists

pytestmark = pytest.mark.usefixtures("quick_compiles")

CONTROL = ["<s>", "<|end|>", "<｜tôur｜>"]
USER_DEFINED = ["<think>", "<café>", "<日 本>"]
TEMPLATE = "{% for m in messages %}<｜tôur｜>{{ m.role }}: {{ m.content }}<|end|>\n{% endfor %}"
ENDINGS = ["a", "a ", "a\n", "é", "🦙", "a<think>", "<café>", "a<s>", "a" + "<｜tôur｜>" * 5]
# No token comes twice in one. Between them they start with every kind of token.
REPLIES = [
    " the name",
    "b",
    "\n",
    "日 é",
    "🦙!",
    "<think> x",
    "<café>ß",
    "<｜tôur｜> is<日 本>",
    " ",
]
KINDS = ["llama-bpe", "qwen2", "sentencepiece"]


def texts():
    rng = random.Random(0)
    atoms = [*AWKWARD, *(CONTROL + USER_DEFINED + ["  ", "▁", "<0x41>", "Ġ", "\0", "\ufffd"]) * 4]
    return ["".join(rng.choices(atoms, k=rng.randrange(9))) for _ in range(150)]


def folder(path, kind):
    engine = vocabularies.tokenizer("sentencepiece" if kind == "metaspace" else kind)
    if kind == "metaspace":  # As in Mistral's, no space is put after a special token.
        engine.normalizer = None
        engine.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    engine.add_special_tokens(CONTROL)
    engine.add_tokens([AddedToken(text, normalized=False) for text in USER_DEFINED])
    result = vocabularies.folder(path, engine)
    settings = {"bos_token": "<s>", "eos_token": "<|end|>", "chat_template": TEMPLATE}
    (result / "tokenizer_config.json").write_text(json.dumps(settings))
    return result


def gguf_file(path, kind):
    save_gguf(folder(path, kind), path / "model.gguf", "f32")
    return path / "model.gguf"


def assert_streams_continue(model, decode):
    """Whatever the prompt ends with, a reply's text is what it adds to the prompt's."""
    encode = model.tokenizer.encode
    for ending, text in itertools.product(ENDINGS, REPLIES):
        prompt, reply = encode(ending), [*dict.fromkeys(encode(text, add_special_tokens=False))]
        expected = decode(prompt + reply).removeprefix(decode(prompt))
        assert "".join(streamed(model, ending, reply)) == expected, (ending, text)


@pytest.mark.parametrize("kind", ["qwen2", "sentencepiece"])
@pytest.mark.parametrize("write", [folder, gguf_file])
def test_every_kind_of_token_decodes_to_its_text(tmp_path, write, kind):
    model = jaxops.load(write(tmp_path, kind))
    tokenizer = model.tokenizer
    for text in [*USER_DEFINED, *CONTROL, "\n🦙\ufffd é"]:
        tokens = tokenizer.encode(text, add_special_tokens=False)
        assert tokenizer.decode(tokens, skip_special_tokens=False) == text
    assert_streams_continue(model, tokenizer.decode)

    *prompt, third, fourth = tokenizer.encode("a𐍈")
    assert list(streamed(model, prompt, [third, fourth])) == ["𐍈"]
    newline = tokenizer.encode("a\n")[-1]
    assert list(streamed(model, prompt, [newline, third])) == ["\n", "\ufffd"]
    assert tokenizer.decode([newline, third]) == "\n\ufffd"

    turn = tokenizer.encode("b<｜tôur｜>the", add_special_tokens=False)
    assert "".join(streamed(model, "a", turn, stop="<｜tôur｜>the")).strip() == "b"


def test_a_message_with_a_special_tokens_spelling_gains_no_space(tmp_path):
    tokenizer = jaxops.load(folder(tmp_path, "metaspace")).tokenizer
    assert (
        tokenizer.decode(tokenizer.encode_chat(user("a") + user("<s>"))) == "user: a\nuser: <s>\n"
    )


@contextlib.contextmanager
def llama_server(path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["llama-server", "-m", path, "--host", "127.0.0.1", "--port", str(port)]
    command += ["-c", "256", "-t", "1", "-np", "1", "--no-warmup", "--log-disable"]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(route, **request):
        with direct.open(f"http://127.0.0.1:{port}/{route}", json.dumps(request).encode()) as reply:
            return json.load(reply)

    with subprocess.Popen(command) as server:
        try:
            for _ in range(1200):
                assert server.poll() is None
                with contextlib.suppress(OSError):  # It is still loading.
                    ask("tokenize", content="")
                    break
                time.sleep(0.05)
            yield ask
        finally:
            server.kill()


@pytest.mark.live
@pytest.mark.parametrize("kind", [*KINDS, "qwen35", "gpt-4o", "gemma4"])
def test_a_gguf_file_is_read_as_llama_cpp_reads_it(tmp_path, kind):
    model = jaxops.load(path := gguf_file(tmp_path, kind))
    ours = model.tokenizer
    control = set(ours.encode("".join(CONTROL) + "<|tool_response>" * (kind == "gemma4")))
    with llama_server(path) as ask:

        def encode(text, parse=True):
            return ask("tokenize", content=text, add_special=True, parse_special=parse)["tokens"]

        def decode(tokens):
            """It joins the tokens' pieces, and so keeps the space that starts a text."""
            return ask("detokenize", tokens=[t for t in tokens if t not in control])["content"]

        for text, parse in itertools.product(texts(), [True, False]):
            assert ours.encode(text, parse_special_tokens=parse) == encode(text, parse), text
        first = ours.encode("<think>")[-1]
        for token in range(vocabularies.VOCAB):
            tokens = [first, token]
            assert ours.decode(tokens) == decode(tokens)
        for tokens in ([first, *encode(text)] for text in texts()):
            everything = ask("detokenize", tokens=tokens)["content"]
            assert ours.decode(tokens, skip_special_tokens=False) == everything
        assert_streams_continue(model, decode)
        messages = user("Hi <café>")
        prompt = ask("apply-template", messages=messages)["prompt"]
        assert ours.encode_chat(messages) == encode(prompt)


@pytest.mark.live
@pytest.mark.parametrize("kind", [*KINDS, "metaspace"])
def test_a_folder_is_read_as_transformers_reads_it(tmp_path, kind):
    import transformers

    model = jaxops.load(path := folder(tmp_path, kind))
    ours, theirs = model.tokenizer, transformers.AutoTokenizer.from_pretrained(path)

    def decode(tokens, skip=True):
        # Its byte-level decoder takes the letters of an added token for bytes.
        return theirs.decode(tokens, skip_special_tokens=skip).replace("<caf\ufffd>", "<café>")

    for text, parse in itertools.product(texts(), [True, False]):
        tokens = theirs.encode(text, split_special_tokens=not parse)
        assert ours.encode(text, parse_special_tokens=parse) == tokens, text
        assert ours.decode(tokens, skip_special_tokens=parse) == decode(tokens, parse), text
    for token in range(vocabularies.VOCAB):
        assert ours.decode([token]) == decode([token])
    assert_streams_continue(model, decode)
    messages = user("Hi <café>")
    assert ours.encode_chat(messages) == theirs.apply_chat_template(messages, return_dict=False)


@pytest.mark.live
@pytest.mark.parametrize("in_vocabulary", [True, False])
@pytest.mark.parametrize("files", OTHER_LISTS)
def test_the_other_lists_of_tokens_are_read_as_transformers_does(tmp_path, files, in_vocabulary):
    import transformers

    path, text = write_lists(tmp_path, files, in_vocabulary), "a<|header|> <|eot|><|end|><|bos|>"
    ours, theirs = jaxops.load(path).tokenizer, transformers.AutoTokenizer.from_pretrained(path)
    tokens = theirs.encode(text)
    assert ours.encode(text) == tokens
    if "special_tokens_map.json" not in files:  # transformers 5 forgets that its list is special.
        assert ours.decode(tokens) == theirs.decode(tokens, skip_special_tokens=True)
