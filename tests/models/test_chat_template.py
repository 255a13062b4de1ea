import concurrent.futures
import dataclasses
import signal
import threading

import pytest

import jaxops
from jaxops._text import chat_template
from tests.models import scripted

ECHO = "{{ messages[0].content }}"
FOREVER = "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}"
DOUBLING = (
    "{% set n = namespace(x='ab') %}{% for i in range(60) %}{% set n.x = n.x ~ n.x %}{% endfor %}"
)


@pytest.fixture(scope="module")
def render(tmp_path_factory):
    tokenizer = jaxops.load(scripted.write(tmp_path_factory.mktemp("chat"))).tokenizer

    def render(template, text="hi"):
        chosen = dataclasses.replace(tokenizer, template=template)
        return bytes(chosen.encode_chat([{"role": "user", "content": text}])).decode()

    return render


@pytest.mark.parametrize("template", [FOREVER, "{{ 9 ** (9 ** 9) }}"])
def test_a_template_has_a_limit_on_time(render, monkeypatch, template):
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="ran for over"):
        patch.setattr(chat_template, "_MAX_SECONDS", 0.1)
        render(template)
    assert render(ECHO) == "hi"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ 'a' * 10 ** 10 }}", "MiB of memory"),
        ("{{ messages[0].content.ljust(10 ** 10) }}", "MiB of memory"),
        (DOUBLING, "MiB of memory"),
        ("{% for i in range(99999) %}{{ 'a' * 99 }}{% endfor %}", "far more text"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("llama3", "'llama3' leaves out the messages"),
        ("USER: {{ prompt }}", "leaves out the messages"),
    ],
)
def test_a_template_that_is_too_large_or_none_at_all_is_refused(render, template, message):
    with pytest.raises(ValueError, match=message):
        render(template)
    assert render(ECHO) == "hi"


def test_ctrl_c_passes_through_a_template(render, monkeypatch):
    monkeypatch.setattr(chat_template, "_MAX_SECONDS", 600)
    ctrl_c = threading.Timer(0.2, signal.pthread_kill, [threading.get_ident(), signal.SIGINT])
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            ctrl_c.start()
            render(FOREVER)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert render(ECHO, "next") == "next"


def test_each_thread_gets_its_own_text(render):
    texts = [f"é\n{number}" * 2000 for number in range(16)]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda text: render(ECHO, text), texts)) == texts
