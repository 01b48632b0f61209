"""Runs checks, and keeps their results in a Markdown file that is whole at every moment."""

import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from threading import Lock
from typing import Literal

_BUDGET_SECONDS = 480
_LONGEST_CAUSE = 400


class Failed(Exception):
    """A check found a fault. The message is one line."""


class Skipped(Exception):
    """The message says why a check cannot run here."""


def require(condition: object, fault: str) -> None:
    if not condition:
        raise Failed(fault)


@dataclass(frozen=True)
class _Result:
    check: str
    outcome: Literal["pass", "FAIL", "skip"]
    seconds: float
    figures: str


@dataclass
class _Section:
    results: list[_Result] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class Report:
    def __init__(self, file: Path, facts: dict[str, str]) -> None:
        self._file, self._facts = file, facts
        self._sections: dict[str, _Section] = {}
        self._started, self._is_finished = time.monotonic(), False
        self._lock = Lock()
        file.parent.mkdir(parents=True, exist_ok=True)
        self._write()

    @property
    def failures(self) -> list[str]:
        return [
            f"{name}/{result.check}"
            for name, section in self._sections.items()
            for result in section.results
            if result.outcome == "FAIL"
        ]

    def run(self, section: str, check: str, action: Callable[[], str]) -> None:
        """`action` returns its figures, or raises."""
        started = time.monotonic()
        try:
            outcome, figures = "pass", action()
        except Skipped as reason:
            outcome, figures = "skip", str(reason)
        except Failed as fault:
            outcome, figures = "FAIL", str(fault)
        except Exception as error:
            outcome, figures = "FAIL", f"{type(error).__name__}: {error}"[:_LONGEST_CAUSE]
            self.quote(section, f"In `{check}`:", traceback.format_exc(limit=-6))
        result = _Result(check, outcome, time.monotonic() - started, " ".join(figures.split()))
        with self._lock:
            self._sections.setdefault(section, _Section()).results.append(result)
            print(
                f"{outcome} {section}/{check} {result.seconds:.1f} s: {result.figures}", flush=True
            )
            self._write()

    def note(self, section: str, markdown: str) -> None:
        with self._lock:
            self._sections.setdefault(section, _Section()).notes.append(markdown.strip())
            self._write()

    def quote(self, section: str, title: str, text: str) -> None:
        if text.strip():
            self.note(section, f"{title}\n\n```\n{text.strip()}\n```")

    def finish(self) -> None:
        self._is_finished = True
        self._write()
        print(f"{self._verdict()} The report is in {self._file}.")

    def _verdict(self) -> str:
        state = "Finished in" if self._is_finished else "Unfinished, after"
        failed = f"Failed: {', '.join(self.failures)}." if self.failures else "No check failed."
        seconds = time.monotonic() - self._started
        late = f" That is over the {_BUDGET_SECONDS} s that it should take on an H100."
        return f"{state} {seconds:.0f} s. {failed}{late * (seconds > _BUDGET_SECONDS)}"

    def _write(self) -> None:
        parts = ["# twinpool: make check-gpu", self._verdict()]
        parts.append("\n".join(f"- {name}: {fact}" for name, fact in self._facts.items()))
        for name, section in self._sections.items():
            rows = ["| check | result | seconds | figures |", "|---|---|---|---|"]
            for each in section.results:
                figures = each.figures.replace("|", "\\|")
                rows.append(f"| {each.check} | {each.outcome} | {each.seconds:.1f} | {figures} |")
            parts += [f"## {name}", "\n".join(rows), *section.notes]
        self._file.write_text("\n\n".join(parts) + "\n", encoding="utf-8")
