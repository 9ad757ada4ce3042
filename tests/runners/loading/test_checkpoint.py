"""Downloads, from a hub on loopback that cannot list a tree, as some mirrors cannot."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
from huggingface_hub import constants

from triptych.runners.interface.errors import SetupError
from triptych.runners.loading import hub
from triptych.runners.loading.checkpoint import WEIGHT_INDEX, Checkpoint, small_files_folder

OLD, NEW = "1" * 40, "2" * 40
SMALL = ["config.json", "merges.txt", "chat_template.jinja", "additional_chat_templates/a.jinja"]
SMALL += ["1_Pooling/config.json", "2_Dense/config.json"]
UNREAD = ["model.fp32-00001-of-00002.safetensors", "consolidated.safetensors", "pytorch_model.bin"]
UNREAD += ["onnx/config.json", "openvino/a.json", "original/tokenizer.model", "README.md"]
SHARDS = ["model-1.safetensors", "model-2.safetensors"]


def files(*names):
    return {name: json.dumps({"name": name}) for name in names}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        site = self.server
        site.requests.append(self.path)
        info = re.fullmatch(r"/api/models/a/b(?:/revision/(\w+))?", self.path)
        if not (match := info or re.fullmatch(r"/a/b/resolve/(\w+)/(.+)", self.path)):
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        if site.status != 200:
            return self.answer(site.status)
        if (commit := site.refs.get(match[1] or "main", match[1])) not in site.commits:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if info:
            siblings = [{"rfilename": name} for name in site.commits[commit]]
            return self.answer(
                200, {}, json.dumps({"id": "a/b", "sha": commit, "siblings": siblings})
            )
        if site.gated:
            return self.answer(401, {"X-Error-Code": "GatedRepo"})
        body = site.commits[commit][match[2]]
        site.sent += [match[2]] if self.command == "GET" else []
        etag = hashlib.sha1(body.encode()).hexdigest()
        return self.answer(200, {"X-Repo-Commit": commit, "ETag": etag}, body)

    def answer(self, status, headers=None, body=""):
        self.send_response(status)
        for header in (*(headers or {}).items(), ("Content-Length", len(body))):
            self.send_header(*header)
        self.end_headers()
        return body.encode()

    def log_message(self, *_):
        pass


@pytest.fixture
def site(tmp_path, monkeypatch):
    """Serves the model a/b, whose main branch is at OLD."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.commits = {OLD: files(*SMALL, *UNREAD, "model.safetensors")}
        server.commits[NEW] = server.commits[OLD] | {"model.safetensors": "newer"}
        server.refs, server.status, server.gated = {"main": OLD, "next": NEW}, 200, False
        server.requests, server.sent, url = [], [], f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
        for name, value in {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_only_what_is_read_is_fetched_and_only_once(site):
    seen = []
    folder = Checkpoint.open("a/b", lambda _: seen.extend(site.sent)).folder
    assert sorted(seen) == sorted(SMALL) and site.sent == [*seen, "model.safetensors"]
    site.requests.clear()
    assert Checkpoint.open("a/b").folder == small_files_folder("a/b@main") == folder
    assert not site.requests


def test_an_index_names_the_weights(site):
    index = json.dumps({"weight_map": dict(zip("xyz", [*SHARDS, SHARDS[0]], strict=True))})
    site.commits[OLD] |= files(*SHARDS, "model-3.safetensors") | {WEIGHT_INDEX: index}
    assert [path.name for path in Checkpoint.open("a/b").weight_files()] == SHARDS
    assert sorted(site.sent) == sorted([*SMALL, WEIGHT_INDEX, *SHARDS])


def test_small_files_come_without_weights_which_follow_later(site, tmp_path):
    assert small_files_folder(str(tmp_path)) == tmp_path
    folder = small_files_folder("a/b")
    assert sorted(site.sent) == sorted(SMALL) and (folder / "2_Dense/config.json").exists()
    site.sent.clear()
    assert Checkpoint.open("a/b").folder == folder and site.sent == ["model.safetensors"]


def test_weights_are_of_the_commit_that_was_checked(site):
    checkpoint = Checkpoint.open("a/b", lambda _: site.refs.update(main=NEW))
    assert checkpoint.weight_files()[0].read_text() != "newer"
    for revision in ("next", NEW):
        assert Checkpoint.open(f"a/b@{revision}").weight_files()[0].read_text() == "newer"


def test_each_partly_cached_revision_is_completed_once(site):
    """Another program has cached two revisions, whose configs are links to the same blob."""
    for revision in ("main", "next"):
        for name in ("config.json", "model.safetensors"):
            huggingface_hub.hf_hub_download("a/b", name, revision=revision)
    site.status = 503
    assert Checkpoint.open("a/b").has_weights()
    site.status, site.refs["main"] = 200, NEW
    site.requests.clear()
    for name, commit in [("a/b", OLD), ("a/b@next", NEW)] * 2:
        folder = Checkpoint.open(name).folder
        assert folder.name == commit and (folder / "merges.txt").exists()
    assert sum(path.startswith("/api/") for path in site.requests) == 2


def test_offline_the_cache_must_do(site, monkeypatch):
    folder = hub.download("a/b", ["merges.txt", "README.md"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert hub.download("a/b", ["merges.txt", "README.md"]) == folder
    with pytest.raises(SetupError, match="the hub is out of reach"):
        Checkpoint.open("a/b")


@pytest.mark.parametrize(
    ("model", "state", "cause"),
    [
        ("a/c", {}, "neither a folder nor on the hub"),
        ("a/b@other", {}, "has no revision 'other'"),
        ("a/b", {"gated": True}, "is gated"),
        ("a/b", {"status": 500}, "the hub answered 500"),
        ("a/b", {"commits": {OLD: files("model.safetensors")}}, "has no config.json"),
        ("a/b", {"commits": {OLD: files(*SMALL, *UNREAD)}}, "only safetensors are read"),
    ],
)
def test_a_failure_names_its_cause(site, model, state, cause):
    vars(site).update(state)
    with pytest.raises(SetupError, match=cause):
        Checkpoint.open(model)
    assert set(site.sent) <= set(SMALL)
