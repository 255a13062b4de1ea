"""How `-p`, `-f`, `-sys` and stdin become a prompt."""

import re
import sys

import pytest

from tests.models.scripted import REPLY


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\r"), ("utf-8-sig", "\n"), ("utf-16", "\r\n")]
)
def test_a_file_is_read_as_people_save_it(request_of, tmp_path, pipe_in, encoding, newline):
    path, text = tmp_path / "a prompt.txt", "é 日\n[b]{x}\n"
    path.write_text(text, encoding, newline=newline)
    request = request_of("-f", path, "--cfg-negative-prompt-file", path, "-sysf", path)
    system, user = request["prompt"]
    assert system == {"role": "system", "content": text[:-1]}
    assert user == {"role": "user", "content": text}
    assert request["negative_prompt"] == text
    pipe_in(path.read_bytes())
    assert request_of("-f", "-")["prompt"] == text


@pytest.mark.parametrize("text", ["plain\n", "café\n"])
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"])
def test_a_wide_encoding_is_refused_by_name(run, folder, tmp_path, pipe_in, encoding, text):
    path = tmp_path / "prompt"
    path.write_text(text, encoding)
    for command in (
        ["generate", "-f", str(path)],
        ["generate", "-p", "hi", "-sysf", str(path)],
        ["generate", "-p", "hi", "--cfg-negative-prompt-file", str(path)],
        ["generate", "-f", "-"],
        ["perplexity", "-f", str(path)],
        ["chat"],
    ):
        pipe_in(path.read_bytes())
        status, out, err = run(*command, "-m", folder)
        assert (status, out) == (1, "") and encoding[:6].upper() in err


def test_a_bad_file_gets_one_line(run, tmp_path):
    path = tmp_path / "prompt"
    assert re.fullmatch(r".*No such file.*prompt'\n", run("generate", "-f", str(path))[2])
    path.write_bytes("café au lait".encode("latin-1"))
    status, _, err = run("generate", "-f", str(path))
    assert status == 1 and re.fullmatch(r".*prompt is not UTF-8 text: see byte 3\..*\n", err)
    assert "larger than the limit" in run("generate", "-f", "/dev/zero")[2]


@pytest.mark.parametrize(
    ("flags", "prompt"),
    [("", "piped\n"), ("-p why -f -", "why\n\npiped\n"), ("-f - -p a -p -b", "piped\n\na\n\n-b")],
)
def test_the_parts_of_a_prompt_are_joined_in_order(request_of, pipe_in, flags, prompt):
    pipe_in(b"piped\n")
    assert request_of(*flags.split())["prompt"] == prompt


def test_an_empty_pipe_is_refused(run, folder, pipe_in):
    pipe_in(b"")
    ending = run("generate", "-m", folder, "-p", "sum this up", "-f", "-")
    assert ending == (1, "", "jaxops: error: the prompt from stdin is empty\n")


@pytest.mark.parametrize("piped", ["text\n", ""])
def test_text_that_no_flag_asks_for_stays_in_the_pipe_with_a_word(run, folder, pipe_in, piped):
    pipe_in(piped.encode())
    status, out, err = run("generate", "-m", folder, "-p", "hi")
    assert (status, out, "add `-f -`" in err) == (0, REPLY + "\n", bool(piped))
    assert sys.stdin.read() == piped


def test_escapes_are_read_only_when_asked_for(request_of):
    text = r"é\n\t\\n\"\xc3\xa9\d\x4"
    flags = "-p", text, "-r", text, "-sys", text
    for more, meant in [([], text), (["-e"], 'é\n\t\\n"é\\d\\x4'), (["-e", "--no-escape"], text)]:
        request = request_of(*flags, *more)
        assert [message["content"] for message in request["prompt"]] == [meant, meant]
        assert request["stop"] == [meant]
