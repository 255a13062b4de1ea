"""Clients that crowd, leave or stall, and a server that fails or is told to end."""

import asyncio
import contextlib
import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from jaxops._server import app, limits
from tests.models.scripted import REPLY
from tests.server.support import (
    CHAT,
    CONTEXT,
    ENDLESS,
    HELLO,
    NAME,
    TEXT,
    Remote,
    Server,
    eventually,
)


def hello(server):
    return server.client.chat.completions.create(model=NAME, messages=HELLO).choices[0].message


def test_more_clients_than_sequences_each_get_their_own_reply(client):
    def ask(letter):
        chunks = client.completions.create(model=NAME, prompt=letter, max_tokens=40, stream=True)
        return "".join(chunk.choices[0].text for chunk in chunks)

    letters = "ABCDEFGHIJKLMNOP"
    with ThreadPoolExecutor(len(letters)) as threads:
        assert list(threads.map(ask, letters)) == [letter * 40 for letter in letters]


def test_a_full_queue_refuses_at_once(service, paused):
    with Server(service, max_requests=2) as server:
        with paused():
            held = [server.send(CHAT, {"messages": HELLO}) for _ in range(2)]
            server.wait_for(requests_in_flight=2)
            with pytest.raises(openai.RateLimitError, match="limit of 2 requests") as caught:
                hello(server)
            assert caught.value.response.headers["retry-after"] == "1"
            assert server.ask("/health")[0] == 200
        for connection in held:
            with contextlib.closing(connection):
                assert connection.getresponse().status == 200
        assert hello(server).content == REPLY


@pytest.mark.parametrize("form", [{}, {"stream": True}, {"echo": True, "logprobs": 1}], ids=str)
def test_a_client_that_leaves_frees_its_request(server, service, paused, monkeypatch, form):
    before, stopped = server.metrics()["completion_tokens_total"], []
    stop = app.Job.stop
    monkeypatch.setattr(app.Job, "stop", lambda job: (stop(job), stopped.append(job)))
    with paused():
        connections = [
            server.send(TEXT, ENDLESS | {"prompt": "aa", "n": 3} | form) for _ in range(3)
        ]
        server.wait_for(requests_in_flight=3)
        for connection in connections:
            connection.close()
        eventually(lambda: len(stopped) == 3)
    server.wait_for(requests_in_flight=0, replies_waiting=0, cache_pages_in_use=0)
    assert server.metrics()["completion_tokens_total"] - before < 20


def test_a_client_that_leaves_in_the_middle_of_a_stream(server, client):
    before = server.metrics()["completion_tokens_total"]
    with client.completions.create(model=NAME, n=64, stream=True, **ENDLESS) as chunks:
        next(chunks)
        load = server.metrics()
        assert load["cache_pages_in_use"] and load["replies_running"] and load["replies_waiting"]
    server.wait_for(requests_in_flight=0)
    assert server.metrics()["completion_tokens_total"] - before < 32 * CONTEXT


def test_a_reader_that_stalls_holds_up_nobody_and_is_dropped(service, monkeypatch):
    monkeypatch.setattr(limits, "STALL_SECONDS", 0.3)
    server = Server(service, max_requests=1)
    server.listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    body = {"messages": HELLO, "stream": True, "max_tokens": 600, "logit_bias": {97: 99}}
    with contextlib.ExitStack() as stack, server:  # It ends only when its connections have.
        stalled = server.send(CHAT, body | {"logprobs": True, "top_logprobs": 20})
        stack.callback(stalled.close)
        server.wait_for(request_seconds_count=1, requests_in_flight=0, cache_pages_in_use=0)
        assert hello(server).content == REPLY


def test_a_backlog_of_events_is_one_write():
    """Or asyncio would log a line for each that goes to a client which has left."""

    async def writes():
        job = app.Job()
        for result in b"a", b"b", None:
            job.results.put_nowait(result)
        return [write async for write in app._events(job)]

    assert asyncio.run(writes()) == [b"abdata: [DONE]\n\n"]


def test_a_stream_that_waits_is_kept_alive(server, paused, monkeypatch):
    monkeypatch.setattr(app, "_KEEP_ALIVE_SECONDS", 0.01)
    with paused():
        connection = server.send(CHAT, {"messages": HELLO, "stream": True})
        response = connection.getresponse()
        assert response.readline() == b": waiting\n"
    with contextlib.closing(connection):
        assert response.read().endswith(b"data: [DONE]\n\n")


@pytest.mark.parametrize("stream", [False, True])
def test_a_failure_ends_one_request_and_logs_no_prompt(
    server, service, monkeypatch, caplog, stream
):
    def fail(turns):
        raise KeyError(prompt)

    prompt, caplog.expected = "my secret", 1
    with monkeypatch.context() as patch, pytest.raises(openai.APIError, match="failed: KeyError"):
        patch.setattr(service.engine._batcher, "_run", fail)
        list(server.client.completions.create(model=NAME, prompt=prompt, stream=stream))
    assert "in fail" in caplog.text and "secret" not in caplog.text
    assert hello(server).content == REPLY


def test_the_command_serves_and_sigterm_lets_replies_finish(launch, folder, tmp_path):
    (tmp_path / "keys").write_bytes(b"# Ours\r\nsesame\r\n")
    flags = [
        "--port",
        "0",
        "-a",
        "first,second",
        "-np",
        "1",
        "-c",
        "1024",
        "--temp",
        "0",
        "--jinja",
        "--api-key-file",
    ]
    process = launch("-m", "jaxops", "serve", "-m", folder, *flags, tmp_path / "keys")
    line = process.stderr.readline().decode()
    server = Remote(
        int(re.fullmatch(r"Serving first at http://127.0.0.1:(\d+)/v1\n", line)[1]), "sesame"
    )
    assert server.ask("/health?my-secret")[0] == 200 and server.ask("/v1/models")[0] == 401
    assert server.ask("/health", headers={"Host": "a.test"})[0] == 403
    with pytest.raises(openai.BadRequestError, match="my secret"):
        server.client.chat.completions.create(model="first", messages=[{"my secret": ""}])

    chunks = server.client.completions.create(model="second", n=6, stream=True, **ENDLESS)
    text = next(chunks).choices[0].text
    assert server.metrics()["replies_waiting"]
    process.send_signal(signal.SIGTERM)
    assert text + "".join(chunk.choices[0].text for chunk in chunks) == "a" * 6 * 1022
    assert process.communicate(timeout=60) == (b"", b"") and process.returncode == 0
