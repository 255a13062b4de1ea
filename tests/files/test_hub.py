"""The real client of the hub, with a stand-in for the hub on the loopback interface."""

import hashlib
import http.server
import json
import os
import threading
import urllib.parse

import huggingface_hub
import pytest
from huggingface_hub import constants, hf_api

import jaxops
from tests.files import samples
from tests.models import tiny

COMMIT = "a" * 40


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves the folder `server.repo` as owner/name."""

    def do_GET(self):
        repo, path = self.server.repo, urllib.parse.unquote(self.path.split("?")[0])
        names = [str(x.relative_to(repo)) for x in repo.rglob("*") if x.is_file()]
        name = path.split("/", 5)[-1]
        if "/owner/name" not in path:
            self.answer(b"", 404, "RepoNotFound")
        elif "/tree/" in path:
            files = [
                {"type": "file", "path": x, "size": (repo / x).stat().st_size, "oid": COMMIT}
                for x in names
            ]
            self.answer(json.dumps(files).encode())
        elif path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in names]
            self.answer(
                json.dumps({"id": "owner/name", "sha": COMMIT, "siblings": siblings}).encode()
            )
        elif name in names:
            self.server.fetched.add(name)
            self.answer((repo / name).read_bytes())
        else:
            self.answer(b"", 404, "EntryNotFound")

    do_HEAD = do_GET

    def answer(self, body, status=200, error=""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("X-Error-Code", error)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.repo, server.fetched = tmp_path / "repo", set()
        server.repo.mkdir()
        address = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", address)
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        huggingface_hub.close_session()
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()
        huggingface_hub.close_session()


def publish(hub, *names):
    """Each file's context size is its place in the list."""
    for index, name in enumerate(names, 1):
        samples.write(hub.repo / name, keys={"llama.context_length": index})


NAMES = [
    "m-BF16.gguf",
    "m-F16.gguf",
    "m-Q6_K_L.gguf",
    "m.q6_k.gguf",
    "m-Q4_K_M.gguf",
    "mmproj-F16.gguf",
]


@pytest.mark.parametrize(("tag", "index"), [(":f16", 1), (":Q6_K", 3), (":Q4_K_M", 4), ("", 4)])
def test_a_tag_fetches_one_file_which_then_loads_offline(hub, monkeypatch, tag, index):
    publish(hub, *NAMES)
    (hub.repo / "config.json").write_text("{}")
    assert jaxops.load(f"owner/name{tag}").config.context_size == index + 1
    assert hub.fetched == {NAMES[index]}
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert jaxops.load(f"owner/name{tag}").config.context_size == index + 1


def test_a_download_that_breaks_off_is_a_connection_error(hub, monkeypatch):
    def cut_short(self, body, *status):
        write = self.wfile.write
        self.wfile.write = lambda data: write(b"" if data.startswith(b"GGUF") else data)
        answer(self, body, *status)

    answer = Hub.answer
    monkeypatch.setattr(Hub, "answer", cut_short)
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # Between the client's retries.
    publish(hub, "m-F16.gguf")
    with pytest.raises(ConnectionError, match="the download of owner/name failed"):
        jaxops.load("owner/name")


def test_every_part_of_a_split_model_is_fetched(hub):
    (hub.repo / "Q8_0").mkdir()
    samples.write(hub.repo / "Q8_0" / "m [x]-Q8_0.gguf", split_max_tensors=8)
    assert len(jaxops.load("owner/name:Q8_0").layers) == 2
    assert len(hub.fetched) == 3


def test_a_missing_or_needed_tag_lists_the_files(hub):
    publish(hub, "m-F16.gguf")
    assert jaxops.load("owner/name").config.context_size == 1
    publish(hub, "m-Q2_K.gguf")
    with pytest.raises(ValueError, match=r"choose a file .* m-F16\.gguf, m-Q2_K\.gguf$"):
        jaxops.load("owner/name")
    with pytest.raises(FileNotFoundError, match=r"no GGUF file for Q5_0; it has m-F16\.gguf, m-"):
        jaxops.load("owner/name:Q5_0")


def test_safetensors_come_before_gguf_and_nothing_else_is_fetched(hub):
    publish(hub, "m-Q4_K_M.gguf", "pytorch_model.bin")
    tiny.write(hub.repo, "qwen3")
    assert jaxops.load("owner/name").config.model_type == "qwen3"
    assert hub.fetched == {"config.json", "model.safetensors"}


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub):
    tiny.write(hub.repo, "llama", model_type="gpt2")
    with pytest.raises(ValueError, match="'gpt2' is not supported"):
        jaxops.load("owner/name")
    assert hub.fetched == {"config.json"}


def test_what_cannot_be_found_is_named(hub, monkeypatch):
    with pytest.raises(FileNotFoundError, match=r"no config\.json and no GGUF file"):
        jaxops.load("owner/name")
    with pytest.raises(FileNotFoundError, match="neither a folder nor a model on the hub"):
        jaxops.load("owner/other:Q8_0")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(FileNotFoundError, match="could not be fetched from the hub"):
        jaxops.load("owner/other:Q8_0")
