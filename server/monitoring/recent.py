"""Recent latencies and steps, for the status page's charts. Time is an argument."""

from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Any

from ...bridge.messages.membership import Span

CHART_SECONDS = 120
TIMELINE_SECONDS = 5.0

_SAMPLES_A_SECOND = 1000  # Any more in one second are left out of the charts.
_MOST_STEPS = 20_000  # On the attention path, each layer is one.


@dataclass
class _Second:
    at: int
    ttft: list[float] = field(default_factory=list)
    tbt: list[float] = field(default_factory=list)


class Recent:
    def __init__(self) -> None:
        self.bridge_bytes: Counter[str] = Counter()  # Since the start.
        self._seconds: deque[_Second] = deque(maxlen=CHART_SECONDS)
        self._steps: deque[tuple[str, str, float, float]] = deque(maxlen=_MOST_STEPS)

    def add_latency(self, seconds: float, now: float, *, first: bool) -> None:
        if not self._seconds or self._seconds[-1].at != int(now):
            self._seconds.append(_Second(int(now)))
        samples = self._seconds[-1].ttft if first else self._seconds[-1].tbt
        if len(samples) < _SAMPLES_A_SECOND:
            samples.append(seconds)

    def add_steps(self, worker: str, spans: list[Span], skew: float) -> None:
        """`skew` is the router's clock minus the worker's."""
        self._steps += (
            (worker, s.name, s.start + skew, s.seconds) for s in spans if s.track == "steps"
        )

    def describe(self, now: float) -> dict[str, Any]:
        """Times are seconds from now, and so negative."""

        def series(name: str) -> list[list[float]]:
            """The time, median and longest of each second that has any."""
            points: list[list[float]] = []
            for second in self._seconds:
                if (samples := getattr(second, name)) and now - second.at < CHART_SECONDS:
                    samples.sort()
                    points.append([second.at - now, samples[len(samples) // 2], samples[-1]])
            return points

        steps = [
            [worker, name, round(start - now, 4), round(seconds, 4)]
            for worker, name, start, seconds in self._steps
            if now - start - seconds < TIMELINE_SECONDS
        ]
        return {
            "ttft": series("ttft"),
            "tbt": series("tbt"),
            "steps": steps,
            "bridge_bytes": self.bridge_bytes,
        }
