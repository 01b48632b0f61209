"""A benchmark from start to end: find the model, warm up, then apply each workload in turn."""

import asyncio
import secrets
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import replace

import httpx
from rich.progress import Progress

from .endpoint import Endpoint, connect, only_model, timed_request
from .errors import BenchError
from .load import Workload
from .prompts import TokenEstimator, prompt
from .results.summary import GoodputLimits, Level, RequestRecord, Results, summarize
from .stream import TimedAnswer
from .terminal import progress_bar

_WARM_UP_OUTPUT_TOKENS = 4
# Characters of prose: enough to measure tokens per character, and quick to prefill.
_SHORTEST_SAMPLE, _LONGEST_SAMPLE = 200, 4000

_Send = Callable[[int], Coroutine[None, None, None]]


def sweep(
    endpoint: Endpoint, workloads: list[Workload], limits: GoodputLimits, seed: int
) -> Results:
    """After Ctrl-C, the results hold the levels that had finished."""
    levels: list[Level] = []

    async def run(progress: Progress) -> None:
        nonlocal endpoint
        async with connect(endpoint) as client:
            task = progress.add_task("warming up", total=None)
            endpoint = replace(endpoint, model=endpoint.model or await only_model(client))
            bare = await _warm_up(client, endpoint, prompt(0, seed, -1))
            estimator = await _estimator(client, endpoint, workloads, seed, bare.prompt_tokens)
            progress.remove_task(task)
            for workload in workloads:
                prompts = [
                    prompt(estimator.characters(each.prompt), seed, index)
                    if isinstance(each.prompt, int)
                    else each.prompt
                    for index, each in enumerate(workload.requests)
                ]
                salts = bool(bare.path)  # Only twinpool names one.
                records = await _run_level(client, endpoint, workload, prompts, salts, progress)
                levels.append(summarize(workload, records, limits))

    with suppress(KeyboardInterrupt), progress_bar() as progress:
        asyncio.run(run(progress))
    return Results(endpoint, limits, seed, levels)


async def _warm_up(client: httpx.AsyncClient, endpoint: Endpoint, text: str) -> TimedAnswer:
    answer = await timed_request(client, endpoint, text, _WARM_UP_OUTPUT_TOKENS)
    if answer.error:
        raise BenchError(f"a warm-up request to {endpoint.url} failed: {answer.error}")
    return answer


async def _estimator(
    client: httpx.AsyncClient,
    endpoint: Endpoint,
    workloads: list[Workload],
    seed: int,
    bare_tokens: int | None,
) -> TokenEstimator:
    """Learns how the server counts a prompt, without its tokenizer."""
    lengths = [each.prompt for workload in workloads for each in workload.requests]
    longest = max((length for length in lengths if isinstance(length, int)), default=0)
    if not bare_tokens or not longest:
        return TokenEstimator()
    # Shorter than the longest prompt, so that it fits any context that the workload fits.
    characters = TokenEstimator(bare_tokens).characters(longest) * 3 // 4
    characters = min(max(characters, _SHORTEST_SAMPLE), _LONGEST_SAMPLE)
    sample, bare = prompt(characters, seed, -1), prompt(0, seed, -1)
    added = ((await _warm_up(client, endpoint, sample)).prompt_tokens or 0) - bare_tokens
    if added <= 0:
        return TokenEstimator()
    return TokenEstimator(bare_tokens, added / (len(sample) - len(bare)))


async def _run_level(
    client: httpx.AsyncClient,
    endpoint: Endpoint,
    workload: Workload,
    prompts: list[str],
    salts: bool,
    progress: Progress,
) -> list[RequestRecord]:
    task = progress.add_task(workload.name, total=len(prompts))
    records: dict[int, RequestRecord] = {}
    failed = 0
    began = time.perf_counter()

    async def send(index: int) -> None:
        nonlocal failed
        request, sent = workload.requests[index], time.perf_counter() - began
        own = endpoint
        if salts and isinstance(request.prompt, int):  # Or essays are drafted from earlier ones.
            own = replace(endpoint, cache_salt=secrets.token_hex(8))
        answer = await timed_request(client, own, prompts[index], request.output_tokens)
        records[index] = RequestRecord(request, sent, answer)
        if failed := failed + bool(answer.error):
            progress.update(task, description=f"{workload.name} [red]{failed} failed")
        progress.advance(task)

    if workload.concurrency:
        await _closed_loop(send, len(prompts), workload.concurrency)
    else:
        await _open_loop(send, [began + request.arrival for request in workload.requests])
    return [records[index] for index in range(len(prompts))]


async def _closed_loop(send: _Send, count: int, users: int) -> None:
    """Each user sends its next request when its last has ended."""
    waiting = iter(range(count))

    async def user() -> None:
        for index in waiting:
            await send(index)

    await asyncio.gather(*(user() for _ in range(users)))


async def _open_loop(send: _Send, times: list[float]) -> None:
    """Sends each request on time, however many are open: a slow server must not thin its load."""
    async with asyncio.TaskGroup() as group:
        for index, due in enumerate(times):
            await asyncio.sleep(due - time.perf_counter())
            group.create_task(send(index))
