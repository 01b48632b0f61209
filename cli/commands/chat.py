"""`twinpool chat`: a chat in the terminal, with the cost of each answer."""

import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from .. import options as o

if TYPE_CHECKING:
    from ...bench.stream import TimedAnswer


@o.command("chat_")
def chat(
    url: o.Url = o.DEFAULT_URL,
    api_key: o.ClientKey = None,
    model: Annotated[str | None, o.option("Default: the server's first.", metavar="NAME")] = None,
    system: Annotated[str | None, o.option("A system message.")] = None,
    temperature: Annotated[float, o.option("From 0 to 2.", min=0, max=2)] = 0.7,
    max_tokens: Annotated[int | None, o.count("In each answer.")] = None,
    path: Annotated[o.PathChoice | None, o.option("Default: the server's.")] = None,
) -> None:
    """Chat with a running server. /clear forgets the chat, Ctrl-C stops an answer, Ctrl-D ends."""
    from ...bench.client import connect, served_model, timed_chat
    from ...bench.errors import ServerError

    with suppress(ImportError):
        import readline  # noqa: F401  It gives `input` editing and a history.

    with connect(url, api_key) as client:
        model = model or served_model(client)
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
                    typer.secho(f"\n{_figures(answer)}", dim=True)
                except ServerError as error:
                    typer.secho(f"\n{error}", fg="red", err=True)
                except KeyboardInterrupt:
                    typer.secho("\nStopped.", dim=True)


def _show(content: str, reasoning: str) -> None:
    typer.secho(_printable(reasoning), dim=True, nl=False)
    typer.echo(_printable(content), nl=False)


def _figures(answer: "TimedAnswer") -> str:
    figures = [] if answer.ttft is None else [f"TTFT {1000 * answer.ttft:.0f} ms"]
    if answer.time_per_output_token:
        figures.append(f"{1 / answer.time_per_output_token:.1f} tokens/s")
    if timings := answer.report.get("timings"):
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
