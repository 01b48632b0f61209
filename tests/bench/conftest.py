"""An OpenAI-compatible server that counts words as tokens, and sends two in each chunk."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

TEMPLATE_TOKENS = 11


class Mock(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.models = ["mock"]
        self.key = None
        self.usage = True
        self.together = None  # A barrier for the requests that follow the warm-up.
        self.bodies = []
        self.open = self.most_open = 0
        self.lock = threading.Lock()
        self.closing = threading.Event()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def admitted(self, *routes):
        if self.path not in routes:
            return self.reply(404, {"detail": "Not Found"})
        if self.server.key and self.headers["Authorization"] != f"Bearer {self.server.key}":
            return self.reply(401, {"error": {"message": "wrong key"}})
        return True

    def do_GET(self):
        if self.admitted("/v1/models"):
            self.reply(200, {"data": [{"id": name} for name in self.server.models]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not self.admitted("/v1/chat/completions", "/v1/completions"):
            return
        server = self.server
        prompt = body["messages"][0]["content"] if "chat" in self.path else body["prompt"]
        with server.lock:
            server.bodies.append(body)
            server.open += 1
            server.most_open = max(server.most_open, server.open)
        if server.together and body["max_tokens"] > 4:
            server.together.wait(timeout=60)
        with server.lock:
            server.open -= 1
        if body["model"] not in server.models:
            self.reply(404, {"error": {"message": "no such model"}})
        elif prompt == "refuse":
            self.reply(429, {"error": {"message": "too [many] requests"}})
        elif prompt == "hang":
            server.closing.wait()
        else:
            self.stream(prompt, body["max_tokens"])

    def stream(self, prompt, tokens):
        self.send_response(200)
        if path := self.headers["X-Twinpool-Path"]:
            self.send_header("X-Twinpool-Path", path)
        self.end_headers()
        text = {"delta": {"content": "a b "}} if "chat" in self.path else {"text": "a b "}
        events = [{"choices": [text]}] * (tokens // 2)
        if prompt == "break":
            events.append({"error": {"message": "worker lost"}})
        elif prompt != "cut":
            events.append({"choices": [{"delta": {}, "finish_reason": "length"}]})
            counted = len(prompt.split()) + TEMPLATE_TOKENS
            usage = {"prompt_tokens": counted, "completion_tokens": tokens}
            events.append({"choices": [], "usage": usage if self.server.usage else None})
        self.wfile.write("".join(f"data: {json.dumps(each)}\n\n" for each in events).encode())


@pytest.fixture
def server():
    with Mock() as mock:
        threading.Thread(target=mock.serve_forever, args=[0.01]).start()
        yield mock
        mock.closing.set()
        mock.shutdown()
