import os
import pty
import re
import select
import signal

import pytest

from jaxops import _cli
from tests.models.scripted import REPLY


def tokens_read(err):
    """A first turn takes 19 tokens and the message's bytes."""
    return [int(count) for count in re.findall(r"prompt: (\d+)", err)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_each_line_is_answered_and_the_cache_is_kept(run, folder, pipe_in, encoding):
    pipe_in("[b]{x}\r\n\r\n<|eot|>\n".encode(encoding))
    status, out, err = run("chat", "-m", folder)
    assert (status, out) == (0, f"{REPLY}\n" * 2)
    # The end token's spelling is seven bytes. Of the second turn's 72 tokens, a page is kept.
    assert tokens_read(err) == [25, 40]


def test_commands_are_not_sent_to_the_model(run, folder, pipe_in):
    pipe_in(b"a\n/clear\nb\n/exit\nc\n")
    status, out, err = run("chat", "-m", folder, "-n", "3")
    assert (status, out) == (0, "[b]\n" * 2) and err.count("cut at 3 tokens; -n") == 2
    assert tokens_read(err) == [20, 20]


def test_a_full_context_drops_old_turns_with_a_notice(run, folder, pipe_in):
    pipe_in(b"a\nb\nc\nd\ne\n")
    status, out, err = run("chat", "-m", folder, "-c", "150", "-n", "30")
    assert (status, out) == (0, f"{REPLY}\n" * 5)
    assert "context (-c) is full, so the oldest 2 turns were dropped" in err and "cut" not in err


def test_a_piped_message_that_cannot_fit_is_an_error(run, folder, pipe_in):
    pipe_in(b"a" * 99)
    status, _, err = run("chat", "-m", folder, "-c", "99")
    assert status == 1 and "context size of 99" in err


@pytest.mark.parametrize(
    ("pieces_before", "presses", "status", "written"),
    [(1, 1, 0, r"(z{1,2}\n){2}"), (1, 2, 130, "z"), (0, 1, 130, "")],
)
def test_ctrl_c_stops_a_reply_or_else_the_chat(
    run, folder, pipe_in, monkeypatch, pieces_before, presses, status, written
):
    show_reply = _cli.output.show_reply

    def interrupted(pieces):
        yield from (next(pieces) for _ in range(pieces_before))
        for _ in range(presses):
            signal.raise_signal(signal.SIGINT)
        yield from pieces

    monkeypatch.setattr(_cli.output, "show_reply", lambda pieces: show_reply(interrupted(pieces)))
    pipe_in(b"a\nb\n")
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    ending = run("chat", "-m", folder, "-l", "122+99")
    assert signal.signal(signal.SIGINT, previous) == signal.default_int_handler
    assert ending[0] == status and re.fullmatch(written, ending[1])


@pytest.mark.parametrize(("last_keys", "status"), [("/exit\r", 0), ("\x03", 130)])
def test_on_a_terminal(launch, folder, last_keys, status):
    keyboard, terminal = pty.openpty()
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal)
    process = launch(
        "-m", "jaxops", "chat", "-m", folder, "-c", 99, env={"TERM": "xterm"}, **streams
    )

    def screen_after(keys):
        """What is shown until the editor next asks the terminal to mark pastes."""
        os.write(keyboard, keys.encode())
        screen = b""
        while b"\x1b[?2004h" not in screen:
            assert select.select([keyboard], [], [], 120)[0], screen
            screen += os.read(keyboard, 4096)
        return screen.decode()

    screen_after("")
    assert tokens_read(screen_after("half a line\x03")) == []
    if status == 0:
        assert "context size of 99" in screen_after("a" * 99 + "\r")
        screen = screen_after("\x1b[200~one\rtwo\rthree\x1b[201~\x1b\rfour\r")
        assert REPLY in screen and tokens_read(screen) == [19 + len("one\ntwo\nthree\nfour")]
        # Keys that come during a reply wait together, and a paste among them is not marked.
        screen = screen_after("/clear\r1\n\n\t2\n3\n" + last_keys.replace("\r", "\n"))
        last_keys = ""
        while not tokens_read(screen):
            screen += screen_after("")
        assert tokens_read(screen) == [19 + len("1\n\n\t2\n3")]
    os.write(keyboard, last_keys.encode())
    assert process.wait(120) == status
    os.close(keyboard)
    os.close(terminal)
