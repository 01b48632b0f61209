"""Throughput against tokens/s per user: what serving more users costs each of them."""

from pathlib import Path

from .errors import BenchError
from .summary import Results

_FORMATS = ".png", ".svg", ".pdf"


def check_format(file: Path) -> None:
    if file.suffix.lower() not in _FORMATS:
        raise BenchError(f"cannot draw {file}: end its name with one of {', '.join(_FORMATS)}")


def draw(results: Results, file: Path) -> None:
    from matplotlib.figure import Figure  # Slow to import, and most runs draw nothing.

    points = [
        (speed, level)
        for level in results.levels
        if (speed := level.summary.tokens_per_second_per_user)
    ]
    if not points:
        raise BenchError(f"nothing to draw in {file}: no answer came in two chunks or more")
    points.sort(key=lambda point: point[1].workload.concurrency or point[1].workload.rate or 0)
    speeds = [speed for speed, _ in points]
    throughputs = [level.summary.tokens_per_second for _, level in points]
    goodputs = [good.tokens_per_second for _, level in points if (good := level.summary.goodput)]

    figure = Figure(figsize=(7, 4.5), dpi=150, layout="constrained")
    axes = figure.subplots()
    axes.plot(speeds, throughputs, "o-", label="throughput")
    if goodputs:
        axes.plot(speeds, goodputs, "x--", label=f"goodput: {results.limits}")
        figure.legend(loc="outside lower center", ncols=2, frameon=False)
    for (speed, level), throughput in zip(points, throughputs, strict=True):
        failed = f", {level.summary.failed} failed" if level.summary.failed else ""
        name = level.workload.name + failed
        axes.annotate(name, (speed, throughput), xytext=(6, 6), textcoords="offset points")
    path = f", path {results.endpoint.path}" if results.endpoint.path else ""
    axes.set_title(f"{results.endpoint.model}{path}", parse_math=False)
    axes.set_xlabel("tokens/s per user (median)")
    axes.set_ylabel("output tokens/s, all users")
    axes.set_xlim(0, 1.2 * max(speeds))
    axes.set_ylim(0, 1.15 * max(throughputs))
    axes.grid(alpha=0.3)
    try:
        figure.savefig(file)
    except OSError as error:
        raise BenchError(f"cannot write {file}: {error.strerror}") from None
