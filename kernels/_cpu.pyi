"""The C++ kernels. Arrays are C-contiguous; kernels/cpu/format.h gives their layouts."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

_Floats = NDArray[np.float32]
_Bytes = NDArray[np.uint8]
_Halves = NDArray[np.uint16]

WEIGHT_FORMAT: int
MOST_KV_GROUPS: int
BLOCK: int
LARGEST_STATE_HEAD: int

def instruction_sets() -> list[str]:
    """Those that this CPU can run, fastest first."""

def has_planes(isa: str) -> bool:
    """Which of two layouts its matrices have. With VNNI, that depends on the CPU's maker."""

class Layout:
    """A matrix's shape and format. Groups of 64 are rotated."""

    def __init__(
        self,
        outputs: int,
        inputs: int,
        bits: int,
        group: int,
        block: int,
        has_offsets: bool = False,
        has_multipliers: bool = False,
        table: Sequence[int] = (),
    ) -> None: ...
    @property
    def outputs(self) -> int: ...
    @property
    def inputs(self) -> int: ...
    @property
    def bytes(self) -> int: ...

def quantize(isa: str, layout: Layout, out: _Bytes, first_row: int, weights: _Floats) -> None:
    """Fill some rows of a zeroed matrix, in a rotated format, in the order that `isa` reads."""

def repack(
    isa: str,
    layout: Layout,
    out: _Bytes,
    first_row: int,
    codes: _Bytes,
    scales: _Halves,
    multipliers: NDArray[np.int8] | None,
) -> None:
    """The same, with the values of a `Quantized`."""

def dequantize(isa: str, layout: Layout, weights: _Bytes, first_row: int, out: _Floats) -> None: ...
def copy_kv(
    isa: str,
    keys: NDArray[np.unsignedinteger],
    values: NDArray[np.unsignedinteger],
    blocks: Sequence[int],
    first_layer: int,
    first_head: int,
    first_token: int,
    portable: NDArray[np.unsignedinteger],
    inward: bool,
) -> None:
    """Between a `PagedCache` and the region that `portable` has the shape of, without the GIL."""

class Team:
    def __init__(self, seats: Sequence[tuple[int, int]], busy: _Bytes | None = None) -> None:
        """One thread for each (cpu, owner), the caller first.

        A cpu of -1 is unpinned. A seat with an owner other than -1 is used only while
        `busy[owner]` is zero.
        """

    @property
    def free_seats(self) -> int: ...
    @property
    def progress(self) -> int: ...

class Program:
    """Each method but the last three records one operation on the given buffers."""

    def __init__(
        self,
        isa: str,
        team: Team,
        rows: int,
        outputs: int,
        context: int,
        blocks: Sequence[int],
        vocabulary: int,
    ) -> None: ...
    def embed(self, table: _Halves, part: int, out: _Floats) -> None: ...
    def embed_packed(self, layout: Layout, table: _Bytes, part: int, out: _Floats) -> None: ...
    def norm(self, x: _Floats, weight: _Floats, epsilon: float, out: _Floats) -> None: ...
    def glu(
        self,
        gate: _Floats,
        up: _Floats,
        out: _Floats,
        slope: float,
        cubic: float,
        limit: float,
        shift: float,
    ) -> None: ...
    def multiply(
        self,
        x: _Floats,
        layout: Layout,
        weights: _Bytes,
        out: _Floats,
        first_column: int = 0,
        add: bool = False,
        order: NDArray[np.int32] | None = None,
        heads: int = 1,
    ) -> None: ...
    def clear(self, x: _Floats) -> None: ...
    def add(self, x: _Floats, add_to: _Floats) -> None: ...
    def add_bias(self, x: _Floats, bias: _Floats) -> None: ...
    def scale(self, x: _Floats, factor: float) -> None: ...
    def sigmoid_gate(self, x: _Floats, gate: _Floats) -> None: ...
    def layer_norm(self, x: _Floats, weight: _Floats, bias: _Floats, epsilon: float) -> None: ...
    def gelu(self, x: _Floats) -> None: ...
    def softcap(self, x: _Floats, cap: float) -> None: ...
    def norm_heads(self, qkv: _Floats, weights: _Floats, epsilon: float) -> None: ...
    def attend(
        self,
        qkv: _Floats,
        rope_cache: _Floats | None,
        group: int,
        keys: NDArray[np.unsignedinteger],
        values: NDArray[np.unsignedinteger],
        out: _Floats,
        window: int,
        scale: float,
        softcap: float,
        sinks: _Floats | None,
        is_causal: bool = True,
    ) -> None: ...
    def attend_latent(
        self,
        queries: _Floats,
        latents: _Floats,
        absorbed: _Floats,
        rope_cache: _Floats,
        group: int,
        cache: NDArray[np.unsignedinteger],
        out: _Floats,
        norm: _Floats,
        epsilon: float,
        is_interleaved: bool,
        scale: float,
    ) -> None: ...
    def delta_rule(
        self,
        inputs: _Floats,
        group: int,
        cache: _Floats,
        out: _Floats,
        key_size: int,
        conv: _Floats,
        rates: _Floats,
        biases: _Floats,
        norm: _Floats,
        epsilon: float,
    ) -> None: ...
    def keep_outputs(self, x: _Floats) -> None: ...
    def route(
        self,
        x: _Floats,
        topk_ids: NDArray[np.int32],
        topk_weights: _Floats,
        loads: NDArray[np.int64],
        norm: _Floats,
        epsilon: float,
        gate: _Floats,
        is_sigmoid: bool,
        normalises: bool,
        groups: int,
        top_groups: int,
        bias: _Floats,
        correction: _Floats,
        scales: _Floats,
    ) -> None: ...
    def begin_expert(self, input: _Floats) -> None: ...
    def end_expert(self, output: _Floats) -> None: ...
    def mix(
        self, x: _Floats, topk_ids: NDArray[np.int32], topk_weights: _Floats, add_to: _Floats
    ) -> None: ...
    def call(self, callback: Callable[[int], object]) -> None:
        """At this point of each step, with the count of rows that are left, if there are any."""

    def end_segment(self) -> int:
        """Returns its number."""

    def run(
        self,
        tokens: Sequence[int],
        slices: Sequence[int],
        tables: Sequence[int],
        first: int,
        end: int,
    ) -> int:
        """Replay these segments, without the GIL, and return the rows that are left.

        `slices` holds the numbers of each one's `Slice`, in kernels/cpu/program.h.
        """

    def replay(self, segment: int, rows: int) -> None:
        """A segment that reads neither tokens nor KV."""

class Ranker:
    def __init__(self, isa: str, vocabulary: int) -> None: ...
    def rank(
        self,
        logits: _Floats,
        temperature: float,
        top_k: int,
        top_p: float,
        min_p: float,
        key: int,
        count: int,
    ) -> list[tuple[int, float]]:
        """The best (token, score) pairs, best first."""

class TokenRing:
    """The latest `capacity` tokens of all sequences. Only those with one salt see each other."""

    def __init__(self, capacity: int) -> None: ...

class Aligner:
    """One sequence in a ring. Its predictions are tokens, each with a probability."""

    def __init__(self, ring: TokenRing, salt: int, prompt: Sequence[int]) -> None: ...
    def append(self, token: int) -> tuple[int, float] | None:
        """Returns what was predicted in its place."""

    def draft(self, lead: Sequence[int], most: int, least: float) -> list[tuple[int, float]]:
        """What would follow `lead`: up to `most`, with a joint probability of at least `least`."""
