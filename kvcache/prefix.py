"""Names for prefixes, and an index of the blocks that hold them. No torch and no clock."""

from array import array
from bisect import bisect_left, insort
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import blake2b

from .census import Census

SPAN = 32  # Prefixes are named at every multiple of this, and a block is a whole number of spans.


def blocks_for(tokens: int, block_tokens: int = SPAN) -> int:
    return -(-tokens // block_tokens)


def _digest(data: bytes, kind: bytes = b"") -> bytes:
    """Cryptographic, since a tenant must not be able to forge another's."""
    return blake2b(data, digest_size=16, person=kind).digest()


def root_name(salt: str) -> bytes:
    return _digest(salt.encode(), b"salt")


def extend_names(names: list[bytes], tokens: Sequence[int], length: int) -> list[bytes]:
    """`names[i]` names the first i spans of `tokens`. Add those within `length` that it lacks."""
    for end in range(len(names) * SPAN, length + 1, SPAN):
        names.append(_digest(names[-1] + array("I", tokens[end - SPAN : end]).tobytes()))
    return names


def common_length(a: Sequence[object], b: Sequence[object]) -> int:
    most = min(len(a), len(b))
    return bisect_left(range(most), True, key=lambda i: a[: i + 1] != b[: i + 1])


@dataclass(frozen=True)
class Label:
    """What a block holds: these tokens, after the prefix with this name."""

    after: bytes
    tokens: tuple[int, ...]
    names: tuple[bytes, ...] = ()  # Of the prefixes that end in it, if it is whole.

    @property
    def name(self) -> bytes | None:
        return self.names[-1] if self.names else None


@dataclass(frozen=True)
class Match:
    """The last block is only partly of use, unless `length` is a whole number of blocks."""

    blocks: list[int]
    length: int


class PrefixIndex:
    def __init__(self, block_tokens: int) -> None:
        self._size = block_tokens
        self.census = Census()
        self.labels: dict[int, Label] = {}
        # Sorted, so that the block which agrees longest with some tokens is their neighbour.
        self._after: dict[bytes, list[tuple[tuple[int, ...], int]]] = {}

    def put(self, block: int, label: Label) -> None:
        self.drop(block)
        self.labels[block] = label
        for name in label.names:
            self.census.count(name, 1)
        insort(self._after.setdefault(label.after, []), (label.tokens, block))

    def drop(self, block: int) -> None:
        if label := self.labels.pop(block, None):
            for name in label.names:
                self.census.count(name, -1)
            siblings = self._after[label.after]
            del siblings[bisect_left(siblings, (label.tokens, block))]
            if not siblings:
                del self._after[label.after]

    def match(self, names: list[bytes], tokens: Sequence[int], most: int) -> Match:
        """The longest prefix of `tokens` that is here, to the token, and up to `most`."""
        blocks: list[int] = []
        length = 0
        while length < most and length == len(blocks) * self._size:
            wanted = tuple(tokens[length : min(most, length + self._size)])
            siblings = self._after.get(names[length // SPAN], [])
            at = bisect_left(siblings, (wanted,))
            agreed, block = max(
                (
                    (len(held) if held == wanted else common_length(held, wanted), block)
                    for held, block in siblings[max(0, at - 1) : at + 1]
                ),
                default=(0, 0),
            )
            if not agreed:
                break
            blocks.append(block)
            length += agreed
        return Match(blocks, length)
