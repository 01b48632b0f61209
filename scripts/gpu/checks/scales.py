"""The shapes and lengths to run: real ones on a card, and tiny ones for a rehearsal on a CPU."""

from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]


@dataclass(frozen=True)
class Scale:
    vocab_size: int
    large: Json  # Fields of config.json, for the model that is timed,
    small: Json  # and for those of each family.
    small_memory: int  # The budget of a worker that shares the device with other servers.
    context: int
    # Lengths, in tokens.
    judged_prompts: tuple[int, ...]
    judged_answer: int
    chat_prompt: int
    chat_answer: int
    slow_answer: int  # For what takes many times as long for a token.
    long_prompt: int
    longest_prompt: int
    long_answer: int  # It must outlast whatever happens beside it.
    chats: int
    load_seconds: float
    # Deadlines.
    start_seconds: float
    check_seconds: float


def _shape(layers: int, hidden: int, intermediate: int, heads: int, kv: int, head: int) -> Json:
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_attention_heads": heads,
        "num_key_value_heads": kv,
        "head_dim": head,
    }


REAL = Scale(
    vocab_size=128_256,
    large=_shape(32, 4096, 14336, 32, 8, 128),  # Llama 3.1 8B.
    small=_shape(2, 512, 1024, 8, 2, 128),
    small_memory=5 << 30,
    context=32_768,
    judged_prompts=(150, 1, 63, 64, 300, 1100),
    judged_answer=72,  # Each crosses the end of a block.
    chat_prompt=128,
    chat_answer=128,
    slow_answer=24,
    long_prompt=4096,
    longest_prompt=32_000,
    long_answer=2048,
    chats=32,
    load_seconds=4,
    start_seconds=180,
    check_seconds=60,
)
TINY = Scale(
    vocab_size=1024,
    large=_shape(2, 128, 256, 4, 2, 32),
    small=_shape(2, 128, 128, 4, 2, 32),
    small_memory=512 << 20,
    context=1024,
    judged_prompts=(40, 1, 130),
    judged_answer=12,
    chat_prompt=16,
    chat_answer=8,
    slow_answer=8,
    long_prompt=128,
    longest_prompt=600,
    long_answer=200,
    chats=3,
    load_seconds=0.2,
    start_seconds=180,
    check_seconds=120,
)
