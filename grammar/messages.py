"""What a sandbox and its processes say to each other, in MessagePack."""

from msgspec import Struct

GRAMMAR_BYTES = 192 << 20  # For all the grammars of one router or worker together.


class Tokens(Struct, frozen=True):
    """The tokenizer, which the fork server is sent once."""

    json: str
    count: int
    ends: list[int]


class Check(Struct, frozen=True, tag=True):
    """Compile each grammar, and say what is wrong with it."""

    sources: tuple[str, ...]


class Compile(Struct, frozen=True, tag=True):
    """Compile the grammar that this process is to follow."""

    source: str


class Follow(Struct, frozen=True, tag=True):
    """Feed more tokens to a sequence's matcher, and compute the mask of what may come next."""

    sequence: int
    tokens: list[int]
    ended: list[int]  # Sequences whose matchers can go.


class Reply(Struct, frozen=True):
    faults: list[str] = []  # For each grammar; empty where there is none.
    mask: bytes = b""  # A bit for each allowed token.
    forced: list[int] = []
    seconds: float = 0.0  # Of the processor.
    death: str = ""  # Why the process has ended. The fork server sends this in its place.


Job = Check | Compile | Follow
