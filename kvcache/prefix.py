"""Names for prefixes, and an index of the blocks that hold them. No torch and no clock."""

from array import array
from bisect import bisect_left, insort
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import blake2b

from .census import Census

BLOCK_TOKENS = 32


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def _digest(data: bytes) -> bytes:
    return blake2b(data, digest_size=16).digest()  # A tenant must not be able to forge another's.


def root_name(salt: str) -> bytes:
    return _digest(salt.encode())


def extend_names(names: list[bytes], tokens: Sequence[int], length: int) -> list[bytes]:
    """`names[i]` names the first i blocks of `tokens`. Add those within `length` that it lacks."""
    for end in range(len(names) * BLOCK_TOKENS, length + 1, BLOCK_TOKENS):
        names.append(_digest(names[-1] + array("I", tokens[end - BLOCK_TOKENS : end]).tobytes()))
    return names


def common_length(a: Sequence[object], b: Sequence[object]) -> int:
    most = min(len(a), len(b))
    return bisect_left(range(most), True, key=lambda i: a[: i + 1] != b[: i + 1])


@dataclass(frozen=True)
class Label:
    """What a block holds: these tokens, after the prefix with this name."""

    after: bytes
    tokens: tuple[int, ...]
    name: bytes | None = None  # Of the prefix that it ends, if it is whole.


@dataclass(frozen=True)
class Match:
    """The last block is only partly of use, unless `length` is a whole number of blocks."""

    blocks: list[int]
    length: int

    @property
    def whole(self) -> list[int]:
        return self.blocks[: self.length // BLOCK_TOKENS]


class PrefixIndex:
    def __init__(self) -> None:
        self.census = Census()
        self.labels: dict[int, Label] = {}
        # Sorted, so that the block which agrees longest with some tokens is their neighbour.
        self._after: dict[bytes, list[tuple[tuple[int, ...], int]]] = {}

    def put(self, block: int, label: Label) -> None:
        self.drop(block)
        self.labels[block] = label
        if label.name:
            self.census.count(label.name, 1)
        insort(self._after.setdefault(label.after, []), (label.tokens, block))

    def drop(self, block: int) -> None:
        if label := self.labels.pop(block, None):
            if label.name:
                self.census.count(label.name, -1)
            siblings = self._after[label.after]
            del siblings[bisect_left(siblings, (label.tokens, block))]
            if not siblings:
                del self._after[label.after]

    def match(self, names: list[bytes], tokens: Sequence[int], most: int) -> Match:
        """The longest prefix of `tokens` that is here, to the token, and up to `most`."""
        blocks: list[int] = []
        length = 0
        while length < most and length == len(blocks) * BLOCK_TOKENS:
            wanted = tuple(tokens[length : min(most, length + BLOCK_TOKENS)])
            siblings = self._after.get(names[len(blocks)], [])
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
