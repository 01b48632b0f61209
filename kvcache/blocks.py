"""Which blocks of a cache are held."""

BLOCK_TOKENS = 32


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


class Blocks:
    def __init__(self, total: int) -> None:
        self.total = total
        # A stack, so that a lightly loaded cache keeps to the same few pages of memory.
        self._free = list(reversed(range(total)))
        self._held: set[int] = set()

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def in_use(self) -> int:
        return len(self._held)

    def take(self, count: int) -> list[int]:
        if count > self.free:
            raise ValueError(f"{count} blocks wanted, and only {self.free} are free")
        blocks = [self._free.pop() for _ in range(count)]
        self._held.update(blocks)
        return blocks

    def release(self, blocks: list[int]) -> None:
        for block in reversed(blocks):
            self._held.remove(block)
            self._free.append(block)
