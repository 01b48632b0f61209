"""What a sandbox and its processes say to each other, in MessagePack."""

from typing import Literal

from msgspec import Struct

GRAMMAR_BYTES = 192 << 20  # For all the grammars of one router or worker together.
CHECK_SECONDS = 1.0  # CPU time, so that a busy machine refuses no more than an idle one.

# Causes of a process's death that its grammar would bring about again.
TOO_SLOW = "it takes too long"
TOO_LARGE = "it takes too much memory"
TOO_DEEP = "it is nested too deeply"


class TokenizerSpec(Struct, frozen=True):
    """The tokenizer, which the fork server is sent once."""

    json: str
    count: int  # The vocabulary size.
    ends: list[int]  # End tokens.


class Tags(Struct, frozen=True, tag=True):
    """Arguments as XML, an element for each. A string is bare there, and any other value JSON."""

    before: str  # With %s for the key.
    after: str
    before_json: str = ""  # If a value that is no string has another tag.

    @property
    def texts(self) -> tuple[str, ...]:
        return self.before, self.after, self.before_json


class Quotes(Struct, frozen=True, tag=True):
    """Arguments as JSON with bare keys, and strings unescaped between two of these quotes."""

    quote: str

    @property
    def texts(self) -> tuple[str, ...]:
        return (self.quote,)


Syntax = Tags | Quotes
SpecialTokens = tuple[tuple[str, int], ...]  # Each one's name and id.


class Constraint(Struct, frozen=True):
    """What a client wants an answer, or a call's arguments, to match."""

    kind: Literal["json", "regex", "grammar"]  # A JSON schema, a pattern, or GBNF or Lark.
    text: str
    strict: bool = True  # If not, a schema's keywords that cannot be enforced are dropped.
    syntax: Syntax | None = None  # In which a schema's object is written, if not in JSON.
    tokens: SpecialTokens = ()  # That the syntax names.


class Check(Struct, frozen=True, tag=True):
    """Make a constraint a rule that compiles within this time, or say what is wrong with it."""

    constraint: Constraint
    seconds: float = CHECK_SECONDS


class Compile(Struct, frozen=True, tag=True):
    """Compile the grammar that this process is to follow."""

    source: str


class Follow(Struct, frozen=True, tag=True):
    """Feed more tokens to a sequence's matcher, and compute the mask of what may come next."""

    sequence: int
    tokens: list[int]
    ended: list[int]  # Sequences whose matchers can go.


class JobResult(Struct, frozen=True):
    fault: str = ""
    mask: bytes = b""  # A bit for each allowed token.
    forced: list[int] = []  # Tokens that must come next, for jump-forward decoding.
    seconds: float = 0.0  # CPU time.
    death: str = ""  # Why the process has ended. The fork server sends this in its place.
    rule: str = ""  # A checked constraint, in Lark.
    dropped: list[str] = []  # The keywords that it had to do without.


GrammarJob = Check | Compile | Follow
