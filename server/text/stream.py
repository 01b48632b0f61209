"""Tokens become text as they arrive, in whole characters, up to the first stop string."""

from tokenizers import Tokenizer

_CONTEXT_TOKENS = 4  # As many as a character has bytes.
_LONGEST_WAIT = 16  # Tokens, for a character to be completed.
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class Detokenizer:
    """Decodes each token after those before it, since a token's text can depend on them."""

    def __init__(self, tokenizer: Tokenizer, before: list[int]) -> None:
        self._tokenizer = tokenizer
        self._tokens = before[-_CONTEXT_TOKENS:]
        self._shown = len(self._tokens)  # Tokens whose text is out.
        self._shown_text = self._decoded()

    def push(self, token: int) -> str:
        if self._tokenizer.id_to_token(token) is None:  # A model's vocabulary may be padded.
            return ""
        self._tokens.append(token)
        text = self._unshown()
        if text.endswith(_INCOMPLETE) and len(self._tokens) - self._shown > _LONGEST_WAIT:
            del self._tokens[:-_CONTEXT_TOKENS]  # Only the last character can still come right.
            self._shown, self._shown_text = 0, self._decoded()[:-1]
            return text[:-1]
        if not text or text.endswith(_INCOMPLETE):
            return ""
        del self._tokens[: self._shown]
        self._shown, self._shown_text = len(self._tokens), self._decoded()
        return text

    def flush(self) -> str:
        """What is left at the end: a character that was cut short."""
        return self._unshown()

    def _unshown(self) -> str:
        return self._decoded()[len(self._shown_text) :]

    def _decoded(self) -> str:
        return self._tokenizer.decode(self._tokens, skip_special_tokens=False)


class StopStrings:
    """Holds back text that may be the beginning of a stop string."""

    def __init__(self, stops: list[str], included: bool = False) -> None:
        self.found: str | None = None  # The stop string that ended the text.
        self._included = included  # The text ends with the stop string, and not before it.
        self._stops = stops
        self._held = ""

    def push(self, text: str) -> str:
        if not self._stops:
            return text
        text = self._held + text
        if found := [(at, at + len(stop)) for stop in self._stops if (at := text.find(stop)) >= 0]:
            start, end = min(found)
            self.found, self._held = text[start:end], ""
            return text[: end if self._included else start]
        safe = min((possible_start(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        return self._held


def possible_start(text: str, stop: str) -> int:
    """Where the end of `text` could be the beginning of `stop`."""
    at = max(0, len(text) - len(stop) + 1)
    while (at := text.find(stop[0], at)) >= 0:
        if stop.startswith(text[at:]):
            return at
        at += 1
    return len(text)
