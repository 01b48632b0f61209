"""A memory of ended attempts, so that a message which arrives late cannot revive one."""

# Far more than can end while one message is under way.
_REMEMBERED = 4096


class Ended:
    def __init__(self) -> None:
        self._ids: dict[str, None] = {}

    def add(self, id: str) -> None:
        self._ids[id] = None
        if len(self._ids) > _REMEMBERED:
            del self._ids[next(iter(self._ids))]

    def __contains__(self, id: str) -> bool:
        return id in self._ids
