"""Loading a pooled model. Its worker has no KV to keep, and gives way to those that have chats."""

import os

from ..bridge.messages.membership import Deployment, WorkerInfo
from ..checkpoint.pooling.reading import find_pooled
from ..engine.loader import Processor, pooled_storage
from ..engine.pooling.loading import load_pooler, pooled_bytes
from .budget import Budget, BudgetError, size_text
from .loading import Loaded, LoadSettings
from .machine.host import lower_priority
from .models import Models
from .pool import Pool

# Beside a chat it then takes a tenth of a core: the chat hardly notices, and no query starves.
_NICENESS = 10


def load_pooled(
    pool: Pool, deployment: Deployment, budget: Budget, processor: Processor, settings: LoadSettings
) -> Loaded:
    assert deployment.task and deployment.max_context
    name, context, on_gpu = deployment.target, deployment.max_context, processor.device != "cpu"
    if pool.command != "prefill" or processor.group:
        raise BudgetError(f"{name.name} only prefills, on one rank; run `twinpool prefill` for it")
    checkpoint = find_pooled(name.name, name.revision, deployment.task)
    config = checkpoint.config
    storage = pooled_storage(checkpoint, processor, settings.precision or deployment.precision)
    room = budget.chosen or budget.gpu_memory or budget.free
    if (memory := pooled_bytes(config, storage, context, on_gpu)) > room:
        raise BudgetError(
            f"{name.name} needs {size_text(memory)}, and its worker has "
            f"{size_text(room)}; give it more, or a lower max-context"
        )
    pooler = load_pooler(checkpoint, storage, context, processor)
    lower_priority(_NICENESS)
    info = WorkerInfo(
        pool="prefill",
        pid=os.getpid(),
        address="",
        device=processor.device,
        kernels=storage.kernels,
        cores=processor.own_cores,
        memory=memory,
        kv_blocks=0,
        context=context,
        precision=storage.precision,
        target=checkpoint.identity,
        drafter=None,
        kv_dtype=storage.dtype,
        max_chunk=pooler.capacity.rows,
    )
    return Loaded(Models(None, None, pooler=pooler), info)
