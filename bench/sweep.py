"""A benchmark from start to end: find the model, warm up, then apply each load in turn."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import replace

import httpx
from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeElapsedColumn,
)

from .endpoint import Target, ask, connect, only_model
from .errors import BenchError
from .load import Workload
from .prompts import Scale, prompt
from .summary import GoodputLimits, Record, Results, summarize

_WARM_UP_OUTPUT_TOKENS = 4
# Characters of prose: enough to measure tokens per character, and quick to read.
_SHORTEST_SAMPLE, _LONGEST_SAMPLE = 200, 4000

_Send = Callable[[int], Coroutine[None, None, None]]


def sweep(target: Target, loads: list[Workload], limits: GoodputLimits, seed: int) -> Results:
    """After Ctrl-C, the results hold the levels that had finished."""
    results = Results(target, limits, seed, [])

    async def run(progress: Progress) -> None:
        nonlocal results
        async with connect(target) as client:
            task = progress.add_task("warming up", total=None, failed="")
            named = replace(target, model=target.model or await only_model(client))
            results = replace(results, target=named)
            scale = await _warm_up(client, named, loads, seed)
            progress.remove_task(task)
            for load in loads:
                prompts = [
                    prompt(scale.characters(each.prompt), seed, index)
                    if isinstance(each.prompt, int)
                    else each.prompt
                    for index, each in enumerate(load.requests)
                ]
                records = await _apply(client, named, load, prompts, progress)
                results.levels.append(summarize(load, records, limits))

    with suppress(KeyboardInterrupt), _progress() as progress:
        asyncio.run(run(progress))
    return results


def _progress() -> Progress:
    console = Console(stderr=True)
    return Progress(
        TextColumn("{task.description}"),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.fields[failed]}", style="red"),
        console=console,
        refresh_per_second=2,  # Drawing takes time from the thread that stamps the chunks.
        transient=True,
        disable=not console.is_terminal,
    )


async def _warm_up(
    client: httpx.AsyncClient, target: Target, loads: list[Workload], seed: int
) -> Scale:
    """Proves that the server answers, and learns how it counts a prompt, without its tokenizer."""

    async def count(text: str) -> int | None:
        answer = await ask(client, target, text, _WARM_UP_OUTPUT_TOKENS)
        if answer.error:
            raise BenchError(f"a warm-up request to {target.url} failed: {answer.error}")
        return answer.prompt_tokens

    bare = prompt(0, seed, -1)
    bare_tokens = await count(bare)
    lengths = [each.prompt for load in loads for each in load.requests]
    longest = max((length for length in lengths if isinstance(length, int)), default=0)
    if not bare_tokens or not longest:
        return Scale()
    # Shorter than the longest prompt, so that it fits any context that the load fits.
    characters = Scale(bare_tokens).characters(longest) * 3 // 4
    characters = min(max(characters, _SHORTEST_SAMPLE), _LONGEST_SAMPLE)
    sample = prompt(characters, seed, -1)
    added = (await count(sample) or 0) - bare_tokens
    return Scale(bare_tokens, added / (len(sample) - len(bare))) if added > 0 else Scale()


async def _apply(
    client: httpx.AsyncClient,
    target: Target,
    load: Workload,
    prompts: list[str],
    progress: Progress,
) -> list[Record]:
    task = progress.add_task(load.name, total=len(prompts), failed="")
    records: dict[int, Record] = {}
    failed = 0
    began = time.perf_counter()

    async def send(index: int) -> None:
        nonlocal failed
        request, sent = load.requests[index], time.perf_counter() - began
        answer = await ask(client, target, prompts[index], request.output_tokens)
        records[index] = Record(request, sent, answer)
        failed += bool(answer.error)
        progress.update(task, advance=1, failed=f"{failed} failed" if failed else "")

    if load.concurrency:
        await _in_turn(send, len(prompts), load.concurrency)
    else:
        await _on_time(send, [began + request.arrival for request in load.requests])
    return [records[index] for index in range(len(prompts))]


async def _in_turn(send: _Send, count: int, users: int) -> None:
    waiting = iter(range(count))

    async def user() -> None:
        for index in waiting:
            await send(index)

    await asyncio.gather(*(user() for _ in range(users)))


async def _on_time(send: _Send, times: list[float]) -> None:
    """However many are still open: a slow server must not slow its own load."""
    async with asyncio.TaskGroup() as group:
        for index, due in enumerate(times):
            await asyncio.sleep(due - time.perf_counter())
            group.create_task(send(index))
