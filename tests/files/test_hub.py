"""The real client of the hub, with a stand-in for the hub on the loopback interface."""

import hashlib
import http.server
import io
import json
import logging
import os
import sys
import threading
import urllib.parse

import huggingface_hub
import pytest
from huggingface_hub import constants, file_download, hf_api

import jaxops
from jaxops._files import hub as client
from tests.files import samples
from tests.models import scripted, tiny
from tests.models.test_loading import write_shards


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves the folder `server.repo` as owner/name. `server.trouble` may answer instead."""

    def do_GET(self):
        repo, path = self.server.repo, urllib.parse.unquote(self.path.split("?")[0])
        names = [str(x.relative_to(repo)) for x in repo.rglob("*") if x.is_file()]
        name = path.split("/", 5)[-1]
        if "/owner/name" not in path:
            self.answer(b"", 404, "RepoNotFound")
        elif trouble := self.server.trouble(path):
            self.answer(b"", *trouble)
        elif path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in names]
            info = {"id": "owner/name", "sha": self.server.commit, "siblings": siblings}
            self.answer(json.dumps(info).encode())
        elif name in names and f"/{self.server.commit}/" in path:
            self.server.fetched.add(name)
            self.answer((repo / name).read_bytes())
        else:
            self.answer(b"", 404, "EntryNotFound")

    do_HEAD = do_GET

    def answer(self, body, status=200, error="", message=None):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("X-Repo-Commit", self.server.commit)
        self.send_header("X-Error-Code", error)
        if message:
            self.send_header("X-Error-Message", message)
        if self.server.notice:
            self.send_header("X-HF-Warning", self.server.notice)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def reset_client():
    """So that it reads its settings again."""
    (getattr(huggingface_hub, "close_session", None) or huggingface_hub.utils.reset_sessions)()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.repo, server.fetched, server.commit = tmp_path / "repo", set(), "a" * 40
        server.trouble, server.notice = lambda path: None, None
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
        template = "HUGGINGFACE_CO_URL_TEMPLATE"  # Older versions keep a copy.
        monkeypatch.setattr(file_download, template, getattr(constants, template), raising=False)
        assert huggingface_hub.hf_hub_url("owner/name", "file").startswith(address)
        monkeypatch.setattr("time.sleep", lambda seconds: None)  # Between the client's retries.
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        reset_client()
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()
        reset_client()


@pytest.fixture
def go_offline(monkeypatch):
    def switch():
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        reset_client()

    return switch


def publish(hub, *names):
    """Each file's context size is its place in the list."""
    for index, name in enumerate(names, 1):
        (hub.repo / name).parent.mkdir(exist_ok=True)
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
def test_a_tag_fetches_one_file_which_then_loads_offline(hub, go_offline, tag, index):
    publish(hub, *NAMES)
    (hub.repo / "config.json").write_text("{}")
    assert jaxops.load(f"owner/name{tag}").config.context_size == index + 1
    assert hub.fetched == {NAMES[index]}
    go_offline()
    assert jaxops.load(f"owner/name{tag}").config.context_size == index + 1


def test_a_download_that_breaks_off_is_a_connection_error(hub, monkeypatch):
    def cut_short(self, body, *status):
        write = self.wfile.write
        self.wfile.write = lambda data: write(b"" if data.startswith(b"GGUF") else data)
        answer(self, body, *status)

    answer = Hub.answer
    monkeypatch.setattr(Hub, "answer", cut_short)
    publish(hub, "m-F16.gguf")
    with pytest.raises(ConnectionError, match="the download of owner/name failed"):
        jaxops.load("owner/name")


def test_every_part_of_a_split_model_is_fetched(hub):
    (hub.repo / "Q8_0").mkdir()
    samples.write(hub.repo / "Q8_0" / "m [x]-Q8_0.gguf", split_max_tensors=8)
    assert len(jaxops.load("owner/name:Q8_0").config.layers) == 2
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


def test_what_cannot_be_found_is_named(hub, go_offline):
    with pytest.raises(FileNotFoundError, match=r"no config\.json and no GGUF file"):
        jaxops.load("owner/name")
    with pytest.raises(FileNotFoundError, match="neither a folder nor a model on the hub"):
        jaxops.load("owner/other:Q8_0")
    go_offline()
    with pytest.raises(FileNotFoundError, match="could not be fetched from the hub"):
        jaxops.load("owner/other:Q8_0")


@pytest.mark.parametrize(
    ("tag", "names"),
    [
        (
            ":Q8_0",
            ["m-it-Q8_0.gguf", *(f"{x}-m-Q8_0.gguf" for x in ("eagle3", "dflash", "dspark"))],
        ),
        ("", ["x-it-Q8_0.gguf", "mtp-x-Q4_K_M.gguf", "imatrix-Q4_K_M.gguf"]),
        ("", ["imatrix/m-Q4_K_M.gguf", "imatrix/imatrix.gguf"]),
        (":Q4_0", ["m-Q4_0.gguf", "a-Q8_0_Q4_0.gguf"]),
        (":m-Q2_K-imatrix", ["m-Q2_K-imatrix.gguf", "m-Q2_K.gguf"]),
    ],
)
def test_the_model_is_picked_and_not_what_is_published_beside_it(hub, tag, names):
    publish(hub, *names)
    assert jaxops.load(f"owner/name{tag}").config.context_size == 1
    assert hub.fetched == {names[0]}


def test_the_shards_are_those_that_the_index_names(hub, go_offline):
    write_shards(hub.repo, "llama")
    wanted = set(os.listdir(hub.repo))
    (hub.repo / "model-00001-of-00001.safetensors").write_text("left over")
    expected = jaxops.load("owner/name")
    assert hub.fetched == wanted
    go_offline()
    samples.assert_same_model(jaxops.load("owner/name"), expected)


def test_each_cached_file_is_found_at_the_last_commit_that_it_was_fetched_from(hub, go_offline):
    for commit, tag, names in [
        ("c", "Q8_0", ["m-Q8_0.gguf", "m-Q4_K_M.gguf"]),
        ("c", "Q4_K_M", []),
        ("b", "Q4_K_M", ["x", "y", "m-Q4_K_M.gguf"]),
    ]:
        hub.commit = commit * 40
        publish(hub, *names)
        jaxops.load(f"owner/name:{tag}")
    go_offline()
    assert [jaxops.load(f"owner/name:{x}").config.context_size for x in ("Q8_0", "Q4_K_M")] == [
        1,
        3,
    ]
    assert "b" * 40 in huggingface_hub.try_to_load_from_cache("owner/name", "m-Q4_K_M.gguf")


def test_another_branch_in_the_cache_is_not_taken_for_the_model(hub, go_offline, tmp_path):
    publish(hub, "m-Q8_0.gguf")
    jaxops.load("owner/name")
    refs = tmp_path / "cache" / "models--owner--name" / "refs"
    (refs / "main").rename(refs / "experiment")
    go_offline()
    with pytest.raises(FileNotFoundError, match="could not be fetched"):
        jaxops.load("owner/name")


def test_an_update_that_breaks_off_leaves_the_cached_model(hub, go_offline):
    write_shards(hub.repo, "llama")
    expected = jaxops.load("owner/name")
    hub.commit = "b" * 40
    write_shards(hub.repo, "qwen3")
    hub.trouble = lambda path: "part-2" in path and [503]
    with pytest.warns(UserWarning, match="answered 503 .* the cached .* runs instead"):
        samples.assert_same_model(jaxops.load("owner/name"), expected)
    go_offline()
    samples.assert_same_model(jaxops.load("owner/name"), expected)


@pytest.mark.parametrize("tag", ["", ":Q8_0"])
def test_a_cached_model_does_not_wait_for_a_hub_that_never_answers(hub, monkeypatch, tag):
    publish(hub, "m-Q8_0.gguf")
    tiny.write(hub.repo, "qwen3")
    expected, released = jaxops.load(f"owner/name{tag}"), threading.Event()
    hub.trouble = lambda path: not released.wait()
    hub.handle_error = lambda *_: None  # By then the client has hung up.
    monkeypatch.setattr(client, "_CACHED_SECONDS", 0.1)
    monkeypatch.setattr(client, "_UNCACHED_SECONDS", 0.2)
    try:
        assert jaxops.load(f"owner/name{tag}").config == expected.config
        with pytest.raises(FileNotFoundError, match=r"no answer in 0\.2 s"):
            jaxops.load("owner/name:Q2_K")
    finally:
        released.set()


@pytest.mark.parametrize("request_kind", ["/api/", "/resolve/"])
@pytest.mark.parametrize(
    ("trouble", "message"),
    [
        ((401, "", "Invalid credentials in Authorization header"), "401 .Invalid cred.*auth login"),
        ((403, "", "This token is for other repos"), "403 .This token is for other repos.* right"),
        ((403, "GatedRepo"), "gated; ask for access"),
        ((429,), "429 .Too Many Requests.; wait"),
        ((503,), "503 .Service Unavailable.; try again later"),
    ],
)
def test_a_refusal_gives_its_cause_and_cure_unless_the_model_is_cached(
    hub, request_kind, trouble, message
):
    publish(hub, "m-Q8_0.gguf", "m-Q2_K.gguf")
    jaxops.load("owner/name:Q8_0")
    hub.trouble = lambda path: request_kind in path and trouble
    with pytest.raises(FileNotFoundError, match=message) as error:
        jaxops.load("owner/name:Q2_K")
    assert "\n" not in str(error.value)
    assert jaxops.load("owner/name:Q8_0").config.context_size == 1


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_download_shows_its_progress_and_a_cached_model_shows_nothing(hub, monkeypatch, caplog):
    def shown():
        monkeypatch.setattr("sys.stderr", Terminal())
        jaxops.load("owner/name")
        return sys.stderr.getvalue()

    scripted.write(hub.repo)
    assert "model.safetensors:" in shown()
    hub.fetched, hub.notice = set(), "a topic; Please log in"
    monkeypatch.setattr(logging.getLogger("huggingface_hub"), "propagate", True)
    assert (shown(), caplog.text, hub.fetched) == ("", "", set())


@pytest.mark.parametrize("revision", ["refs/pr/1", "b" * 40])
def test_a_pinned_revision_and_main_never_stand_in_for_each_other(hub, go_offline, revision):
    def size(**pin):
        return jaxops.load("owner/name", **pin).config.context_size

    asked = []
    hub.trouble, hub.commit = asked.append, "b" * 40
    tiny.write(hub.repo, "llama", max_position_embeddings=7)
    assert size(revision=revision) == 7 and asked[0].endswith(f"/revision/{revision}")
    hub.trouble = lambda path: (404, "RevisionNotFound")
    with pytest.raises(FileNotFoundError, match="owner/name has no revision 'v9'"):
        size(revision="v9")
    with pytest.raises(FileNotFoundError):
        size()
    hub.trouble, hub.commit = lambda path: None, "a" * 40
    tiny.write(hub.repo, "llama", max_position_embeddings=8)
    assert size() == 8
    go_offline()
    assert (size(revision=revision), size()) == (7, 8)
    with pytest.raises(FileNotFoundError, match="no such model of owner/name is in the cache"):
        size(revision="v9")


def test_a_revision_that_cannot_apply_is_refused(tmp_path):
    with pytest.raises(ValueError, match="is on this machine, so it has no revision 'v1'"):
        jaxops.load(tiny.write(tmp_path, "llama"), revision="v1")
    with pytest.raises(ValueError, match="revision must name a branch, a tag or a commit"):
        jaxops.load("owner/name", revision="../other")


def test_an_adapter_is_fetched_alone_and_then_found_in_the_cache(hub, go_offline, tmp_path):
    model = jaxops.load(tiny.write(tmp_path / "base", "llama"))
    (hub.repo / "adapter_model.bin").write_text("")
    (hub.repo / "adapter_config.json").write_text("{}")
    with pytest.raises(FileNotFoundError, match=r"owner/name has no adapter_model.* a pickle"):
        jaxops.LoRA.load("owner/name", model)
    (hub.repo / "adapter_config.json").unlink()
    (lora := tiny.adapter(model)).save(hub.repo)
    assert jaxops.LoRA.load("owner/name", model).alphas == lora.alphas
    assert hub.fetched == {"adapter_config.json", "adapter_model.safetensors"}
    go_offline()
    assert jaxops.load(tmp_path / "base", lora="owner/name").adapters[0].alphas == lora.alphas
