"""What a worker finds out about each of its ranks, before it decides what they will hold."""

import socket
import sys
from dataclasses import replace
from functools import partial

from msgspec import Struct, msgpack

from ...bridge.messages.base import KvPrecision, Precision
from ...bridge.messages.membership import ModelName
from ...checkpoint.config import CheckpointError
from ...checkpoint.files import Checkpoint, find
from ...engine.backends.storage import Storage
from ...engine.loader import Processor, storage_for
from ..budget import Budget, BudgetError
from ..machine.devices import free_memory_of


class Survey(Struct, frozen=True):
    target: ModelName
    precision: Precision | None  # For the ranks that were given none.
    kv_precision: KvPrecision | None
    block_tokens: int | None
    rows: int  # Of the steps that their speeds are compared on.


class RankSettings(Struct, frozen=True):
    """What its own command said."""

    budget: Budget
    precision: Precision | None = None


class Rank(Struct, frozen=True):
    host: str
    device: str
    cores: int
    storage: Storage
    budget: Budget  # Of its device's memory.
    host_budget: Budget  # For a CPU, the same.
    identity: dict[str, str] = {}
    seconds_per_weight: float = 1.0  # Measured only in a pipeline.


def survey(
    question: Survey, target: Checkpoint, own: RankSettings, processor: Processor
) -> list[Rank]:
    """The leader is first. A worker with no group is one rank."""
    if not processor.group:
        return [_describe(question, target, own, processor)]
    from ...engine.executors.ranks.follower import ask

    answers = ask(processor.group, msgpack.encode(question), partial(answer, own, processor))
    ranks: list[Rank] = []
    for number, each in enumerate(msgpack.decode(each, type=Rank | str) for each in answers):
        if isinstance(each, str):
            raise BudgetError(f"on rank {number}, {each}" if number else each)
        if fields := [
            key for key, digest in target.identity.items() if each.identity[key] != digest
        ]:
            raise CheckpointError(
                f"the model on {each.host} differs from rank 0's in {' and '.join(fields)}; "
                "give every machine the same files"
            )
        ranks.append(each)
        _check_alike(ranks[number - number % processor.group.stage_size], each)
    return ranks


def answer(own: RankSettings, processor: Processor, data: bytes) -> bytes:
    """A `Rank`, or the reason why it cannot take part."""
    question = msgpack.decode(data, type=Survey)
    try:
        name = question.target
        target = find(name.name, name.revision, name.in_transformers)
        return msgpack.encode(_describe(question, target, own, processor))
    except (CheckpointError, BudgetError) as error:
        return msgpack.encode(str(error))


def _describe(
    question: Survey, target: Checkpoint, own: RankSettings, processor: Processor
) -> Rank:
    precision, device, cores = (
        own.precision or question.precision,
        processor.device,
        processor.own_cores,
    )
    storage = storage_for(
        target, processor, precision, question.block_tokens, question.kv_precision
    )
    seconds, budget = 1.0, own.budget
    if storage.stages > 1:
        from ...engine.backends.speed import seconds_per_weight

        seconds = seconds_per_weight(storage, device, cores, question.rows)
    if device.startswith("cuda"):
        free = min(free_memory_of(device), budget.gpu_memory or sys.maxsize)
        budget = replace(budget, free=free, workers=1, ranks=1, on_gpu=True, limit=None)
    identity = target.identity if processor.group else {}
    host = socket.gethostname()[:128]
    return Rank(host, device, cores, storage, budget, own.budget, identity, seconds)


def _check_alike(first: Rank, other: Rank) -> None:
    """Two ranks of one stage, which exchange their results within each layer."""
    kinds = [
        f"{rank.storage.precision} on {rank.device.partition(':')[0]}" for rank in (first, other)
    ]
    if kinds[0] != kinds[1] or first.storage.is_packed != other.storage.is_packed:
        raise BudgetError(
            f"two ranks that divide the same layers have {kinds[0]} and {kinds[1]}; give them one "
            "precision and kind of device, or use --pipeline-parallel"
        )
