"""Block hashes, and the prefix cache's index. No torch and no clock."""

from array import array
from bisect import bisect_left, insort
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import blake2b

from .events import KvEvents

SPAN = 32  # Prefixes are hashed at every multiple of this, and a block is a whole number of spans.


def blocks_for(tokens: int, block_tokens: int = SPAN) -> int:
    return -(-tokens // block_tokens)


def first_seen(position: int, window: int) -> int:
    """Where the span begins that has the oldest token which a query at `position` sees."""
    return max(0, position - window + 1) // SPAN * SPAN if window else 0


def _digest(data: bytes, kind: bytes = b"") -> bytes:
    """Cryptographic, since a tenant must not be able to forge another's."""
    return blake2b(data, digest_size=16, person=kind).digest()


def is_long(length: int, short_context: int) -> bool:
    """Whether a sequence has LongRoPE's long angles. Other models have no `short_context`."""
    return 0 < short_context < length


def root_hash(salt: str, long: bool = False) -> bytes:
    """With LongRoPE, a long sequence and a short one share no KV."""
    return _digest(salt.encode(), b"long salt" if long else b"salt")


def in_window(block_hash: bytes) -> bytes:
    """What a worker reports when it has that block for its layers with a sliding window."""
    return block_hash[::-1]


def extend_hashes(hashes: list[bytes], tokens: Sequence[int], length: int) -> list[bytes]:
    """`hashes[i]` covers the first i spans of `tokens`. Add those within `length` that it lacks."""
    for end in range(len(hashes) * SPAN, length + 1, SPAN):
        hashes.append(_digest(hashes[-1] + array("I", tokens[end - SPAN : end]).tobytes()))
    return hashes


def common_length(a: Sequence[object], b: Sequence[object]) -> int:
    most = min(len(a), len(b))
    return bisect_left(range(most), True, key=lambda i: a[: i + 1] != b[: i + 1])


@dataclass(frozen=True)
class BlockKey:
    """What a block holds: these tokens, after the prefix with this hash."""

    parent_hash: bytes
    tokens: tuple[int, ...]
    hashes: tuple[bytes, ...] = ()  # Of the prefixes that end in it, if it is whole.

    @property
    def block_hash(self) -> bytes | None:
        return self.hashes[-1] if self.hashes else None


class PrefixIndex:
    def __init__(self, block_tokens: int) -> None:
        self._size = block_tokens
        self.events = KvEvents()
        self.keys: dict[int, BlockKey] = {}
        # Sorted, so that the block which agrees longest with some tokens is their neighbour.
        self._children: dict[bytes, list[tuple[tuple[int, ...], int]]] = {}

    def put(self, block: int, key: BlockKey) -> None:
        self.drop(block)
        self.keys[block] = key
        for block_hash in key.hashes:
            self.events.count(block_hash, 1)
        insort(self._children.setdefault(key.parent_hash, []), (key.tokens, block))

    def drop(self, block: int) -> None:
        if key := self.keys.pop(block, None):
            for block_hash in key.hashes:
                self.events.count(block_hash, -1)
            siblings = self._children[key.parent_hash]
            del siblings[bisect_left(siblings, (key.tokens, block))]
            if not siblings:
                del self._children[key.parent_hash]

    def match(
        self, hashes: list[bytes], tokens: Sequence[int], first: int, most: int
    ) -> tuple[list[int], int]:
        """The blocks of `tokens` from block `first` on, and how far they reach, up to `most`.

        That is to the token, so the last block may be only partly of use.
        """
        blocks: list[int] = []
        length = first * self._size
        while length < most and length == (first + len(blocks)) * self._size:
            wanted = tuple(tokens[length : min(most, length + self._size)])
            siblings = self._children.get(hashes[length // SPAN], [])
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
        return blocks, length
