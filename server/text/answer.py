"""The streaming parser of reasoning and tool calls. How the text is chunked changes nothing."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, NamedTuple, Self

import regex

from ..api.body import load_json
from .scanner import Reading, Scanner, Sink, after_blanks, any_of
from .tools.arguments import dumps, read_arguments, read_object
from .tools.formats import DEFAULT, HARMONY, CallFormat, ThinkingFormat

Json = dict[str, Any]

_CALL_FIELDS = {"name", "arguments", "parameters", "id", "type"}
_SEPARATORS = ",;] \t\r\n"


class Part(NamedTuple):
    """A `call` has the function's name as its text. `arguments` continue the latest call."""

    kind: Literal["content", "reasoning", "call", "arguments"]
    text: str


@dataclass(frozen=True)
class AnswerFormat:
    """What an answer may hold beside content."""

    thinking: ThinkingFormat | None = None
    is_thinking: bool = False  # The prompt ends with the opening marker.
    calls: CallFormat = DEFAULT
    functions: Mapping[str, Json] = field(default_factory=dict)  # Each one's parameters.
    continues: bool = False  # The prompt ends within the last message.

    @property
    def markers(self) -> list[str]:
        """The fixed texts that the parser looks for."""
        has_calls = self.functions or self.calls.before_content
        return [*(self.thinking or ()), *(self.calls.texts if has_calls else ())]

    def with_functions(self, functions: Mapping[str, Json]) -> Self:
        return replace(self, functions=functions)

    def under_grammar(self) -> Self:
        """No tag is forgotten then, so a string may hold what looks like the next one."""
        return replace(self, calls=replace(self.calls, forgets_end_tags=False))


class AnswerParser:
    def __init__(self, answer_format: AnswerFormat) -> None:
        self.is_thinking = answer_format.is_thinking
        self.is_in_arguments = False
        self._format, self._scanner = answer_format, Scanner()
        self._parts: list[Part] = []
        self._triggers = any_of(answer_format.calls.triggers if answer_format.functions else ())
        self._reading = self._harmony() if answer_format.calls == HARMONY else self._answer()

    def push(self, text: str) -> list[Part]:
        self._scanner.held += text
        next(self._reading, None)
        parts, self._parts = self._parts, []
        return parts

    def flush(self) -> list[Part]:
        self._scanner.ended = True
        return self.push("")

    def _answer(self) -> Reading[None]:
        scanner, thinking, end = self._scanner, self._format.thinking, []
        if thinking and (
            self.is_thinking or (yield from scanner.take(after_blanks(any_of([thinking.opening]))))
        ):
            yield from self._reasoning(thinking.closing, partial(self._emit, "reasoning"))
            yield from scanner.skip()
        if (
            thinking
            and thinking.then
            and (yield from scanner.take(after_blanks(any_of([thinking.then]))))
        ):
            end = [thinking.end]
            yield from scanner.skip()
        may_be_bare = self._format.functions and self._format.calls.bare
        if may_be_bare and (yield from scanner.peek(self._format.calls.bare_pattern)):
            yield from self._calls("")
        stop = after_blanks(f"(?:(?P<trigger>{self._triggers})|{any_of(end)})")
        if not (self._format.functions or end):
            stop = any_of([])  # So that no whitespace is held back.
        while found := (yield from scanner.until(stop, partial(self._emit, "content"))):
            if found["trigger"]:
                yield from self._calls(found[0])

    def _harmony(self) -> Reading[None]:
        """gpt-oss writes messages. A header names a channel, and may name a function."""
        scanner, end = self._scanner, "<|end|>"
        begun: set[str] = set()

        def text(kind: Literal["content", "reasoning"]) -> Reading[None]:
            separator = ["\n\n" * (kind in begun)]

            def emit(text: str) -> None:
                if text:
                    self._emit(kind, "".join([*separator, text]))
                    separator.clear()
                    begun.add(kind)

            if kind == "reasoning":
                yield from self._reasoning(end, emit)
            else:
                yield from scanner.until(any_of([end]), emit)

        if self._format.continues:
            yield from text("content")
        while (yield from scanner.until(any_of(["<|message|>"]), (pieces := []).append)):
            header = "".join(pieces)
            recipient = regex.search(r"to=(?:functions\.)?([\w.:-]+)", header)
            if recipient and recipient[1] in self._format.functions:
                yield from scanner.skip()
                yield from self._arguments(recipient[1], any_of([end]))
                yield from scanner.until(any_of([end]), lambda _: None)
            else:
                yield from text("reasoning" if "<|channel|>analysis" in header else "content")
        if "<|" not in (rest := "".join(pieces)):  # So it is no header that was cut short.
            self._emit("content", rest)

    def _reasoning(self, closing: str, sink: Sink) -> Reading[None]:
        self.is_thinking = True
        yield from self._scanner.skip()

        def emit(text: str) -> None:
            sink(text.rstrip() if self._scanner.ended else text)

        found = yield from self._scanner.until(after_blanks(any_of([closing])), emit)
        self.is_thinking = not found

    def _calls(self, trigger: str) -> Reading[None]:
        """Read the call after `trigger`, and any further calls."""
        scanner, calls = self._scanner, self._format.calls
        if not (yield from self._call(trigger)):
            return
        while True:
            yield from scanner.skip(_SEPARATORS)
            if found := (yield from scanner.take(self._triggers)):
                if not (yield from self._call(found[0])):
                    return
            elif (yield from scanner.peek(calls.next_call_pattern)):
                yield from self._call("")
            elif not (yield from scanner.take(calls.closing_pattern)):
                break
        if regex.fullmatch(calls.closing_pattern, scanner.held, partial=True):
            scanner.held = ""  # The answer was cut within a closing tag.

    def _call(self, trigger: str) -> Reading[bool]:
        """If it is no call after all, what was read becomes content."""
        scanner, calls = self._scanner, self._format.calls
        stop = f"{self._triggers}|{calls.closing_pattern}"
        head = yield from scanner.take(calls.head_pattern(trigger.strip()))
        if head and head["name"] in self._format.functions:
            yield from self._arguments(head["name"], stop)
            if "{" in head[0]:
                yield from read_object(scanner, stop, lambda _: None, depth=1)
            return True
        pieces = [head[0] if head else ""]
        if not calls.syntax:
            scanner.put_back(pieces.pop())
            if opening := (yield from scanner.take(r"[\s\[]*+(?=\{)")):
                pieces.append(opening[0])
                yield from read_object(scanner, stop, pieces.append)
                if self._take_whole("".join(pieces[1:])):
                    return True
        self._emit("content", trigger + "".join(pieces))
        return False

    def _arguments(self, name: str, stop: str) -> Reading[None]:
        self._parts.append(Part("call", name))
        self.is_in_arguments, calls = True, self._format.calls
        schema, emit = self._format.functions[name], partial(self._emit, "arguments")
        is_whole = yield from read_arguments(self._scanner, calls, schema, stop, emit)
        self.is_in_arguments = not is_whole

    def _take_whole(self, text: str) -> bool:
        """A call that could not stream: its fields are in another order, or it has no arguments."""
        try:
            fields = load_json(text)
            name, given = fields["name"], fields.get("arguments", fields.get("parameters")) or {}
            arguments = load_json(given) if isinstance(given, str) else given
            is_call = fields.keys() <= _CALL_FIELDS and isinstance(arguments, dict)
            if not (is_call and name in self._format.functions):
                return False
        except (ValueError, KeyError, TypeError):
            return False
        self._parts += Part("call", name), Part("arguments", dumps(arguments))
        self.is_in_arguments = False
        return True

    def _emit(self, kind: Literal["content", "reasoning", "arguments"], text: str) -> None:
        if self._parts and self._parts[-1].kind == kind:
            self._parts[-1] = Part(kind, self._parts[-1].text + text)
        elif text:
            self._parts.append(Part(kind, text))
