"""A server under test: its process, its log, and requests to it."""

import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Timer

import httpx
import psutil

from twinpool.bench import client, endpoint
from twinpool.bench.launch import free_port
from twinpool.bench.stream import StreamReader, TimedAnswer, error_message

from .report import Failed, require
from .scales import Json

_MODEL = "random"
_PATH_HEADER = "X-Twinpool-Path"
_USUAL = {"model": _MODEL, "temperature": 0, "ignore_eos": True, "skip_special_tokens": False}
_STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
_POLL_SECONDS, _DUMP_SECONDS, _STOP_SECONDS = 0.1, 1, 10
_LOG_LINES, _LOG_COLUMNS = 200, 400


class Server:
    """twinpool's or vLLM's. Its requests have no timeouts: make them within a `deadline`."""

    def __init__(self, log: Path) -> None:
        self._log, self._port = log, free_port()
        self._url = f"http://127.0.0.1:{self._port}"
        self._process: subprocess.Popen[bytes] | None = None
        self.http = httpx.Client(base_url=self._url, timeout=None, trust_env=False)

    def start(self, command: Sequence[object]) -> None:
        where = "--host", "127.0.0.1", "--port", self._port, "--served-model-name", _MODEL
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [*map(str, command), *map(str, where)],
                stdout=log,
                stderr=log,
                env=os.environ | {"PYTHONFAULTHANDLER": "1", "PYTHONUNBUFFERED": "1"},
            )
        while not self._is_healthy():
            require(self.is_running, f"the server exited: {self._last_line()}")
            time.sleep(_POLL_SECONDS)

    def stop(self) -> None:
        if not self._process:
            return
        descendants = self._children(recursive=True)
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_STOP_SECONDS)
        self._process.kill()
        self._process.wait()
        _signal(descendants, signal.SIGKILL)

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    @contextmanager
    def deadline(self, seconds: float) -> Iterator[None]:
        """Past it, the server is ended, which ends every wait for it."""
        timer, started = Timer(seconds, self._abort), time.monotonic()
        timer.start()
        try:
            yield
        except Exception:
            if time.monotonic() - started < seconds:
                raise
            raise Failed(f"not done in {seconds:g} s; the log has the workers' stacks") from None
        finally:
            timer.cancel()
            timer.join()

    def log(self) -> str:
        """Its last lines."""
        lines = self._log.read_text(errors="replace").splitlines() if self._process else []
        return "\n".join(line[:_LOG_COLUMNS] for line in lines[-_LOG_LINES:])

    def workers(self) -> dict[str, Json]:
        return {worker["pool"]: worker for worker in client.get(self.http, "/workers")}

    def links(self) -> list[Json]:
        return client.get(self.http, "/status")["links"]

    def kill_worker(self, pid: int) -> None:
        (worker,) = [child for child in self._children() if child.pid == pid]
        worker.kill()

    def idle_metric(self, name: str, **labels: str) -> float:
        return client.metric(client.idle_metrics(self.http), f"twinpool_{name}", **labels)

    def post(self, path: str, body: Json, route: str = "completions") -> Json:
        reply = self.http.post(f"/v1/{route}", json=_USUAL | body, headers={_PATH_HEADER: path})
        if not reply.is_success:
            raise Failed(f"HTTP {reply.status_code}: {error_message(reply.content)}")
        require_path(reply.json(), path)
        return reply.json()

    def connect(self, path: str | None) -> httpx.AsyncClient:
        """For `stream`."""
        return endpoint.connect(endpoint.Endpoint(self._url, path=path))

    def _last_line(self) -> str:
        return self.log().rpartition("\n")[2]

    def _is_healthy(self) -> bool:
        with suppress(httpx.TransportError):
            return self.http.get("/health").is_success
        return False

    def _children(self, recursive: bool = False) -> list[psutil.Process]:
        with suppress(psutil.NoSuchProcess):
            if self._process and self.is_running:
                return psutil.Process(self._process.pid).children(recursive)
        return []

    def _abort(self) -> None:
        _signal(self._children(), signal.SIGABRT)  # faulthandler logs where each one was.
        time.sleep(_DUMP_SECONDS)
        self.stop()


def _signal(processes: list[psutil.Process], number: signal.Signals) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def require_path(reply: Json, path: str) -> None:
    timings = reply["timings"]
    took = f"it took {timings['path']} ({timings['reason']})"
    require(not timings["failovers"], f"a request on {path} failed over: {took}")
    require(timings["path"] == path, f"a request asked for {path}, and {took}")


async def stream(
    http: httpx.AsyncClient, body: Json, on_text: Callable[[str], object] = lambda _: None
) -> TimedAnswer:
    """A completion, which must reach its `max_tokens`."""
    answer, sent = TimedAnswer(), time.perf_counter()
    reader = StreamReader(answer, lambda text, _: on_text(text))
    async with http.stream("POST", "/v1/completions", json=_USUAL | _STREAMED | body) as reply:
        if not reply.is_success:
            raise Failed(f"HTTP {reply.status_code}: {error_message(await reply.aread())}")
        async for data in reply.aiter_raw():
            reader.feed(data, time.perf_counter() - sent)
    reader.end(time.perf_counter() - sent)
    got, wanted = answer.output_tokens, body["max_tokens"]
    require(got == wanted, f"a stream ended after {got} of {wanted} tokens")
    return answer
