"""A trace: a JSON object on each line, for each request. docs/bench.md describes the fields."""

import io
import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from .errors import BenchError

EXAMPLE = '{"arrival": 0.5, "prompt_tokens": 200, "output_tokens": 64}'

_MOST_TOKENS = 10_000_000  # More than any context; a prompt this long still fits in memory.
_MOST_SECONDS = 1e11  # Unix time is below this in seconds, and above it in milliseconds.


@dataclass(frozen=True)
class Request:
    arrival: float  # Seconds after the first request.
    prompt: str | int  # The text, or its length in tokens.
    output_tokens: int
    label: str | None = None
    line: int | None = None  # In the trace, from 1.


def read_trace(file: Path) -> list[Request]:
    """In order of arrival, the first at 0."""
    requests = []
    for number, line in enumerate(_lines(file), start=1):
        # Files that were joined end to end keep a byte order mark each. DOS ends one with Ctrl-Z.
        if line := line.strip().strip("\ufeff\x1a"):
            try:
                requests.append(_request(line, number))
            except ValueError as error:
                raise BenchError(f"{file}, line {number}: {error}") from None
    if not requests:
        raise BenchError(f"{file} holds no requests: write one on each line, such as {EXAMPLE}")
    requests.sort(key=lambda request: request.arrival)
    return [replace(each, arrival=each.arrival - requests[0].arrival) for each in requests]


def _lines(file: Path) -> Iterable[str]:
    """Not by `splitlines`, which also cuts at characters that a JSON string may hold."""
    try:
        data = file.read_bytes()
        return io.StringIO(data.decode(json.detect_encoding(data)), newline=None)
    except OSError as error:
        raise BenchError(f"cannot read {file}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding, "replace")
        number = io.StringIO(before, newline=None).read().count("\n") + 1
        cause = f"not {error.encoding.upper()} text: save the file as UTF-8"
        raise BenchError(f"{file}, line {number}: {cause}") from None


def _request(line: str, number: int) -> Request:
    try:
        fields = json.loads(line, strict=False)  # A tab may be typed into a prompt.
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise ValueError(f"not JSON ({cause}): a line is one object, such as {EXAMPLE}") from None
    except RecursionError:
        fields = None
    if not isinstance(fields, dict):
        raise ValueError(f"a line is one object, such as {EXAMPLE}")
    fields = {name: value for name, value in fields.items() if value is not None}
    arrival = _required(fields, "arrival")
    if type(arrival) not in (int, float) or not 0 <= arrival < _MOST_SECONDS:
        raise _wrong(fields, "arrival", "a number of seconds, 0 or more")
    label = _text(fields, "label").strip() if fields.get("label", "") != "" else None
    return Request(float(arrival), _prompt(fields), _count(fields, "output_tokens"), label, number)


def _prompt(fields: dict[str, Any]) -> str | int:
    if ("prompt" in fields) == ("prompt_tokens" in fields):
        both = ", not both" if "prompt" in fields else ""
        raise ValueError(f'give "prompt" or "prompt_tokens"{both}')
    return _text(fields, "prompt") if "prompt" in fields else _count(fields, "prompt_tokens")


def _text(fields: dict[str, Any], name: str) -> str:
    text = fields[name]
    if not isinstance(text, str) or not text:
        raise _wrong(fields, name, "some text")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError(f'"{name}" holds half of a surrogate pair') from None
    return text


def _count(fields: dict[str, Any], name: str) -> int:
    count = _required(fields, name)
    # Data frames write 64 as 64.0 in a column that has gaps.
    if type(count) not in (int, float) or not 1 <= count <= _MOST_TOKENS or count % 1:
        raise _wrong(fields, name, f"a whole number from 1 to {_MOST_TOKENS:,}")
    return int(count)


def _required(fields: dict[str, Any], name: str) -> Any:
    if name not in fields:
        raise ValueError(f'"{name}" is missing: a line looks like {EXAMPLE}')
    return fields[name]


def _wrong(fields: dict[str, Any], name: str, wanted: str) -> ValueError:
    return ValueError(f'"{name}" must be {wanted}, not {json.dumps(fields[name]):.40}')
