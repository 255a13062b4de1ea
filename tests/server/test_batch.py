"""`jaxops batch`: each line gets its reply or its error, once, whatever ends a run."""

import fcntl
import json

import pytest

from jaxops import _cli
from jaxops._server import batch
from tests.models.scripted import REPLY
from tests.server.support import CHAT, HELLO, NAME, TEXT, eventually


def request(name, url=TEXT, **body):
    whole = {"custom_id": name, "method": "POST", "url": url, "body": {"model": "gpt-4o"} | body}
    return json.dumps(whole, ensure_ascii=False)


LETTERS = [request(x, prompt=x, max_tokens=9 - place) for place, x in enumerate("ABCDEF")]


def read(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def texts(records):
    return [record["response"]["body"]["choices"][0]["text"] for record in records]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "replies.jsonl"


@pytest.fixture
def answer(run, service, tmp_path, out, monkeypatch):
    """Gives the status and stderr."""
    monkeypatch.setattr(_cli.service, "load", lambda arguments: service)

    def answer(lines, *flags):
        path = tmp_path / "requests.jsonl"
        path.write_bytes(lines if isinstance(lines, bytes) else "\n".join(lines).encode())
        status, _, err = run("batch", "-m", NAME, "-i", str(path), "-o", str(out), *flags)
        return status, err

    return answer


def test_replies_come_in_order_and_a_bad_line_is_reported_in_its_place(answer, out):
    bad = {
        "{": "invalid_json",
        "[]": "invalid_type",
        request(None, prompt="a"): "invalid_value",
        LETTERS[0]: "duplicate_custom_id",
        request("url", "/v1/embeddings"): "invalid_url",
        request("method", prompt="a").replace("POST", "GET"): "invalid_method",
        json.dumps({"custom_id": "body", "url": TEXT}): "invalid_type",
        request("long", prompt="a" * 9999): "context_length_exceeded",
        request("latin-1", prompt="\udce9"): "invalid_json",
    }
    lines = [*LETTERS, "", *bad, request(7, CHAT, messages=HELLO, stream=True)]
    status, err = answer("\n".join(lines).encode(errors="surrogateescape"))
    assert status == 0 and "16/16 requests, of which 9 failed" in err and "line 8: " in err
    *records, last = read(out)
    assert texts(records[:6]) == [x * (9 - place) for place, x in enumerate("ABCDEF")]
    assert [x["custom_id"] for x in records[:11]] == [*"ABCDEF", None, None, None, "A", "url"]
    errors = [(x["error"]["code"], x["error"]["line"]) for x in records[6:]]
    assert errors == [(code, number) for number, code in enumerate(bad.values(), start=8)]
    assert records[6]["response"] is None and records[10]["response"]["status_code"] == 404
    assert (last["custom_id"], last["error"], last["response"]["status_code"]) == (7, None, 200)
    assert last["response"]["body"]["choices"][0]["message"]["content"] == REPLY


@pytest.mark.parametrize(
    ("encoding", "ending"),
    [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r"), ("utf-8", " \n\n\ufeff")],
)
def test_files_as_people_save_them(answer, out, encoding, ending):
    lines = [request(x, prompt=f"é\u2028\x85{x}", max_tokens=1, echo=True) for x in "AB"]
    assert answer(ending.join([*lines, ""]).encode(encoding))[0] == 0
    assert texts(read(out)) == ["é\u2028\x85AA", "é\u2028\x85BB"]


@pytest.mark.parametrize("indent", [None, 2])
def test_a_list_of_requests_is_refused_whole(answer, out, indent):
    status, err = answer([json.dumps(list(map(json.loads, LETTERS)), indent=indent)])
    assert status == 1 and "a line of its own" in err and not out.exists()


def test_a_run_goes_on_from_wherever_its_output_was_cut(answer, out):
    lines = [*LETTERS[:2], "{", LETTERS[0]]
    answer(lines)
    whole, expected = out.read_bytes(), [(x["id"], x["error"]) for x in read(out)]
    first = whole.index(b"\n") + 1
    for end in 3, 60, first - 1, first, first + 3, len(whole) - 1, len(whole):
        out.write_bytes(whole[:end])
        status, err = answer(lines)
        assert status == 0 and "4/4 requests, of which 2 failed" in err
        assert out.read_bytes().startswith(whole[: whole.rfind(b"\n", 0, end) + 1])
        assert [(x["id"], x["error"]) for x in read(out)] == expected
    assert answer([*lines, LETTERS[2]])[0] == 0 and texts(read(out)[4:]) == ["C" * 7]


def test_an_output_of_something_else_is_left_alone(answer, out):
    answer(LETTERS[:2])
    replies = out.read_bytes()
    for old, lines, flags in [
        (replies, LETTERS[::2], []),
        (replies, LETTERS[:1], []),
        (replies, LETTERS, ["-m", "another"]),
        (b"My notes", LETTERS, []),
        (LETTERS[0].encode(), LETTERS, []),
    ]:
        out.write_bytes(old)
        status, err = answer(lines, *flags)
        assert status == 1 and "cannot go on there" in err and out.read_bytes() == old
    with out.open() as other:
        fcntl.flock(other, fcntl.LOCK_EX)
        assert "another run is writing" in answer(LETTERS)[1]
    assert "holds no requests" in answer(["", " "])[1]


def test_a_failure_of_the_machine_is_not_recorded_as_a_reply(answer, out, monkeypatch):
    def whole(call, real=batch.Call.whole):
        if call._body.prompt == ["C"]:
            raise MemoryError
        return real(call)

    with monkeypatch.context() as patch:
        patch.setattr(batch.Call, "whole", whole)
        assert answer(LETTERS) == (1, "jaxops: error: out of memory\n")
    assert len(read(out)) == 2 and answer(LETTERS)[0] == 0 and len(read(out)) == 6


def test_progress_without_a_terminal(answer, monkeypatch):
    monkeypatch.setattr(_cli.batch, "_SECONDS_BETWEEN_NOTES", -1)
    assert answer(LETTERS[:2])[1].startswith("0/2 requests\n1/2 requests\n2/2 requests")


def test_a_kill_loses_and_repeats_nothing(answer, launch, folder, tmp_path, out):
    lines = [request(str(place), prompt="a", max_tokens=place % 7) for place in range(300)]
    (tmp_path / "in").write_text("\n".join(lines))
    flags = "-m", folder, "-i", tmp_path / "in", "-o", out, "-np", 1, "--temp", 0
    process = launch("-m", "jaxops", "batch", *flags)
    eventually(lambda: out.exists() and out.read_bytes().count(b"\n") > 2)
    process.kill()
    process.wait()
    before = out.read_bytes()
    assert before.count(b"\n") < len(lines) and answer(lines)[0] == 0
    assert out.read_bytes().startswith(before[: before.rindex(b"\n")])
    assert [x["custom_id"] for x in read(out)] == list(map(str, range(300)))
    assert texts(read(out)) == ["a" * (place % 7) for place in range(300)]


def test_the_input_is_never_the_output_and_stdout_is_only_written(run, folder, tmp_path):
    request = {"custom_id": "a", "url": "/v1/completions", "body": {"prompt": "a", "max_tokens": 0}}
    (path := tmp_path / "both.jsonl").write_text(json.dumps(request))
    command = "batch", "-m", str(folder), "-i", str(path), "-o"
    status, _, err = run(*command, str(path))
    assert status == 1 and "is the input" in err and json.loads(path.read_text()) == request
    status, out, _ = run(*command, "-")
    assert (status, json.loads(out)["response"]["status_code"]) == (0, 200)
