"""A stand-in for the Hugging Face Hub on the loopback interface."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c0ffee00" * 5


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.models = {}  # id -> file name -> bytes
        self.refusals = {}  # (id, file name) -> (status, error code)
        self.architectures = {}  # id -> that of its GGUF files
        self.downloaded = []

    def publish(self, hub_id, folder, **extra_files):
        self.models[hub_id] = {f.name: f.read_bytes() for f in folder.iterdir()} | extra_files


@contextmanager
def running_hub():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0].removeprefix("/api/models")
        hub_id, _, file = path[1:].partition("/resolve/")
        name = file.partition("/")[2]
        files = self.server.models.get(hub_id)
        if files is None:
            return self._answer(401, b"", {"X-Error-Code": "RepoNotFound"})
        if refusal := self.server.refusals.get((hub_id, name)):
            return self._answer(refusal[0], b"", {"X-Error-Code": refusal[1]})
        if not name:
            listing = {"id": hub_id, "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}
            if architecture := self.server.architectures.get(hub_id):
                listing["gguf"] = {"architecture": architecture}
            return self._answer(200, json.dumps(listing).encode(), {})
        if self.command == "GET":
            self.server.downloaded.append(name)
        headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(files[name]).hexdigest()}
        return self._answer(200, files[name], headers)

    def do_HEAD(self):
        self.do_GET()

    def _answer(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
