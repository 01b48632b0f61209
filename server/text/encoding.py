"""Tokenizing a text of any length in bounded memory.

The library takes some 200 bytes for each token while it works, so a long text is tokenized in
overlapping windows. A window's ends may be tokenized unlike the whole text. Two windows are joined
in the middle of their overlap, and only if they agree on every token there.
"""

from bisect import bisect_left

from tokenizers import Tokenizer

WINDOW = 1 << 16  # Characters.
OVERLAP = 1 << 12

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


def _in_windows(tokenizer: Tokenizer, text: str, with_offsets: bool) -> Encoded | None:
    """None if two windows disagree, as they may on one word that is longer than their overlap."""
    all_ids: list[int] = []
    all_starts: list[int] = []
    (ids, starts), end = _window(tokenizer, text, 0), WINDOW
    while end < len(text):
        # From a token's start, so that a run such as "aaaa" is divided alike in both.
        at = bisect_left(starts, end - OVERLAP)
        if at == len(starts):
            return None
        next_ids, next_starts = _window(tokenizer, text, starts[at])
        middle = end - OVERLAP * 3 // 4, end - OVERLAP // 4
        ours, theirs = (slice(*(bisect_left(s, m) for m in middle)) for s in (starts, next_starts))
        if not ids[ours] or (ids[ours], starts[ours]) != (next_ids[theirs], next_starts[theirs]):
            return None
        all_ids += ids[: ours.start]
        all_starts += starts[: ours.start] if with_offsets else ()
        end = starts[at] + WINDOW
        ids, starts = next_ids[theirs.start :], next_starts[theirs.start :]
    all_ids += ids
    return all_ids, all_starts + starts


def _window(tokenizer: Tokenizer, text: str, first: int) -> Encoded:
    (encoded,) = tokenizer.encode_batch([text[first : first + WINDOW]], add_special_tokens=False)
    return encoded.ids, [first + start for start, _ in encoded.offsets]


def _specials(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """What the tokenizer adds before a text, and after it."""
    encoded = tokenizer.encode("a")
    added = encoded.special_tokens_mask
    return encoded.ids[: added.index(0)], encoded.ids[len(added) - added[::-1].index(0) :]
