"""What the commands make of their flags, and of the sampling that a model suggests."""

import json
import shutil
import sys

import pytest

from jaxops import _cli
from jaxops._models.saving import save_gguf
from jaxops._server import bodies, hosting
from jaxops._server.call import Call
from tests.server.support import CONTEXT, HELLO, NAME

SUGGESTED = {"temperature": 0.5, "top_k": 20, "top_p": 0.75, "repetition_penalty": 1.25}


@pytest.fixture
def load(run):
    def load(*flags):
        return _cli.service.load(_cli._parser().parse_args(["serve", *map(str, flags)]))

    return load


@pytest.fixture
def suggesting(folder, tmp_path):
    def suggesting(**values):
        copy = shutil.copytree(folder, tmp_path / "copy", dirs_exist_ok=True)
        (copy / "generation_config.json").write_text(json.dumps(values))
        return copy

    return suggesting


def settings_of(service, **body):
    call = Call(service, bodies.Chat.of({"messages": HELLO} | body))
    settings = call._deltas._requests[0].rules.settings
    return {name: getattr(settings, name) for name in SUGGESTED}


def test_a_request_comes_before_flags_and_they_before_the_model(load, suggesting, tmp_path):
    save_gguf(copy := suggesting(**SUGGESTED), file := tmp_path / "model.gguf", "f16")
    assert settings_of(load("-m", copy)) == settings_of(load("-m", file)) == SUGGESTED
    service = load("-m", file, "--top-k", 3, "--top-p", 0.5)
    assert settings_of(service, top_p=1, top_k=None) == SUGGESTED | {"top_k": 3, "top_p": 1}


def test_without_a_suggestion_the_temperature_is_openais(load, suggesting):
    assert settings_of(load("-m", suggesting(top_k=-1)))["temperature"] == 1
    assert settings_of(load("-m", suggesting(do_sample=False)))["temperature"] == 0
    with pytest.raises(ValueError, match="copy suggests: top_p must be"):
        load("-m", suggesting(top_p=7))
    assert settings_of(load("-m", suggesting(top_p=7), "--top-p", 1))["top_p"] == 1


def test_the_names_and_the_sizes(load, folder):
    service = load("-m", f"{folder}/", "-c", 10 * CONTEXT, "-np", 3)
    assert (service.names[0], service.context_size, service.sequences) == (NAME, CONTEXT, 3)
    assert service.engine.load()["pages"] == 10 * CONTEXT // 32


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--api-key", ""], "--api-key: must not be empty"),
        (["--api-key-file", "/dev/null"], "holds no key"),
        (["--max-requests", "0"], "--max-requests must be at least 1"),
        (["--port", "70000"], "cannot listen on port 70000"),
        (["-np", "0"], "-np: max_sequences must be"),
        (["-c", "-5"], "-c: cache_tokens must be"),
    ],
)
def test_a_bad_flag_is_refused_before_the_model_loads(run, flags, cause):
    status, _, err = run("serve", "-m", "missing", "--port", "0", *flags)
    assert status and cause in err and err.count("\n") == 1


def test_a_port_that_is_taken(run):
    with hosting.listen("127.0.0.1", 0) as taken:
        status, _, err = run("serve", "-m", "missing", "--port", str(taken.getsockname()[1]))
    assert status == 1 and "in use" in err


def test_a_missing_extra_is_named(run, monkeypatch):
    monkeypatch.delitem(sys.modules, "jaxops._server.app")
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    monkeypatch.delitem(sys.modules, "jaxops._server.metrics")
    monkeypatch.delattr("jaxops._server.metrics")
    assert "prometheus_client is missing; install jaxops with its `serve` extra" in run("serve")[2]
