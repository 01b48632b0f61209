"""Tokenizing a text of any length in bounded memory.

The library takes some 200 bytes for each token while it works, so a long text is tokenized in
overlapping windows. A window's ends may be tokenized unlike the whole text. Two windows are joined
in the middle of their overlap, and only if they agree on every token there.
"""

from bisect import bisect_left

from tokenizers import Tokenizer

WINDOW = 1 << 14  # Characters.
OVERLAP = 1 << 11

Encoded = tuple[list[int], list[int]]  # Tokens, and the character at which each begins.


def encode(
    tokenizer: Tokenizer, text: str, with_specials: bool = False, with_offsets: bool = False
) -> Encoded:
    if len(text) > WINDOW and (windowed := _in_windows(tokenizer, text, with_offsets)):
        ids, starts = windowed
        before, after = _specials(tokenizer) if with_specials else ([], [])
        ids[:0] = before
        ids += after
        return ids, [0] * len(before) + starts + [0] * len(after) if with_offsets else []
    # The batch forms release the GIL.
    whole = tokenizer.encode_batch if with_offsets else tokenizer.encode_batch_fast
    (encoded,) = whole([text], add_special_tokens=with_specials)
    return encoded.ids, [start for start, _ in encoded.offsets] if with_offsets else []


class _Window:
    """Offsets are looked up singly: a list of them all would hold the GIL for milliseconds."""

    def __init__(self, tokenizer: Tokenizer, text: str, first: int) -> None:
        self._first, self.end = first, first + WINDOW
        (self._encoded,) = tokenizer.encode_batch(
            [text[first : self.end]], add_special_tokens=False
        )
        self.ids = self._encoded.ids

    def start_of(self, index: int) -> int:
        start, _ = self._encoded.token_to_chars(index) or (0, 0)
        return self._first + start

    def index_at(self, character: int) -> int:
        """Of the first token that begins there or later."""
        return bisect_left(range(len(self.ids)), character, key=self.start_of)

    def between(self, first: int, end: int, with_offsets: bool) -> Encoded:
        indices = range(self.index_at(first), self.index_at(end))
        starts = [self.start_of(index) for index in indices] if with_offsets else []
        return self.ids[indices.start : indices.stop], starts


def _in_windows(tokenizer: Tokenizer, text: str, with_offsets: bool) -> Encoded | None:
    """None if two windows disagree, as they may on one word that is longer than their overlap."""
    all_ids: list[int] = []
    all_starts: list[int] = []
    window, done = _Window(tokenizer, text, 0), 0
    while window.end < len(text):
        # From a token's start, so that a run such as "aaaa" is divided alike in both.
        if (index := window.index_at(window.end - OVERLAP)) == len(window.ids):
            return None
        following = _Window(tokenizer, text, window.start_of(index))
        middle = window.end - OVERLAP * 3 // 4, window.end - OVERLAP // 4
        ours, theirs = (each.between(*middle, with_offsets=True) for each in (window, following))
        if not ours[0] or ours != theirs:
            return None
        ids, starts = window.between(done, middle[0], with_offsets)
        all_ids += ids
        all_starts += starts
        window, done = following, middle[0]
    ids, starts = window.between(done, len(text) + 1, with_offsets)
    all_ids += ids
    return all_ids, all_starts + starts


def _specials(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """What the tokenizer adds before a text, and after it."""
    encoded = tokenizer.encode("a")
    added = encoded.special_tokens_mask
    return encoded.ids[: added.index(0)], encoded.ids[len(added) - added[::-1].index(0) :]
