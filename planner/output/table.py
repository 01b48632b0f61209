"""An answer for a terminal, and its frontiers as a picture."""

from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from ...bench.results.plot import axes_saved_to
from ...bench.terminal import plain
from ..search import SearchResult
from .report import UNITS, commands, figures, notes, pools_in_words, recommendation
from .wording import duration, number

_LABELS = {"local": "local: one pool", "auto": "auto: like chips in both pools"}


def show(answer: SearchResult) -> None:
    console, question = Console(width=None if Console().is_terminal else 150), answer.question

    def say(text: str, style: str = "") -> None:
        console.print(plain(text, style), soft_wrap=True)

    if answer.shortfall:
        say(answer.shortfall, "red")
    say(recommendation(answer), "bold")
    if lines := commands(question, answer.plans[0]):
        console.print()
    for line in lines:
        say(f"  {line}")

    columns: list[dict[str, str]] = []
    for plan in answer.plans:
        each, layout = figures(question, plan), plan.layout
        columns.append(
            {
                "pools": pools_in_words(layout),
                "draft tokens": str(layout.draft),
                "micro-batches": str(layout.micro_batches or "own choice"),
                "users at once": number(each["users"]),
                "TTFT ms, p50 / p99": " / ".join(number(t, 1000) for t in each["ttft"].values()),
                "TBT ms, p50 / p99": " / ".join(number(t, 1000) for t in each["tbt"].values()),
                "tokens/s per user": number(each["tokens_per_second_per_user"]),
                "tokens/s in all": number(each["tokens_per_second"]),
                "goodput": f"{number(each['goodput'])} ({each['within_limits']:.0%})",
                "tokens/s per chip": number(each["tokens_per_second_per_chip"]),
                "tokens/s per kW": number(each["tokens_per_second_per_kw"]),
                "cost of 1M tokens": number(each["cost_per_million_tokens"]),
                "bottleneck": plan.bottleneck or "-",
            }
        )
        if plan.is_overloaded:
            columns[-1] |= dict.fromkeys(("users at once", "TTFT ms, p50 / p99"), "keeps growing")
    table = Table("predicted", *(plan.layout.path for plan in answer.plans), box=box.SIMPLE_HEAD)
    for name in columns[0]:
        if any(column[name] != "-" for column in columns):
            table.add_row(name, *(plain(column[name]) for column in columns))
    console.print(table)
    traffic = question.traffic
    say(
        f"These are predictions, simulated for prompts of {traffic.prompt:,} tokens and answers of "
        f"{traffic.output:,}. Goodput counts the requests with a TTFT within "
        f"{duration(question.ttft_limit, 6)} and every gap (TBT) within "
        f"{duration(question.tbt_limit, 6)}."
    )
    for note in notes(answer):
        say(note)


def draw(answer: SearchResult, file: Path) -> None:
    from matplotlib.ticker import LogLocator

    with axes_saved_to(file, f"Predicted for {answer.question.model.name}") as axes:
        for path, candidates in sorted(answer.frontiers.items()):
            speeds, scores = [c.rating.speed for c in candidates], [c.score for c in candidates]
            axes.plot(speeds, scores, ".-", label=_LABELS.get(path, path))
        axes.set(xlabel="tokens/s per user", xscale="log")
        axes.set(ylabel=f"output tokens/s {UNITS[answer.question.rank]}", yscale="log")
        for axis in axes.xaxis, axes.yaxis:
            axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axis.set_major_formatter("{x:,g}")
            axis.set_minor_formatter("")
        axes.legend(frameon=False)
