"""How long one int8 step takes, by rows and cores, and how fast it reads the weights.

python scripts/benchmarks/steps.py MODEL [--context 100]
"""

import time
from statistics import median

import typer

from twinpool.checkpoint.files import find
from twinpool.engine.backends.base import Backend, Capacity, Slice
from twinpool.engine.loader import Processor, Storage, load_backend
from twinpool.engine.models import build_model
from twinpool.kernels.native import best_isa, cpu
from twinpool.kvcache.prefix import blocks_for
from twinpool.worker.machine.host import usable_cores

_ROWS = 1, 2, 3, 4, 6, 8, 12, 48
_ROUNDS = 9


def main(model: str, context: int = 100) -> None:
    checkpoint, cores = find(model), usable_cores()
    weights = build_model(checkpoint.config).weights()
    weight_bytes = sum(cpu.packed_bytes(w.rows, w.columns) for w in weights if w.use == "matrix")
    storage = Storage(best_isa(), "int8")
    capacity = Capacity(max(_ROWS), max(_ROWS), context + max(_ROWS))
    blocks = list(range(blocks_for(capacity.context)))

    def seconds(backend: Backend, rows: int) -> float:
        started = time.perf_counter()
        backend.run([Slice(context, list(range(rows)), rows, blocks)])
        return time.perf_counter() - started

    print(f"{model}, {best_isa()} kernels, {context} tokens of context; ms for each count of rows")
    print("cores" + "".join(f"{rows:8}" for rows in _ROWS) + "  GB/s at one row")
    for count in sorted({1, len(cores)}):
        processor = Processor.with_threads([(core, -1) for core in cores[:count]])
        backend = load_backend(checkpoint, storage, capacity, len(blocks), processor)
        # The sizes take turns, so that a noisy moment hurts them alike.
        rounds = [[seconds(backend, rows) for rows in _ROWS] for _ in range(_ROUNDS)]
        times = [median(column) for column in zip(*rounds, strict=True)]
        cells = "".join(f"{1000 * time:8.1f}" for time in times)
        print(f"{count:5}{cells}  {weight_bytes / times[0] / 1e9:.1f}")


if __name__ == "__main__":
    typer.run(main)
