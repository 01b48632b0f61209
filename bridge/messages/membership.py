"""Membership, between a worker and the router."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from .base import (
    BlockHash,
    Count,
    Id,
    KvPrecision,
    Measure,
    Message,
    PoolName,
    Positive,
    Precision,
    Seconds,
)

ProposerName = Literal["model", "suffix"]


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
    learns_drafter: bool = False  # If a router turns it off, workers load the original again.
    task: Literal["embed", "rerank"] | None = None  # Of a pooled model.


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
    state_bytes: Count = 0  # The most that a recurrent state adds to a transfer.
    short_context: Count = 0  # As the target's config has it.
    stages: list[StageInfo] = []  # If it is a pipeline, from the first layer on.
    runs_layerwise: bool = True  # It can stop at each layer, as the `attention` path needs.
    holds_experts: bool = True  # If not, it serves only that path.
    has_free_role: bool = False  # Then the router sets `pool`, and may change it.
    max_chunk: Positive = 1  # Prompt tokens in a step.


class Hello(Message, frozen=True):
    model: str | None = None  # Which of the router's it will serve. None is the first.


class Welcome(Message, frozen=True):
    deployment: Deployment
    first_shard: Count = 0  # For a worker that can hold only some feed-forward weights.


class Join(Message, frozen=True):
    info: WorkerInfo
    deployment: Deployment  # That it loaded. If the router has another, it answers as to a Hello.
    model: str | None = None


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
    is_of_files: bool = True  # Other files of the model might be the cure.


class Span(Struct, frozen=True, array_like=True):
    """Something that a worker did, for the timeline. Times are seconds of its wall clock."""

    track: str
    name: str
    start: float
    seconds: float
    details: dict[str, int]


class Acceptance(Struct, frozen=True, array_like=True):
    """Of one proposer's draft tokens. One is tested if all before it in its draft have held."""

    proposer: ProposerName
    version: Count
    tested: Count
    accepted: Count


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
    used_tokens: Count = 0  # Of `kv_tokens`, in the target's first KV group.
    acceptance: Annotated[list[Acceptance], Meta(max_length=64)] = []  # Since the last.
    drafter_version: Count = 0  # Of the draft model that it holds.


class Draining(Message, frozen=True):
    """A worker wants to stop. The router says it back, once no request needs the worker."""


class Left(Message, frozen=True):
    """The router tells the others that a worker is gone; a worker that stops tells the router."""

    worker: Id
