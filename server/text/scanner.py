"""Reads text that arrives in pieces, so that a parser can be written as if it had all of it."""

from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

import regex

T = TypeVar("T")

Reading = Generator[None, None, T]  # It yields to wait for more text.
Sink = Callable[[str], object]
Match = regex.Match[str]

END = r"(?:\Z)"  # In a pattern: the end of the whole text, and not of what has arrived.


class Scanner:
    """More text must never lengthen a pattern's match, and no match may lie within another.

    The result would then depend on the pieces.
    """

    def __init__(self) -> None:
        self.held = ""  # What has arrived, and is not yet taken.
        self.ended = False

    def peek(self, pattern: str) -> Reading[Match | None]:
        while (found := self._find(regex.match, pattern)) and found.partial:
            yield
        return found

    def take(self, pattern: str) -> Reading[Match | None]:
        if found := (yield from self.peek(pattern)):
            self.held = self.held[found.end() :]
        return found

    def skip(self, characters: str | None = None) -> Reading[None]:
        """By default, whitespace."""
        while not (rest := self.held.lstrip(characters)) and not self.ended:
            self.held = ""
            yield
        self.held = rest

    def until(self, pattern: str, sink: Sink) -> Reading[Match | None]:
        """Take the next match, and give the text before it to `sink` as soon as that is sure."""
        while True:
            found = self._find(regex.search, pattern)
            sure = found.start() if found else len(self.held)
            if sure:
                sink(self.held[:sure])
            if found and not found.partial:
                self.held = self.held[found.end() :]
                return found
            self.held = self.held[sure:]
            if self.ended:
                return None
            yield

    def put_back(self, text: str) -> None:
        self.held = text + self.held

    def _find(self, how: Callable[..., Match | None], pattern: str) -> Match | None:
        if self.ended:
            return how(pattern, self.held)
        return how(pattern.replace(END, f"{END}."), self.held, partial=True)


def any_of(texts: Iterable[str]) -> str:
    return f"(?:{'|'.join(map(regex.escape, texts)) or '(?!)'})"


def after_blanks(pattern: str) -> str:
    """With any whitespace before it. A search for this is linear in the text."""
    return rf"(?<!\s)\s*+{pattern}"


def loosely(text: str, **holes: str) -> str:
    """A pattern for a format's text, in which whitespace may vary. It ends with its last word."""
    pattern = r"\s*+".join(map(regex.escape, text.split()))
    for letter, hole in holes.items():
        pattern = pattern.replace(f"%{letter}", hole)
    return pattern
