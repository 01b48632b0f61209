"""Starts whole servers on a card, checks their answers, times them, and writes one report.

The checkpoints are random, so it needs no network. Both pools of the 8B model need a card of 80 GB.
"""

import argparse
import gc
import os
import platform
import resource
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from queue import SimpleQueue
from tempfile import TemporaryDirectory

import torch

from card import limits
from checks.checkpoints import Checkpoints
from checks.report import Report, require
from checks.scales import REAL, TINY, Scale
from checks.sections import Check, Plan, Section
from checks.servers import Server
from twinpool.worker.machine.cgroups import cpu_quota
from twinpool.worker.machine.host import usable_cores

_CUDA_CONTEXT_BYTES = 768 << 20  # Of each worker, beside its budget.
_REFERENCE_BYTES = 6 << 30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        help="run only these: sections (speed-int8), their first word (speed), "
        "checks (penalties), or both (speed-int8/chat)",
    )
    parser.add_argument("--device", type=torch.device, default="cuda:0", help="cpu rehearses")
    parser.add_argument("--folder", type=Path, help="keep checkpoints and logs here, to reuse")
    parser.add_argument("--report", type=Path, default="build/check-gpu.md")
    options = parser.parse_args()
    device = options.device
    if device.type == "cuda":
        if not torch.cuda.is_available():
            sys.exit("torch finds no CUDA device; `--device cpu` rehearses without one.")
        torch.cuda.set_device(device := torch.device("cuda", device.index or 0))

    with TemporaryDirectory(prefix="twinpool-check-") as temporary:
        folder = (options.folder or Path(temporary)).resolve() / device.type
        (folder / "logs").mkdir(parents=True, exist_ok=True)
        isolate(folder)
        scale = REAL if device.type == "cuda" else TINY
        report = Report(options.report, facts(device))
        plan = Plan(device, scale, Checkpoints(folder, scale, device), folder / "logs", report)
        run(chosen(list(plan.sections()), options.names), plan)
    report.finish()
    sys.exit(1 if report.failures else 0)


def isolate(folder: Path) -> None:
    """The user's settings must not reach our servers, nor our files the user's cache."""
    for name in [name for name in os.environ if name.startswith("TWINPOOL_")]:
        del os.environ[name]
    os.environ["TWINPOOL_CACHE"] = str(folder / "cache")
    os.environ["TWINPOOL_DRAIN_TIME"] = "1ms"  # A server that we stop waits for no request.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A worker that hangs is aborted.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    torch.set_num_threads(1)  # The cores are for the servers.


def facts(device: torch.device) -> dict[str, str]:
    found = {"device": "a CPU, as a rehearsal with tiny shapes"}
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        found["device"] = f"{card.name}, {card.total_memory >> 30} GiB, sm_{card.major}{card.minor}"
        found["CUDA"] = str(torch.version.cuda)
        with suppress(OSError, subprocess.SubprocessError):
            query = "nvidia-smi", "--id=0", "--query-gpu=driver_version", "--format=csv,noheader"
            found["driver"] = subprocess.check_output(query, text=True, timeout=10).strip()
    bandwidth, arithmetic = limits(device)
    found["measured"] = f"reads {bandwidth / 1e9:.0f} GB/s, {2 * arithmetic / 1e12:.3g} TFLOP/s"
    found["host"] = f"{platform.platform()}, {len(usable_cores())} cores"
    found["Python"] = platform.python_version()
    for package in "twinpool", "torch", "triton", "transformers", "vllm":
        try:
            found[package] = version(package)
        except PackageNotFoundError:
            found[package] = "not installed"
    return found


def chosen(sections: list[Section], names: list[str]) -> list[Section]:
    def names_of(section: Section, check: str) -> set[str]:
        return {section.name, section.name.split("-")[0], check, f"{section.name}/{check}"}

    def narrowed(section: Section) -> Section:
        checks = {
            name: check
            for name, check in section.checks.items()
            if not names or names_of(section, name) & set(names)
        }
        return replace(section, checks=checks)

    known = {name for each in sections for check in each.checks for name in names_of(each, check)}
    if unknown := set(names) - known:
        listed = "".join(f"\n  {each.name}: {' '.join(each.checks)}" for each in sections)
        sys.exit(f"There is no {', '.join(unknown)}. The sections and their checks are:{listed}")
    return [section for section in map(narrowed, sections) if section.checks]


def run(sections: list[Section], plan: Plan) -> None:
    sharing = [section for section in sections if section.shares_card]
    alone = [section for section in sections if not section.shares_card]
    seats: SimpleQueue[list[int]] = SimpleQueue()
    for cores in core_groups(plan.device, plan.scale):
        seats.put(cores)

    def take_seat() -> None:
        os.sched_setaffinity(0, seats.get())  # Of this thread, and the servers that it starts.

    threads = ThreadPoolExecutor(seats.qsize(), initializer=take_seat)
    try:
        with ThreadPoolExecutor() as writer:
            if any(section.name != "kernels" for section in alone):
                writer.submit(plan.report.run, "checkpoint", "write", partial(write_large, plan))
            list(threads.map(partial(run_section, plan=plan), sharing))
        for section in alone:
            gc.collect()
            gc.freeze()  # A full collection in this process would show as a gap in every stream.
            torch.cuda.empty_cache()
            run_section(section, plan)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        for section in sections:
            if section.server:
                section.server.stop()


def core_groups(device: torch.device, scale: Scale) -> list[list[int]]:
    """One for each server that may run at once. Servers that saw all cores would pin the same."""
    physical = set(usable_cores())
    cpus = sorted(os.sched_getaffinity(0), key=lambda cpu: (cpu not in physical, cpu))
    count = int(min(len(cpus), cpu_quota()) // 2)
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free = torch.cuda.mem_get_info(device)[0] - _REFERENCE_BYTES
        count = min(count, free // (2 * (scale.small_memory + _CUDA_CONTEXT_BYTES)))
    count = max(1, count)
    return [cpus[len(cpus) * i // count : len(cpus) * (i + 1) // count] for i in range(count)]


def write_large(plan: Plan) -> str:
    files = plan.checkpoints.folder("large").glob("*.safetensors")
    return f"{sum(file.stat().st_size for file in files) / 1e9:.1f} GB"


def run_section(section: Section, plan: Plan) -> None:
    report, server = plan.report, section.server

    def guarded(server: Server, check: Check) -> str:
        require(server.is_running, "not run, since the server has gone")
        with server.deadline(plan.scale.check_seconds):
            return check()

    if section.start:
        report.run(section.name, "start", section.start)
    # A server that fell back to other kernels has failed, but its answers still tell something.
    if not server or server.is_running:
        for name, check in section.checks.items():
            report.run(section.name, name, partial(guarded, server, check) if server else check)
    if server:
        if any(each.startswith(f"{section.name}/") for each in report.failures):
            report.quote(section.name, "The end of the server's log:", server.log())
        server.stop()
    section.stop()


if __name__ == "__main__":
    main()
