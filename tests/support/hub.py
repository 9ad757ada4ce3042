"""A Hugging Face hub on loopback, with one model, a/b. Like some mirrors, it lists no tree."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        site = self.server
        site.requests.append(self.path)
        site.tokens.add(self.headers["Authorization"])
        info = re.fullmatch(r"/api/models/a/b(?:/revision/(\w+))?", self.path)
        if not (match := info or re.fullmatch(r"/a/b/resolve/(\w+)/(.+)", self.path)):
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        if site.status != 200:
            return self.answer(site.status)
        if (commit := site.refs.get(match[1] or "main", match[1])) not in site.commits:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if info:
            siblings = [{"rfilename": name} for name in site.commits[commit]]
            listing = {"id": "a/b", "sha": commit, "siblings": siblings}
            return self.answer(200, {}, json.dumps(listing).encode())
        if site.gated:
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
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
