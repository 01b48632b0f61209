"""Everything that crosses the bridge. Positions count from a sequence's first prompt token."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

# Raise when a message is added or changed. Peers of different versions refuse each other.
PROTOCOL_VERSION = 9
MAX_LOGPROBS = 20
HEARTBEAT_SECONDS = 0.25
LOOPBACK = "127.0.0.1"

PoolName = Literal["prefill", "decode"]
Precision = Literal["int4", "int6", "int8", "bfloat16", "float32"]
KvPrecision = Literal["int8"]
KvTransportName = Literal["auto", "zmq", "shm", "nixl"]
Finish = Literal["stop", "length"]

Count = Annotated[int, Meta(ge=0, lt=2**31)]
Chance = Annotated[float, Meta(ge=0, le=1)]
Nudge = Annotated[float, Meta(ge=-100, le=100)]
Seconds = Annotated[float, Meta(ge=0, le=1e6)]
Measure = Annotated[float, Meta(ge=1e-15, le=1e15)]
BlockHash = Annotated[bytes, Meta(min_length=16, max_length=16)]  # Of a prefix.
Positive = Annotated[int, Meta(ge=1, le=2**20)]
Id = Annotated[str, Meta(max_length=128)]
TokenIds = Annotated[list[Count], Meta(min_length=1)]


class Message(Struct, frozen=True, tag=True, array_like=True):
    pass


# Membership, between a worker and the router.


class ModelName(Struct, frozen=True):
    name: str
    revision: str | None
    in_transformers: bool = False  # Even if its family is native.


class Tuning(Struct, frozen=True):
    """Choices that the user has pinned. None leaves one to the measured costs."""

    tbt_target: float | None = None
    overlap: bool = True
    draft_tokens: int | None = None
    draft_branches: int | None = None
    micro_batches: int | None = None


class Deployment(Struct, frozen=True):
    """What a worker learns from the router."""

    target: ModelName
    drafter: ModelName | Literal["ngram", "none"]
    precision: Precision | None  # For workers that were given none. None is each device's usual.
    max_context: int | None
    tuning: Tuning = Tuning()
    trace: bool = False  # Whether heartbeats carry a span for each message, as for each step.
    prefix_cache: bool = True
    ffn_only: bool = False  # Whether decode workers hold nothing but feed-forward weights.
    kv_precision: KvPrecision | None = None  # As `precision`. None leaves KV in floats.


class Speed(Struct, frozen=True, array_like=True):
    """The `Roofline` of a worker's largest model: costs, not rates. /workers shows these names."""

    step: Measure = 0.05  # Seconds to read the weights.
    token: Measure = 0.01  # Seconds to multiply one row by them.
    kv: Measure = 1e-9  # Reading one token's KV, as a share of `step`.
    attention: Measure = 1e-9  # Attending to one token, as a share of `token`.
    feed: Annotated[float, Meta(ge=0, lt=1)] = 0.0  # The FFN layers' share of both.
    density: Annotated[float, Meta(gt=0, le=1)] = 1.0  # The share of experts that a token uses.


class LinkState(Struct, frozen=True, array_like=True):
    reachable: bool = True
    round_trip: Seconds | None = None
    bandwidth: Measure | None = None  # Bytes a second.
    kv_transport: Id | None = None
    kv_bandwidth: Measure | None = None


class FfnShards(Struct, frozen=True):
    """The feed-forward weights that a decode worker runs for others."""

    model: dict[str, str]
    shards: tuple[Count, Count]  # [first, end), as `ModelConfig.shard` counts.
    all_shards: Positive
    layers: Positive
    row_bytes: Count  # That cross, each way, for a token in a layer.

    def __post_init__(self) -> None:
        if not self.shards[0] < self.shards[1] <= self.all_shards:
            raise ValueError("no such shards")

    @property
    def in_words(self) -> str:
        (first, end), experts = self.shards, self.all_shards // self.layers
        if experts == 1:
            return f"layers {first} to {end - 1} of {self.layers}"
        partly = " (some in part)" * bool(first % self.layers or end % self.layers)
        return f"experts {first // self.layers} to {(end - 1) // self.layers} of {experts}{partly}"


class StageInfo(Struct, frozen=True):
    """One stage of a worker's pipeline. If it has several ranks, this is of the first."""

    layers: tuple[Count, Count]  # [first, end)
    host: Id
    device: Id
    kernels: Id
    precision: Precision
    cores: Count
    memory: int

    @property
    def in_words(self) -> str:
        return f"layers {self.layers[0]} to {self.layers[1] - 1}"


class WorkerInfo(Struct, frozen=True):
    """What a worker holds, once it has loaded."""

    pool: PoolName
    pid: int
    address: str
    device: str
    kernels: str
    cores: Count
    memory: int
    kv_blocks: Count
    context: Count
    precision: Precision
    # The identity of each model that it holds.
    target: dict[str, str] | None
    drafter: dict[str, str] | None
    kv_tokens: Annotated[int, Meta(ge=1, lt=2**40)] = 1  # That each model has room for.
    token_bytes: Count = 0  # Of the target's KV, over all layers.
    speed: Speed = Speed()
    block_tokens: Annotated[int, Meta(ge=32, le=4096)] = 32
    ffn_shards: FfnShards | None = None
    borrowed_cores: Count = 0
    ranks: Positive = 1  # `cores` and `memory` are each one's.
    prefill_only: bool = False  # It prefills for `split`, and decodes nothing.
    kv_dtype: Id = "float16"
    quantization: Id | None = None  # The checkpoint's own, such as Q4_K_M.
    window: Count = 0  # Some of the target's layers keep only so many tokens.
    window_token_bytes: Count = 0  # Their part of `token_bytes`.
    short_context: Count = 0  # As the target's config has it.
    stages: list[StageInfo] = []  # If it is a pipeline, from the first layer on.
    runs_layerwise: bool = True  # It can stop at each layer, as the `attention` path needs.
    holds_experts: bool = True  # If not, it serves only that path.
    has_free_role: bool = False  # Then the router sets `pool`, and may change it.


class Hello(Message, frozen=True):
    pass


class Welcome(Message, frozen=True):
    deployment: Deployment
    first_shard: Count = 0  # For a worker that can hold only some feed-forward weights.


class Join(Message, frozen=True):
    info: WorkerInfo
    deployment: Deployment  # That it loaded. If the router has another, it answers as to a Hello.


class Joined(Message, frozen=True):
    pass


class JoinGroup(Message, frozen=True):
    """One command's ranks look for the others of their worker. It is sent until they are found."""

    name: Id
    member: Id  # New at each start.
    size: Positive  # Of the whole group.
    ranks: Positive  # That this command starts.
    options: dict[Id, Id]  # That every command must have alike.
    machine: Annotated[str, Meta(max_length=512)]
    memory: int
    host: Id  # Where its ranks listen,
    port: Count  # and where it would run the group's store.


class GroupIncomplete(Message, frozen=True):
    missing: Count  # Ranks.


class GroupFormed(Message, frozen=True):
    first_rank: Count  # Of this command's.
    host: Id  # Of the store, which rank 0 runs.
    port: Count


class Refused(Message, frozen=True):
    reason: str


class Span(Struct, frozen=True, array_like=True):
    """Something that a worker did, for the timeline. Times are seconds of its wall clock."""

    track: str
    name: str
    start: float
    seconds: float
    details: dict[str, int]


class Heartbeat(Message, frozen=True):
    progress: int  # Operations finished; it must move while `stepping`.
    stepping: bool
    kv_blocks_in_use: Count
    counts: dict[str, Annotated[int, Meta(ge=0)]]  # What each counter gained since the last.
    spans: list[Span] = []
    speed: Speed | None = None
    links: dict[Id, LinkState] = {}
    prefixes_gained: list[BlockHash] = []
    prefixes_lost: list[BlockHash] = []
    tiers: dict[str, int] = {}  # Bytes in each.
    waiting: Count = 0  # Sequences.
    running: Count = 0
    clock: float = 0.0  # That the spans are by, as this was sent.
    other_speeds: dict[Literal["borrowing", "drafter"], Speed] = {}
    expert_rows: Annotated[list[Count], Meta(max_length=1024)] = []  # Since the last.
    max_running: Positive | None = None  # Sequences that it has the time to decode at once.
    queued: list[Id] = []  # The attempts that wait to be admitted.
    pending_tokens: dict[Id, Count] = {}  # Of each prompt that it is prefilling.
    windows_are_full: bool = False  # It has no room for another sequence's sliding windows.


class Draining(Message, frozen=True):
    """A worker wants to stop. The router says it back, once no request needs the worker."""


class Left(Message, frozen=True):
    """The router tells the others that a worker is gone; a worker that stops tells the router."""

    worker: Id


# Attempts, between the router and a worker.


class Sampling(Struct, frozen=True, omit_defaults=True):
    """All that decides a sequence's tokens, and what is told of each."""

    temperature: Annotated[float, Meta(ge=0, le=100)] = 0.0
    top_k: Count = 0  # Zero keeps all.
    top_p: Chance = 1.0
    seed: Annotated[int, Meta(ge=0)] = 0
    sample: Count = 0
    min_p: Chance = 0.0
    logit_bias: dict[Count, Nudge] = {}
    presence_penalty: Nudge = 0.0
    frequency_penalty: Nudge = 0.0
    repetition_penalty: Annotated[float, Meta(ge=0.1, le=10)] = 1.0
    min_tokens: Count = 0
    stop_tokens: list[Count] = []
    ignore_eos: bool = False
    grammar: str | None = None  # In llguidance's dialect of Lark.
    logprobs: Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)] | None = None  # Runners-up for each.
    prompt_logprobs: Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)] = 0  # If the prompt is scored.


class Attempt(Struct, frozen=True):
    """All that is needed to go on with a sequence, anywhere."""

    id: Id
    tokens: TokenIds  # The prompt, and any output that earlier attempts committed.
    limit: Count  # The length at which the sequence ends.
    sampling: Sampling
    prompt_length: Count = 0
    score_from: Annotated[int, Meta(ge=1)] | None = None  # Prompt logprobs are wanted from here.
    salt: str = ""  # Only attempts with the same one share KV.
    request: int = 0  # Counts arrivals at the router. A request's samples have the same.
    priority: int = 0  # The lowest goes first.


class Peer(Struct, frozen=True):
    id: Id
    address: str
    shards: tuple[Count, Count] = (0, 0)  # The feed-forward weights that it will run.


class Generate(Message, frozen=True):
    attempt: Attempt
    kv_target: Peer | None = None  # Takes the sequence over after its first token.
    drafter: Peer | None = None
    kv_source: Peer | None = None  # Is asked for KV of the prompt.
    remote_ffn: bool = False  # After the prompt, the `Peers` run its feed-forward layers.


class Peers(Message, frozen=True):
    """The decode workers, for a prefill worker to measure its links to."""

    peers: list[Peer]


class Ping(Message, frozen=True):
    sent_at: Annotated[float, Meta(ge=0, le=1e15)] | None  # None wants no answer.
    padding: bytes = b""


class Pong(Message, frozen=True):
    sent_at: Annotated[float, Meta(ge=0, le=1e15)]


class Logprob(Struct, frozen=True, array_like=True, gc=False):
    token: Count
    logprob: float
    top: list[tuple[Count, float]]
    rank: Count = 1  # The likeliest token has 1.


class Scores(Message, frozen=True):
    """Of prompt tokens. They all come before the first `Tokens`."""

    id: Id
    position: Count
    logprobs: list[Logprob]


class PrefillDone(Message, frozen=True):
    id: Id
    cached: Count  # Tokens that were not computed.
    seconds: Seconds


class Tokens(Struct, frozen=True, array_like=True):
    id: Id
    position: Count
    tokens: list[Count]  # Empty only where the limit allows none.
    finish: Finish | None = None
    drafted: Count = 0
    accepted: Count = 0
    logprobs: list[Logprob] = []


class Stepped(Message, frozen=True):
    """What one step added to each sequence."""

    added: list[Tokens]


class HandedOver(Message, frozen=True):
    """The decode worker has all the KV, this long after the first token."""

    id: Id
    seconds: Seconds


class Preempted(Message, frozen=True):
    """The worker needed the sequence's room, and let it go."""

    id: Id


class Failed(Message, frozen=True):
    id: Id
    reason: str
    by_grammar: bool = False  # So the request is at fault, and not the worker.
    unreachable: Id | None = None


class Prefetch(Message, frozen=True):
    """Fetch the KV of a sequence that runs elsewhere into the prefix cache, and compute nothing."""

    attempt: Attempt
    source: Peer


class Prefetched(Message, frozen=True):
    id: Id
    cached: Count
    lost_source: bool


class Abort(Message, frozen=True):
    id: Id


# Moving KV between workers. worker/connector.py and worker/fetch.py have the order.


class Reserve(Message, frozen=True):
    attempt: Attempt


class Reserved(Message, frozen=True):
    id: Id
    cached: Count  # Tokens whose KV need not be sent.


class Fetch(Message, frozen=True):
    id: Id
    tokens: TokenIds
    root_hash: bytes
    cached: Count


class FetchReply(Message, frozen=True):
    id: Id
    until: Count  # KV follows from what the asker has cached, up to here.


class KvChunk(Message, frozen=True):
    """A region of KV in the portable layout. Ranges are [first, end)."""

    id: Id
    dtype: str
    layers: tuple[Count, Count]
    heads: tuple[Count, Count]
    tokens: tuple[Count, Count]
    checksum: int
    data: memoryview
    group: Count = 0  # Of the model's KV groups.
    staged: tuple[Count, Count] | None = None  # Where its data is, if in the sender's buffer.


class KvOffer(Message, frozen=True):
    """bridge/kv/links.py has the order of these four."""

    transport: Id
    handle: Annotated[bytes, Meta(max_length=1 << 16)]


class KvTrial(Message, frozen=True):
    checksum: int
    staged: tuple[Count, Count]


class KvPulled(Message, frozen=True):
    pass


class KvDeclined(Message, frozen=True):
    reason: Annotated[str, Meta(max_length=300)]
    is_fault: bool


class Handover(Message, frozen=True):
    id: Id
    first_token: Count


class Received(Message, frozen=True):
    id: Id


# Drafting, between a verifier and a drafter. engine/speculation/protocol.py has the rules.


class Prices(Struct, frozen=True, array_like=True):
    """What a draft costs its verifier, in the tokens that the same time would give otherwise."""

    rows: list[float] = []  # Of verifying each token. No longer draft is wanted.
    step: float = 0.0  # Of waiting for one more.


class DraftOpen(Message, frozen=True):
    attempt: Attempt
    prices: Prices  # If no draft is wanted, its prefill can wait.


class Verdict(Message, frozen=True):
    """The target committed these tokens, and wants a draft of what follows them."""

    id: Id
    position: Count
    tokens: TokenIds
    prices: Prices


class Verifying(Message, frozen=True):
    """A step has begun with this draft, so the drafter can work ahead of its verdict."""

    id: Id
    position: Count
    tokens: list[Count]


class Draft(Message, frozen=True):
    """A chain of draft tokens from `position` on."""

    id: Id
    position: Count
    tokens: list[Count]
    step_seconds: Seconds  # What each further token would take.


class DraftClose(Message, frozen=True):
    id: Id


# Feed-forward layers, between a prefill worker and an FFN worker. activations.py has the frames.


class FfnRequest(Message, frozen=True):
    ticket: int
    layer: Count
    groups: Annotated[list[tuple[Count, Positive]], Meta(min_length=1)]  # Each expert's rows.
    checksum: int
    data: memoryview


class FfnReply(Message, frozen=True):
    ticket: int
    seconds: Seconds  # Computing.
    waited: Seconds
    checksum: int
    data: memoryview


# Traces name a message by its class, except for these, whose names in traces are released.
TRACE_NAMES: dict[type[Message], str] = {
    PrefillDone: "PromptRead",
    FetchReply: "Lent",
    FfnRequest: "Feed",
    FfnReply: "Fed",
}

# What passes between workers, as the metrics count it.
KINDS: dict[type[Message], str] = {
    **dict.fromkeys((Fetch, FetchReply, Reserve, Reserved, KvChunk, Handover, Received), "kv"),
    **dict.fromkeys((DraftOpen, Verdict, Verifying, Draft, DraftClose), "draft"),
    **dict.fromkeys((FfnRequest, FfnReply), "activations"),
}
