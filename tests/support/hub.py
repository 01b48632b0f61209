"""A stand-in for the model hub. It serves folders, and what came from the real one before."""

import hashlib
import json
import re
import shutil
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from types import SimpleNamespace

from twinpool.checkpoint.files import find

_ROUTE = re.compile(r"(?:/api/models)?/([^/]+/[^/]+)/(revision|tree|resolve)/[^/?]+/?([^?]*)")


def _blob(path):
    """In the hub's cache, a file is a link to one that is named by its digest."""
    return path.resolve().name if path.is_symlink() else hashlib.sha1(path.read_bytes()).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if path := self.do_HEAD():
            self.server.downloads[self._name, path.name] += 1
            with path.open("rb") as file:
                shutil.copyfileobj(file, self.wfile)

    def do_HEAD(self):
        """Answers in full, except with a file, which it returns."""
        if self.server.is_down:
            self.server.refused.append(self.path)
            return self.send_error(503)
        route = _ROUTE.match(self.path)
        if not route or route[1] not in self.server.models:
            return self.send_error(404)
        self._name, kind, wanted = route.groups()
        model = self.server.models[self._name]
        files = {
            str(p.relative_to(model.folder)): p for p in model.folder.rglob("*") if p.is_file()
        }
        if kind == "revision":
            siblings = [{"rfilename": name} for name in files]
            return self._json({"id": self._name, "sha": model.revision, "siblings": siblings})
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
        path = files[wanted]
        self._begin(path.stat().st_size, ETag=_blob(path), X_Repo_Commit=model.revision)
        return path

    def log_message(self, *_):
        pass

    def _json(self, value):
        self._begin(len(body := json.dumps(value).encode()))
        self.wfile.write(body)

    def _begin(self, size, **headers):
        self.send_response(200)
        for name, value in {"Content_Length": size, **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()


@contextmanager
def serving_hub(host, names=(), folders=None):
    """`names` are models of the real hub. `folders` gives a folder for each other name."""
    with ThreadingHTTPServer((host, 0), _Handler) as server:
        server.url, server.downloads = f"http://{host}:{server.server_port}", Counter()
        server.is_down, server.refused = False, []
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
