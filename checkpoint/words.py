"""The patterns by which byte-level tokenizers divide a text into words."""

_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LETTERS = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+"
_CASED_LETTERS = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"


def _words(letters: str, digits: str, after_symbols: str = "") -> str:
    symbols = rf" ?[^\s\p{{L}}\p{{N}}]+[\r\n{after_symbols}]*"
    return "|".join([letters, digits, symbols, r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"])


GPT4 = _words(_LETTERS, r"\p{N}{1,3}")
GPT4O = _words(f"(?:{_CASED_LETTERS}){_CONTRACTION}?", r"\p{N}{1,3}", "/")
QWEN = _words(_LETTERS, r"\p{N}")
TEKKEN = _words(_CASED_LETTERS, r"\p{N}", "/")
