"""Prompts of a wanted length: ordinary prose, and then a question that takes long to answer.

Random tokens would not do. What a model writes after them is not language, and a drafter's
acceptance on that says nothing of real chats.
"""

import random
import re
import secrets
from dataclasses import dataclass
from functools import cache
from pydoc_data.topics import topics

_SUBJECTS = (
    "the history of the printing press",
    "how vaccines were discovered",
    "life in ancient Rome",
    "how the oceans shape the climate",
    "the industrial revolution",
    "how computers changed daily life",
    "the exploration of space",
    "the history of music",
    "how cities grow",
    "the evolution of birds",
    "the history of money",
    "how children learn languages",
)


@dataclass(frozen=True)
class TokenEstimator:
    """A prompt's tokens from its characters. The defaults are for a server with no `usage`."""

    bare_tokens: float = 40  # With no prose: the chat template, the serial and the question.
    tokens_per_character: float = 0.21

    def tokens(self, characters: int) -> int:
        return round(self.bare_tokens + characters * self.tokens_per_character)

    def characters(self, tokens: int) -> int:
        return max(0, round((tokens - self.bare_tokens) / self.tokens_per_character))


def prompt(characters: int, seed: int, index: int) -> str:
    """With about this many characters of prose."""
    rng = random.Random(f"{seed} {index}")
    subject = rng.choice(_SUBJECTS)
    # Not from the seed: a second run must miss the prefix cache that the first one filled.
    serial = f"{secrets.randbelow(10**8):08}"
    question = f"Now write a very long, detailed essay about {subject}."
    return f"{serial}. {_prose(characters, rng)}\n\n{question}"


def _prose(characters: int, rng: random.Random) -> str:
    text = ""
    while len(text) <= characters:
        text += " ".join(rng.sample(_sentences(), len(_sentences()))) + " "
    return text[: characters + 1].rpartition(" ")[0]


@cache
def _sentences() -> list[str]:
    """From Python's reference manual, without code, whose tokens per character would vary."""
    text = " ".join(" ".join(topics.values()).split())
    sentences = re.split(r"(?<=\.) ", text)
    return sorted({each for each in sentences if re.fullmatch(r"[A-Z][A-Za-z ,;-]{30,}\.", each)})
