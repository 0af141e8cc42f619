"""A Hugging Face hub on 127.0.0.1 that serves one directory as one model."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

NAME = "owner/model"
COMMIT = "c0ffee" * 6 + "abcd"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        path = urlsplit(self.path).path
        hub.requests.append((path, self.headers["User-Agent"]))
        if hub.failure and hub.failure_path in path:
            status, code = hub.failure
            return self.send_reply(status, headers={"X-Error-Code": code} if code else {})
        if NAME not in path:
            return self.send_reply(404, headers={"X-Error-Code": "RepoNotFound"})
        files = {
            file.relative_to(hub.directory).as_posix(): file.read_bytes()
            for file in hub.directory.rglob("*")
            if file.is_file()
        }
        hashes = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        route, _, remainder = path.partition(f"{NAME}/")[2].partition("/")
        revision, _, name = remainder.partition("/")
        if revision not in ("", "main", COMMIT):
            return self.send_reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        if route in ("", "revision"):
            siblings = [{"rfilename": file} for file in files]
            return self.send_reply(
                200, json.dumps({"id": NAME, "sha": COMMIT, "siblings": siblings}).encode()
            )
        if route == "tree" and not name:
            tree = [{"type": "file", "path": f, "size": len(files[f]), "oid": hashes[f]} for f in files]
            return self.send_reply(200, json.dumps(tree).encode())
        if name not in files:
            return self.send_reply(404, headers={"X-Error-Code": "EntryNotFound"})
        return self.send_reply(200, files[name], {"ETag": f'"{hashes[name]}"'})

    do_HEAD = do_GET

    def send_reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "X-Repo-Commit": COMMIT, **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class MockHub(ThreadingHTTPServer):
    """Set `failure` to (status, error code) to fail the requests whose path contains `failure_path`."""

    def reset_state(self, directory):
        self.directory = directory
        self.requests = []
        self.failure = None
        self.failure_path = ""


@contextmanager
def serve_hub():
    with MockHub(("127.0.0.1", 0), Handler) as hub:
        hub.url = f"http://127.0.0.1:{hub.server_port}"
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
