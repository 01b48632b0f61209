"""The unit that an engine works on."""

from dataclasses import dataclass, field

from ..bridge.messages import Sampling
from .proposers import Proposer


@dataclass(eq=False)
class Sequence:
    """Known tokens, and how many of them have KV. A step lets the second catch up."""

    id: str
    tokens: list[int]
    limit: int  # The length at which it ends.
    sampling: Sampling
    proposer: Proposer = field(default_factory=Proposer)
    computed: int = 0
    blocks: list[int] = field(default_factory=list)
    paused: bool = False  # It keeps its blocks, and takes no part in steps.
    decodes_here: bool = True  # If not, admitting it takes no time from others' steps.
    serial: int = 0  # Its place in the order of arrival.
    stepped_at: float = 0.0

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def room(self) -> int:
        """The longest draft that could be accepted whole: the target adds a token of its own."""
        return self.limit - len(self.tokens) - 1
