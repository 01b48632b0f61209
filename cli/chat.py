"""`twinpool chat`: a chat in the terminal, with the cost of each answer."""

import sys
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer

from . import options as o
from .failure import one_line_failures

if TYPE_CHECKING:
    import httpx

System = Annotated[str | None, o.option("system", "A system message.", "chat-system")]
Temperature = Annotated[
    float, o.option("temperature", "From 0 to 2.", "chat-temperature", min=0, max=2)
]
MaxTokens = Annotated[
    int | None, o.option("max-tokens", "In each answer.", "chat-max-tokens", min=1)
]
Path = Annotated[o.PathChoice | None, o.option("path", "Default: the server's.", "chat-path")]


def chat(
    url: o.Url = o.DEFAULT_URL,
    api_key: o.ClientKey = None,
    system: System = None,
    temperature: Temperature = 0.7,
    max_tokens: MaxTokens = None,
    path: Path = None,
) -> None:
    """Chat with a running server. /clear forgets the chat, Ctrl-C stops an answer, Ctrl-D ends."""
    from ..bench.client import ServerError, connect, get

    with suppress(ImportError):
        import readline  # noqa: F401  It gives `input` editing and a history.

    with one_line_failures(), connect(url, api_key) as client:
        model = get(client, "/v1/models")["data"][0]["id"]
        settings = {"model": model, "temperature": temperature, "max_tokens": max_tokens}
        talk = _Talk(
            client, settings, path, [{"role": "system", "content": system}] if system else []
        )
        typer.secho(
            f"{_printable(model)} at {url}. /clear forgets the chat; Ctrl-D ends it.", dim=True
        )
        kept = len(talk.messages)
        while (line := _read_line()) is not None:
            if line == "/clear":
                del talk.messages[kept:]
            elif line:
                try:
                    talk.answer(line)
                except ServerError as error:
                    typer.secho(f"\n{error}", fg="red", err=True)
                except KeyboardInterrupt:
                    typer.secho("\nStopped.", dim=True)


@dataclass
class _Talk:
    client: "httpx.Client"
    settings: dict[str, Any]
    path: str | None
    messages: list[dict[str, str]]

    def answer(self, question: str) -> None:
        """The chat grows only by answers that were finished."""
        from ..bench.client import stream_chat

        asked = {"role": "user", "content": question}
        body = self.settings | {"messages": [*self.messages, asked]}
        answer, arrivals, report = "", [], {}
        for event in stream_chat(self.client, body, self.path):
            if event.reasoning or event.content:
                arrivals.append(event.seconds)
            typer.secho(_printable(event.reasoning), dim=True, nl=False)
            typer.echo(_printable(event.content), nl=False)
            answer, report = answer + event.content, event.report or report
        self.messages += asked, {"role": "assistant", "content": answer}
        typer.secho(f"\n{_figures(arrivals, report)}", dim=True)


def _figures(arrivals: list[float], report: dict[str, Any]) -> str:
    tokens, timings = report.get("usage", {}).get("completion_tokens", 0), report.get("timings")
    figures = [f"TTFT {1000 * arrivals[0]:.0f} ms"] if arrivals else []
    if tokens and len(arrivals) > 1:
        figures.append(f"{(tokens - 1) / (arrivals[-1] - arrivals[0]):.1f} tokens/s")
    if timings:
        figures.append(
            f"{timings['draft_tokens_accepted']} of {timings['draft_tokens']} drafts accepted"
        )
        figures.append(f"path {timings['path']}")
    return f"[{', '.join(figures)}]"


def _read_line() -> str | None:
    try:
        line = input("\n> " if sys.stdin.isatty() else "")
    except (EOFError, KeyboardInterrupt):
        print()
        return None
    return line.encode(errors="replace").decode().strip()


def _printable(text: str) -> str:
    """A model's text must not move the cursor or retitle the terminal."""
    return "".join(c for c in text if c in "\n\t" or not (c < " " or "\x7f" <= c <= "\x9f"))
