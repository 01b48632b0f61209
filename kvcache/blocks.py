"""Which blocks of a cache are held."""

BLOCK_TOKENS = 32


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


class Blocks:
    def __init__(self, total: int) -> None:
        self.total = total
        # A stack, so that a lightly loaded cache keeps to the same few pages of memory.
        self._free = list(reversed(range(total)))
        self._holders: dict[int, int] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def in_use(self) -> int:
        return len(self._holders)

    def take(self, count: int) -> list[int]:
        if count > self.free:
            raise ValueError(f"{count} blocks wanted, and only {self.free} are free")
        blocks = [self._free.pop() for _ in range(count)]
        self._holders |= dict.fromkeys(blocks, 1)
        return blocks

    def share(self, blocks: list[int]) -> list[int]:
        """Hold them once more. Nobody may write to a shared block."""
        for block in blocks:
            self._holders[block] += 1
        return list(blocks)

    def release(self, blocks: list[int]) -> None:
        for block in reversed(blocks):
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]
                self._free.append(block)
