"""Which servers are started, and which checks each one gets."""

import os
import re
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from importlib.metadata import distributions, version
from importlib.util import find_spec
from pathlib import Path

import torch

from card import limits
from twinpool.bench.launch import TWINPOOL
from twinpool.checkpoint.families import FAMILIES
from twinpool.kernels.native import best_isa
from twinpool.server.routing.placement import PATHS

from . import function, speed
from .checkpoints import NOT_NATIVE, Checkpoints
from .reference import MARGINS, Reference
from .report import Failed, Report, Skipped, require
from .scales import Scale
from .servers import Server

_KERNELS_SECONDS = 180

Check = Callable[[], str]


@dataclass(frozen=True)
class Setup:
    """What a server is started with."""

    model: str = "llama"
    precision: str = "bfloat16"
    has_drafter: bool = False
    has_int8_kv: bool = False
    decodes_on_cpu: bool = False  # In int8.
    kv_transport: str = "auto"
    package: str | None = None  # Without it, the section is skipped.

    def pools(self, device: torch.device) -> dict[str, tuple[str, str]]:
        """Each one's device and precision."""
        prefill = str(device), self.precision
        return {"prefill": prefill, "decode": ("cpu", "int8") if self.decodes_on_cpu else prefill}


@dataclass(frozen=True)
class Section:
    name: str
    checks: Mapping[str, Check]
    server: Server | None = None
    start: Check | None = None  # Of the server.
    shares_card: bool = False
    stop: Callable[[], None] = lambda: None  # Frees whatever else it holds on the card.


@dataclass(frozen=True)
class Plan:
    device: torch.device
    scale: Scale
    checkpoints: Checkpoints
    logs: Path
    report: Report

    def sections(self) -> Iterator[Section]:
        """Of those that share the card, the slowest come first."""
        on_card = self.device.type == "cuda"
        precisions = ["float32", "bfloat16", "int8", *["int6", "int4"] * on_card]
        killing = {"killed-worker": function.killed_worker}
        extras = {"drafts": function.drafts, "longest-prompt": function.longest_prompt}
        extras |= function.REQUESTS | {"transport": partial(function.on_transport, "shm")} | killing
        yield self._function("paths", Setup(has_drafter=True), extras)
        for precision in precisions:
            name = f"precision-{precision}"
            if precision == "float32":  # Its margin is tight enough to show any slip in sampling.
                yield self._function(name, Setup("llama", precision), function.REQUESTS)
            else:
                yield self._function(name, Setup("wide", precision))
        yield self._function("precision-kv-int8", Setup("wide", "int8", has_int8_kv=True))
        # Without `drafts`, since a CPU's may all come too late.
        yield self._function("beside-cpu", Setup(has_drafter=True, decodes_on_cpu=True), killing)
        transports = {
            "zmq": Setup(kv_transport="zmq"),
            "nixl": Setup(kv_transport="nixl", package="nixl"),
        }
        if on_card:
            transports["cuda-ipc"] = Setup(kv_transport="shm", package="cuda-bindings")
        for name, setup in transports.items():
            extras = {"transport": partial(function.on_transport, name)} | killing
            yield self._function(f"transport-{name}", setup, extras, paths=())
        for family in NOT_NATIVE, *FAMILIES:
            if family != "llama":  # All of the above are.
                yield self._function(f"family-{family}", Setup(family))
        yield self._speed("bfloat16")
        yield from (self._speed(each) for each in precisions if each.startswith("int"))
        yield Section("kernels", {"table": self._kernels})
        yield self._transformers()
        yield self._vllm()

    def _function(
        self,
        name: str,
        setup: Setup,
        extras: Mapping[str, Callable[[function.Subject], str]] = {},
        paths: Sequence[str] = PATHS,
    ) -> Section:
        server, pools = Server(self.logs / f"{name}.log"), setup.pools(self.device)
        margin = max(MARGINS[each] for _, each in pools.values())
        reference = Reference(self.checkpoints, setup.model, margin)
        vocabulary = self.checkpoints.vocabulary
        subject = function.Subject(server, reference, vocabulary, self.scale, setup.has_drafter)
        lacks = {"draft": not setup.has_drafter, "attention": setup.model == NOT_NATIVE}
        checks = {path: partial(function.on_path, path) for path in paths if not lacks.get(path)}
        checks = {name: partial(check, subject) for name, check in {**checks, **extras}.items()}
        budgets = [f"--{pool}-memory={self.scale.small_memory}" for pool in pools]
        start = partial(self._serve, server, setup, *budgets)
        return Section(name, checks, server, start, shares_card=True)

    def _speed(self, precision: str) -> Section:
        name = f"speed-{precision}"
        server = Server(self.logs / f"{name}.log")
        split, local, attention = (
            speed.over_http(server, p) for p in ("split", "local", "attention")
        )
        timed = partial(self._timed, precision)
        checks = {
            "chat": timed(speed.one_chat, split),
            "chat-sampled": timed(speed.one_chat, split, **speed.QWEN_SAMPLING),
            "chat-local": timed(speed.one_chat, local),
            "prompt": timed(speed.long_prompt, split),
            "prompt-local": timed(speed.long_prompt, local),
            "many-chats": timed(speed.many_chats, split),
        }
        if precision == "bfloat16":
            checks |= {
                "mixed-split": timed(speed.chats_beside_prompts, server, "split"),
                "mixed-local": timed(speed.chats_beside_prompts, server, "local"),
                "longest-prompt": timed(speed.longest_prompt, split),
                "chat-attention": timed(speed.one_chat, attention, self.scale.slow_answer),
            }
        start = partial(self._serve, server, Setup("large", precision))
        return Section(name, checks, server, start)

    def _timed(
        self, precision: str, measure: Callable[..., str], *arguments: object, **sampling: float
    ) -> Check:
        bits = int(re.sub(r"\D", "", precision))
        meter = speed.Meter(self.checkpoints.vocabulary, self.scale, bits, *limits(self.device))
        return partial(measure, meter, *arguments, **sampling)

    def _serve(self, server: Server, setup: Setup, *options: str) -> str:
        """No worker may fall back from its device or precision."""
        if setup.package and not any(distributions(name=setup.package)):
            raise Skipped(f"{setup.package} is not installed")
        model, pools = setup.model, setup.pools(self.device)
        drafter = self.checkpoints.folder("drafter") if setup.has_drafter else "none"
        command = [*TWINPOOL, "serve", self.checkpoints.folder(model), "--draft-model", drafter]
        command += ["--max-context", self.scale.context, "--quiet", *options]
        command += ["--kv-transport", setup.kv_transport]
        command += ["--draft-tokens", 3] if setup.has_drafter else []
        command += ["--kv-precision", "int8"] if setup.has_int8_kv else []
        for pool, (device, precision) in pools.items():
            command += [f"--{pool}-device", device, f"--{pool}-precision", precision]
        with server.deadline(self.scale.start_seconds):
            server.start(command)
            workers, words = server.workers(), []
        fallbacks = [line for line in server.log().splitlines() if " not used" in line]
        require(not fallbacks, " ".join(fallbacks))
        for pool, (device, precision) in pools.items():
            wanted = device, _expected_kernels(model, device, precision), precision
            worker = workers[pool]
            found = worker["device"], worker["kernels"], worker["precision"]
            require(found == wanted, f"the {pool} worker has {found}, and not {wanted}")
            kv = f"{worker['kv_precision']} KV for {worker['kv_tokens']} tokens"
            require(kv.startswith("int8") == setup.has_int8_kv, f"the {pool} worker has {kv}")
            words.append(f"{pool}: {', '.join(found)}, {kv}")
        return "; ".join(words)

    def _kernels(self) -> str:
        command = [
            sys.executable,
            Path(__file__).parents[1] / "each_kernel.py",
            "--device",
            str(self.device),
        ]
        environment = os.environ | {"PYTHONUNBUFFERED": "1"}
        environment |= {"TRITON_INTERPRET": "1"} if self.device.type == "cpu" else {}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=environment, **pipes) as process:
            with suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=_KERNELS_SECONDS)
            process.kill()
            table, errors = process.communicate()
        self.report.note("kernels", table)
        if status := process.returncode:
            self.report.quote("kernels", "Its errors:", errors[-4000:])
            late = f"was not done in {_KERNELS_SECONDS} s"
            raise Failed(f"each_kernel.py {late if status == -signal.SIGKILL else 'failed'}")
        return "each kernel against the card's limits, below"

    def _transformers(self) -> Section:
        model = cache(partial(self.checkpoints.load, "large"))
        generate = speed.in_transformers(model, self.scale.check_seconds)
        checks = {
            "chat": self._timed("bfloat16", speed.one_chat, generate, self.scale.slow_answer),
            "prompt": self._timed("bfloat16", speed.long_prompt, generate),
        }
        return Section("transformers", checks, stop=model.cache_clear)

    def _vllm(self) -> Section:
        server = Server(self.logs / "vllm.log")

        def start() -> str:
            if not find_spec("vllm"):
                raise Skipped("vLLM is not installed")
            if self.device.type != "cuda":
                raise Skipped("vLLM is compared only on a card")
            command = ["env", f"CUDA_VISIBLE_DEVICES={_visible_name(self.device)}", sys.executable]
            command += ["-P", "-m", "vllm.entrypoints.openai.api_server", "--dtype", "bfloat16"]
            command += ["--model", self.checkpoints.folder("large")]
            with server.deadline(self.scale.start_seconds):
                server.start([*command, "--max-model-len", self.scale.context])
            return f"vLLM {version('vllm')}"

        timed, generate = partial(self._timed, "bfloat16"), speed.over_http(server, None)
        checks = {
            "chat": timed(speed.one_chat, generate),
            "chat-sampled": timed(speed.one_chat, generate, **speed.QWEN_SAMPLING),
            "prompt": timed(speed.long_prompt, generate),
            "many-chats": timed(speed.many_chats, generate),
        }
        return Section("vllm", checks, server, start)


def _expected_kernels(model: str, device: str, precision: str) -> str:
    if model == NOT_NATIVE:
        return "transformers"
    if device != "cpu":
        return "cuda"
    return best_isa() if precision == "int8" else "torch"


def _visible_name(device: torch.device) -> str:
    """As CUDA_VISIBLE_DEVICES names it."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[device.index] if visible else str(device.index)
