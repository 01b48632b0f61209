"""GBNF becomes Lark by llguidance's converter, which is given only what it reads rightly."""

import re
from collections.abc import Iterable

from llguidance import LLMatcher, LLTokenizer
from llguidance.gbnf_to_lark import gbnf_to_lark, is_lark_syntax

from .sentences import Sentences

_ROOT = re.compile(r"^[ \t]*root[ \t]*::=", re.MULTILINE)
_TOKEN = re.compile(r'#.*|"(?:\\.|[^"\\])*"?|\[(?:\\.|[^\]\\])*\]?|[\w-]+|\.')
_LARK_TOKEN = re.compile(r'"(?:\\.|[^"\\])*"|//.*|/(?:\\.|[^/\\])*/|%.*|\b([A-Za-z_]\w*)')
_CHARACTER = re.compile(r"\\(u[0-9a-fA-F]{4}|U00[01][0-9a-fA-F]{5})|\\([][])|\\.|(?!^)([&~[])")
_RESPELLED = {".": r'([^\n] | "\n")', "start": "start--"}  # The converter's name for `root`.
_TRIAL_STEPS = 40_000  # Of deriving sentences: some hundreds of them, in a tenth of a second.


def as_lark(text: str) -> str:
    """Raises ValueError if it is neither GBNF nor Lark."""
    if is_lark_syntax(text) and not _ROOT.search(text):
        return text
    try:
        lark = gbnf_to_lark(text := _TOKEN.sub(_respell, text))
    except Exception as error:  # The converter raises nothing narrower.
        raise ValueError(f"it is neither GBNF nor Lark ({error})") from None
    # Lark's terminals match greedily, so one can eat what should follow it, and GBNF has none. A
    # grammar without recursion keeps its meaning as a single terminal, and any other with a
    # terminal for each character. That makes masks a hundred times slower, so it must be needed.
    rules = [name for name in _LARK_TOKEN.findall(lark) if name and not name.isupper()]
    if rules == ["start"]:
        return lark.replace("\nstart:", "\nstart: ROOT\nROOT:", 1)
    derived = Sentences(text)
    sentences = list(derived.within(_TRIAL_STEPS))
    if sentences and derived.are_varied and _accepts_all(lark, sentences):
        return lark
    return _LARK_TOKEN.sub(_without_long_terminals, lark)


def _accepts_all(lark: str, sentences: Iterable[str]) -> bool:
    start = LLMatcher(LLTokenizer("byte"), lark, log_level=0)

    def accepts(sentence: str) -> bool:
        matcher = start.deep_copy()
        return matcher.consume_tokens(list(sentence.encode())) and matcher.is_accepting()

    return all(map(accepts, sentences))


def _without_long_terminals(token: re.Match[str]) -> str:
    text = token[0]
    if text[0] == '"' and (characters := re.findall(r"\\x..|\\?.", text[1:-1])):
        return "(" + " ".join(f'"{each}"' for each in characters) + ")"
    return f"t-{text.lower()}" if token[1] and text.isupper() else text


def _respell(token: re.Match[str]) -> str:
    text = token[0]
    return _CHARACTER.sub(_plainly, text) if text[0] in '"[' else _RESPELLED.get(text, text)


def _plainly(match: re.Match[str]) -> str:
    """The converter mangles Unicode escapes, and leaves a class's `&&` to mean an intersection."""
    number, character = match[1], match[2] or match[3]
    if not (number or character):
        return match[0]
    code = int(number[1:], 16) if number else ord(character)
    return chr(code) if code > 0x7F else f"\\x{code:02x}"
