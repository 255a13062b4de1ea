import contextlib
import json
import threading

import pytest

import jaxops
from jaxops._server.service import Service
from jaxops._text.call_styles import Style
from tests import compiling
from tests.cli import conftest as cli
from tests.models import scripted
from tests.server.support import CALL, CONTEXT, NAME, Server
from tests.text.support import TEMPLATES

caches, launch, pipe_in, run = cli.caches, cli.launch, cli.pipe_in, cli.run


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    tokenizer, folder = scripted.byte_tokenizer(), tmp_path_factory.mktemp("models") / NAME
    tokenizer.add_tokens([CALL])
    scripted.write(folder, tokenizer, chat_template=TEMPLATES[Style.HERMES])
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": CONTEXT}))
    return folder


@pytest.fixture(scope="session")
def service(folder):
    service = Service(jaxops.load(folder), [NAME], {"max_sequences": 4, "temperature": 0.0})
    with compiling.quickly():
        service.warm_up()
    service.warm_programs = set(service.engine._batcher.target._programs)
    return service


@pytest.fixture(scope="session")
def shared_server(service):
    with Server(service) as server:
        yield server


@pytest.fixture
def server(shared_server, quick_compiles, caplog):
    """No test may leave it a request or a page, or make it log."""
    yield shared_server
    shared_server.wait_for(requests_in_flight=0, replies_running=0, cache_pages_in_use=0)
    assert not caplog.get_records("call")[getattr(caplog, "expected", 0) :]


@pytest.fixture
def client(server):
    return server.client


@pytest.fixture
def paused(service, monkeypatch):
    """Within it, the engine's steps wait."""
    batcher, may_run = service.engine._batcher, threading.Event()
    run = batcher._run
    monkeypatch.setattr(batcher, "_run", lambda turns: may_run.wait() and run(turns))
    may_run.set()

    @contextlib.contextmanager
    def paused():
        may_run.clear()
        try:
            yield
        finally:
            may_run.set()

    return paused
