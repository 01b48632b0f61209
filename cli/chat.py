"""`twinpool chat`: a chat in the terminal, with the cost of each answer."""

import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer

from . import options as o
from .failure import one_line_failures

if TYPE_CHECKING:
    from ..bench.client import Event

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
    from ..bench.client import connect, served_model, timed_chat
    from ..bench.errors import ServerError

    with suppress(ImportError):
        import readline  # noqa: F401  It gives `input` editing and a history.

    with one_line_failures(), connect(url, api_key) as client:
        model = served_model(client)
        settings = {"model": model, "temperature": temperature, "max_tokens": max_tokens}
        greeting = f"{_printable(model)} at {url}. /clear forgets the chat; Ctrl-D ends it."
        typer.secho(greeting, dim=True)
        history = opening = [{"role": "system", "content": system}] if system else []
        while (line := _read_line()) is not None:
            if line == "/clear":
                history = opening
            elif line:
                messages = [*history, {"role": "user", "content": line}]
                try:
                    answer = timed_chat(client, settings | {"messages": messages}, path, _show)
                    # Only a finished answer joins the history, and its question with it.
                    history = [*messages, {"role": "assistant", "content": answer.text}]
                    typer.secho(f"\n{_figures(answer.arrivals, answer.report)}", dim=True)
                except ServerError as error:
                    typer.secho(f"\n{error}", fg="red", err=True)
                except KeyboardInterrupt:
                    typer.secho("\nStopped.", dim=True)


def _show(event: "Event") -> None:
    typer.secho(_printable(event.reasoning), dim=True, nl=False)
    typer.echo(_printable(event.content), nl=False)


def _figures(arrivals: list[float], report: dict[str, Any]) -> str:
    tokens, timings = report.get("usage", {}).get("completion_tokens", 0), report.get("timings")
    figures = [f"TTFT {1000 * arrivals[0]:.0f} ms"] if arrivals else []
    if tokens and len(arrivals) > 1:
        figures.append(f"{(tokens - 1) / (arrivals[-1] - arrivals[0]):.1f} tokens/s")
    if timings:
        accepted, drafted = timings["draft_tokens_accepted"], timings["draft_tokens"]
        figures += f"{accepted} of {drafted} drafts accepted", f"path {timings['path']}"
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
