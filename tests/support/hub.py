"""A Hugging Face hub on loopback, with one model, a/b. Like some mirrors, it lists no tree."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants
from safetensors.numpy import load_file, save


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.do_HEAD()
        self.wfile.write(body[:-1])
        if self.path.endswith(".safetensors"):
            self.server.may_finish.wait(60)
        self.wfile.write(body[-1:])

    def do_HEAD(self):
        site = self.server
        site.requests.append(self.path)
        site.tokens.add(self.headers["Authorization"])
        info = re.fullmatch(r"/api/models/a/b(?:/revision/(\w+))?", self.path)
        if not (match := info or re.fullmatch(r"/a/b/resolve/(\w+)/(.+)", self.path)):
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        is_allowed = self.headers["Authorization"] == f"Bearer {site.token}"
        if site.private and not is_allowed:  # The hub does not admit that the repository exists.
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        if site.status != 200:
            return self.answer(site.status)
        if (commit := site.refs.get(match[1] or "main", match[1])) not in site.commits:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if info:
            siblings = [{"rfilename": name} for name in site.commits[commit]]
            listing = {"id": "a/b", "sha": commit, "siblings": siblings}
            return self.answer(200, {}, json.dumps(listing).encode())
        if site.gated and not is_allowed:
            return self.answer(401, {"X-Error-Code": "GatedRepo"})
        body = site.commits[commit][match[2]]
        body = body.encode() if isinstance(body, str) else body
        site.sent += [match[2]] if self.command == "GET" else []
        etag = hashlib.sha1(body).hexdigest()
        return self.answer(200, {"X-Repo-Commit": commit, "ETag": etag}, body)

    def answer(self, status, headers=None, body=b""):
        self.send_response(status)
        for header in (*(headers or {}).items(), ("Content-Length", len(body))):
            self.send_header(*header)
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def mock_hub(commits, refs):
    """`commits` has each commit's files by name. The server notes `requests` and files `sent`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.commits, server.refs, server.status, server.gated = commits, refs, 200, False
        server.requests, server.sent = [], []
        server.tokens = set()
        server.private = False
        server.may_finish = threading.Event()  # While it is clear, weights lack their last byte.
        server.may_finish.set()
        server.token = "allowed"  # It opens a private or gated repository.
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def use_mock_hub(monkeypatch, server, cache):
    """Points this process and its children at the hub, with no token and a cache of their own."""
    monkeypatch.delenv("HF_TOKEN", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    for name, value in {
        "HF_HUB_CACHE": str(cache / "hub"),
        "HF_TOKEN_PATH": str(cache / "no-token"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv(name, str(value))


def folder_files(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}


def sharded_files(folder):
    """A checkpoint's files, with a file of weights for each module, three levels deep."""
    files = folder_files(folder)
    del files["model.safetensors"]
    tensors = load_file(folder / "model.safetensors")
    index = {name: "-".join(name.split(".")[:3]) + ".safetensors" for name in tensors}
    for shard in set(index.values()):
        own = {name: tensor for name, tensor in tensors.items() if index[name] == shard}
        files[shard] = save(own, {"format": "pt"})
    return files | {"model.safetensors.index.json": json.dumps({"weight_map": index}).encode()}
