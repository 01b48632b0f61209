"""A Lark grammar that is being written, for a tokenizer whose special tokens match no string."""

import json
import re

from .messages import SpecialTokens

Piece = str | int  # Text, or a special token.


class Rules:
    """Its methods return Lark expressions."""

    def __init__(self, tokens: SpecialTokens) -> None:
        self._ids = dict(tokens)
        self._special = re.compile(f"({'|'.join(map(re.escape, self._ids)) or '(?!)'})")
        self._lines = ["TEXT: /(?s:.*)/"]

    def __len__(self) -> int:
        return len(self._lines)

    def named(self, expression: str, is_lazy: bool = False) -> str:
        name = f"rule_{len(self)}"
        self._lines.append(f"{name}{'[lazy]' * is_lazy}: {expression}")
        return name

    def lexeme(self, expression: str) -> str:
        name = f"LEXEME_{len(self)}"
        self._lines.append(f"{name}: {expression}")
        return name

    def literal(self, text: str, given: str = "") -> str:
        """A format's text. A client's is `given` in place of its %s, and names no token."""
        return _expression(self._pieces(text, given))

    def text_until(self, closing: str) -> str:
        """Any text, up to and with `closing`."""
        first, *rest = self._pieces(closing)
        if isinstance(first, int):
            return f"TEXT {_expression([first, *rest])}"
        if not rest:
            return self.named(f"TEXT {_expression([first])}", is_lazy=True)
        text = self.lexeme(f"TEXT {_expression([first])}")  # Or TEXT would take `first` for itself.
        return f"{text} {_expression(rest)}"

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def _pieces(self, text: str, given: str = "") -> list[Piece]:
        parts = filter(None, self._special.split(text))
        return [
            self._ids[part] if part in self._ids else part.replace("%s", given) for part in parts
        ]


def _expression(pieces: list[Piece]) -> str:
    return " ".join(
        f"<[{piece}]>" if isinstance(piece, int) else json.dumps(piece, ensure_ascii=False)
        for piece in pieces
        if piece != ""
    )
