"""A stand-in for the model hub. It serves folders, and what came from the real one before."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from types import SimpleNamespace

from twinpool.checkpoint.files import find

_ROUTE = re.compile(r"(?:/api/models)?/([^/]+/[^/]+)/(revision|tree|resolve)/([^/?]+)/?([^?]*)")


def _blob(path):
    """In the hub's cache, a file is a link to one that is named by its digest."""
    return path.resolve().name if path.is_symlink() else hashlib.sha1(path.read_bytes()).hexdigest()


def ask_in_process(hub, program, *arguments, **variables):
    """The JSON that it prints. The hub's library reads its settings on import."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(hub.home), "NO_PROXY": "*"}
    environment |= {"TWINPOOL_CACHE": str(hub.home / "twinpool")} | variables
    command = [sys.executable, "-P", "-c", program, *arguments]
    return json.loads(subprocess.check_output(command, env=environment, timeout=60))


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if not (path := self.do_HEAD()):
            return
        with path.open("rb") as file, suppress(ConnectionError):
            if self._range:
                file.seek(self._range.start)
                self.wfile.write(file.read(len(self._range)))
            else:
                self.server.downloads[self._name, path.name] += 1
                shutil.copyfileobj(file, self.wfile)

    def do_HEAD(self):
        """Answers in full, except with a file, which it returns."""
        if self.server.is_down:
            self.server.refused.append(self.path)
            return self.send_error(503)
        route = _ROUTE.match(self.path)
        if not route or route[1] not in self.server.models or route[3] == self.server.lost_commit:
            return self.send_error(404)
        self._name, kind, revision, wanted = route.groups()
        model = self.server.models[self._name]
        files = {
            str(p.relative_to(model.folder)): p for p in model.folder.rglob("*") if p.is_file()
        }
        if kind == "revision":
            siblings = [{"rfilename": name} for name in files]
            commit = (revision == "main" and self.server.lost_commit) or model.revision
            return self._json({"id": self._name, "sha": commit, "siblings": siblings})
        if kind == "tree" and not self.server.has_trees:
            return self.send_error(404)
        if kind == "tree":
            return self._json(
                [
                    {
                        "type": "file",
                        "path": name,
                        "size": p.stat().st_size,
                        "oid": _blob(p),
                    }
                    for name, p in files.items()
                ]
            )
        path, self._range = files[wanted], None
        size, headers = path.stat().st_size, {"ETag": _blob(path), "X_Repo_Commit": model.revision}
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if asked and self.server.has_ranges:
            self._range = part = range(size)[int(asked[1]) : int(asked[2]) + 1]
            self._begin(
                len(part), 206, Content_Range=f"bytes {part[0]}-{part[-1]}/{size}", **headers
            )
        else:
            self._begin(size, **headers)
        return path

    def log_message(self, *_):
        pass

    def _json(self, value):
        self._begin(len(body := json.dumps(value).encode()))
        self.wfile.write(body)

    def _begin(self, size, status=200, **headers):
        self.send_response(status)
        for name, value in {"Content_Length": size, **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()


@contextmanager
def serving_hub(host, names=(), folders=None):
    """`names` are models of the real hub. `folders` gives a folder for each other name."""
    with ThreadingHTTPServer((host, 0), _Handler) as server:
        server.url, server.downloads = f"http://{host}:{server.server_port}", Counter()
        server.is_down, server.refused, server.has_ranges = False, [], True
        server.has_trees = True
        server.lost_commit = None  # What it lists `main` at, but does not serve.
        server.models = {name: find(name) for name in names}
        for model in server.models.values():
            model.weight_files()
        for name, folder in (folders or {}).items():
            server.models[name] = SimpleNamespace(folder=folder, revision="a" * 40)
        Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
