"""Times the large model as a client sees it. Each measurement returns its figures."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from types import SimpleNamespace

import httpx
import numpy as np
import torch
from transformers import PreTrainedModel

from twinpool.bench.stream import TimedAnswer

from .report import require
from .scales import Json, Scale
from .servers import Server, require_path, stream
from .vocabulary import Vocabulary

QWEN_SAMPLING = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05}

_RUNS = 3  # Their median leaves out one that had to warm up.
_PROMPTS_AT_ONCE = 2  # So that the next is always waiting.

Generate = Callable[[list[Json]], list[TimedAnswer]]  # Answers requests, all at once.


@dataclass(frozen=True)
class Meter:
    vocabulary: Vocabulary
    scale: Scale
    weight_bits: int  # Without the scales of quantised weights.
    bandwidth: float  # Bytes a second.
    arithmetic: float  # Multiply-adds a second.

    def request(self, prompt_tokens: int, max_tokens: int) -> Json:
        """Its prompt is new, so no prefix cache has it."""
        return {"prompt": self.vocabulary.prompt(prompt_tokens), "max_tokens": max_tokens}

    def decoding(self, answers: list[TimedAnswer], context: int) -> str:
        shape = self.scale.large
        weights = self._layer_weights + self.scale.vocab_size * shape["hidden_size"]
        kv = 2 * shape["num_hidden_layers"] * shape["num_key_value_heads"] * shape["head_dim"]
        read = weights * self.weight_bits / 8 + context * kv * max(2, self.weight_bits / 8)
        rate = median(_rate(answer) for answer in answers)
        share = rate * read / self.bandwidth
        gaps = _gaps([gap for answer in answers for gap in answer.gaps])
        return f"{gaps}, {rate:.1f} tokens/s, {share:.0%} of the bandwidth"

    def prefill(self, answers: list[TimedAnswer], length: int) -> str:
        shape, ttft = self.scale.large, median(answer.chunks[0] for answer in answers)
        # Two products, over half of the prompt on average.
        attention = shape["num_hidden_layers"] * shape["num_attention_heads"] * shape["head_dim"]
        share = length / ttft * (self._layer_weights + attention * length) / self.arithmetic
        return f"TTFT {_ms(ttft)}, {length / ttft:.0f} tokens/s, {share:.0%} of the arithmetic"

    @property
    def _layer_weights(self) -> int:
        shape = self.scale.large
        heads = shape["num_attention_heads"] + shape["num_key_value_heads"]
        columns = 2 * heads * shape["head_dim"] + 3 * shape["intermediate_size"]
        return shape["num_hidden_layers"] * shape["hidden_size"] * columns


def over_http(server: Server, path: str | None) -> Generate:
    """With no path for a server that is not twinpool."""

    async def generate(requests: list[Json]) -> list[TimedAnswer]:
        async with server.connect(path) as http:
            answers = await asyncio.gather(*(stream(http, request) for request in requests))
        for answer in answers if path else ():
            require_path(answer.report, path)
        return answers

    return lambda requests: asyncio.run(generate(requests))


def in_transformers(load: Callable[[], PreTrainedModel], deadline: float) -> Generate:
    """Its `generate`, in this process, for one greedy request."""

    def generate(requests: list[Json]) -> list[TimedAnswer]:
        (request,), model, times = requests, load(), []
        prompt = torch.tensor([request["prompt"]], device=model.device)
        # A streamer is given the prompt, and then each token once it has reached the host.
        clock = SimpleNamespace(put=lambda _: times.append(time.perf_counter()), end=lambda: None)
        lengths = dict.fromkeys(["min_new_tokens", "max_new_tokens"], request["max_tokens"])
        model.generate(prompt, do_sample=False, streamer=clock, max_time=deadline, **lengths)
        return [TimedAnswer(chunks=[at - times[0] for at in times[1:]])]

    return generate


def one_chat(meter: Meter, generate: Generate, tokens: int = 0, **sampling: float) -> str:
    length, tokens = meter.scale.chat_prompt, tokens or meter.scale.chat_answer
    answers = [generate([meter.request(length, tokens) | sampling])[0] for _ in range(_RUNS)]
    ttft = median(answer.chunks[0] for answer in answers)
    return f"TTFT {_ms(ttft)}, {meter.decoding(answers, length + tokens // 2)}"


def long_prompt(meter: Meter, generate: Generate) -> str:
    length = meter.scale.long_prompt
    answers = [generate([meter.request(length, 2)])[0] for _ in range(_RUNS)]
    second = median(answer.chunks[-1] - answer.chunks[0] for answer in answers)
    return f"{length} tokens: {meter.prefill(answers, length)}; the next token {_ms(second)} later"


def longest_prompt(meter: Meter, generate: Generate) -> str:
    length = meter.scale.longest_prompt
    answers = generate([meter.request(length, meter.scale.chat_answer)])
    first_gap, decoding = _ms(answers[0].gaps[0]), meter.decoding(answers, length)
    return f"{length} tokens: {meter.prefill(answers, length)}; first gap {first_gap}; {decoding}"


def many_chats(meter: Meter, generate: Generate) -> str:
    scale = meter.scale
    requests = [meter.request(scale.chat_prompt, 2 * scale.chat_answer) for _ in range(scale.chats)]
    answers = generate(requests)
    ttft, rate = median(answer.chunks[0] for answer in answers), median(map(_rate, answers))
    total = sum(each.output_tokens for each in answers) / max(each.chunks[-1] for each in answers)
    return (
        f"{scale.chats} chats: TTFT {_ms(ttft)}, {_gaps([g for a in answers for g in a.gaps])}, "
        f"{rate:.1f} tokens/s each, {total:.0f} in all with their prefill"
    )


def chats_beside_prompts(meter: Meter, server: Server, path: str) -> str:
    return asyncio.run(_chats_beside_prompts(meter, server, path))


async def _chats_beside_prompts(meter: Meter, server: Server, path: str) -> str:
    scale = meter.scale
    arrivals: list[list[tuple[float, str]]] = [[] for _ in range(scale.chats)]

    async def chat(http: httpx.AsyncClient, own: list[tuple[float, str]]) -> None:
        request = meter.request(scale.chat_prompt, scale.long_answer)
        await stream(http, request, lambda text: own.append((time.perf_counter(), text)))

    async def prompts(http: httpx.AsyncClient, until: float) -> int:
        count = 0
        while time.perf_counter() < until:
            require_path((await stream(http, meter.request(scale.long_prompt, 2))).report, path)
            count += scale.long_prompt
        return count

    failovers = server.idle_metric("failovers_total")
    async with server.connect(path) as http:
        chats = asyncio.gather(*(chat(http, own) for own in arrivals))
        while not (chats.done() or all(len(own) > 1 for own in arrivals)):
            await asyncio.sleep(0.01)
        start = time.perf_counter()
        supply = (prompts(http, start + scale.load_seconds) for _ in range(_PROMPTS_AT_ONCE))
        prompt_tokens, end = sum(await asyncio.gather(*supply)), time.perf_counter()
        chats.cancel()
        with suppress(asyncio.CancelledError):
            await chats
    require(server.idle_metric("failovers_total") == failovers, "a chat failed over")

    gaps = [b - a for own in arrivals for (a, _), (b, _) in pairwise(own) if b > start]
    text = "".join(text for own in arrivals for at, text in own if start < at <= end)
    rate = len(meter.vocabulary.tokens_of(text)) / scale.chats / (end - start)
    require(gaps, "no chat got a token while the prompts ran")
    return (
        f"{scale.chats} chats: {_gaps(gaps)}, {rate:.1f} tokens/s each; "
        f"prompts of {scale.long_prompt}: {prompt_tokens / (end - start):.0f} tokens/s"
    )


def _rate(answer: TimedAnswer) -> float:
    """Tokens a second, after the first gap, which holds what is left of the KV transfer."""
    seconds = answer.chunks[-1] - answer.chunks[1]
    return (answer.output_tokens - 2) / seconds if seconds else float("inf")


def _gaps(gaps: list[float]) -> str:
    p50, p99, longest = np.percentile(gaps, [50, 99, 100])
    return f"TBT {_ms(p50)} (p99 {_ms(p99)}, longest {_ms(longest)})"


def _ms(seconds: float) -> str:
    return f"{1000 * seconds:.{2 if seconds < 0.1 else 0}f} ms"
