"""What /workers and /status say of the deployment."""

from msgspec.structs import asdict

from ...bridge.messages.membership import StageInfo
from ...kvcache.prefix import SPAN
from ..api.fields import Json
from ..learning.learner import Learner
from ..models.base import ServedModel
from ..models.generative import GenerativeModel
from ..router import Router
from ..routing.placement import PATHS, serves
from ..routing.registry import WorkerState


def workers(router: Router) -> list[Json]:
    is_named = len(router.models) > 1
    return [
        worker | ({"model": model.settings.served_name} if is_named else {})
        for model in router.models
        for worker in _workers(model)
    ]


def status(router: Router, model: ServedModel, steps: bool = False) -> Json:
    generative = model if isinstance(model, GenerativeModel) else None
    choices, learner = (generative.choices, generative.learner) if generative else ((), None)
    links = [
        {
            "prefill": prefill.id,
            "decode": decode.id,
            "address": decode.info.address,
            "reachable": link.reachable,
            "round_trip_seconds": link.round_trip,
            "bytes_per_second": link.bandwidth,
            "kv_transport": link.kv_transport,
            "kv_bytes_per_second": link.kv_bandwidth,
        }
        for prefill in model.registry.pool("prefill")
        for decode in model.registry.pool("decode")
        for link in [prefill.link_to(decode)]
    ]
    several = {"models": [_summary(router, each) for each in router.models]}
    return _summary(router, model) | {
        "checkpoint": model.deployment.target.name,
        "tuning": asdict(model.settings.tuning),
        "workers": _workers(model, steps),
        "links": links,
        "choices": [{"path": path, "reason": reason} for path, reason in choices],
        "learning": learner and _learning(learner),
        **(several if len(router.models) > 1 else {}),
    }


def _summary(router: Router, model: ServedModel) -> Json:
    return {
        "model": model.settings.served_name,
        "task": model.settings.task or "generate",
        "healthy": router.is_serving(model),
        "state": _state(router, model),
        "context": model.context,
        "requests": model.open_requests,
    }


def _workers(model: ServedModel, steps: bool = False) -> list[Json]:
    every = model.registry.pool("prefill") + model.registry.pool("decode")
    pooled = {"paths": []} if model.settings.task else {}
    return [_worker(worker) | pooled | (_steps(worker) if steps else {}) for worker in every]


def _learning(learner: Learner) -> Json:
    return {
        "drafter_version": learner.rollout.version.number,
        "trainer_pid": learner.trainer.pid,
        "trainer": learner.trainer.state,
    }


def _state(router: Router, model: ServedModel) -> str:
    if router.is_closing:
        return "draining"
    if not router.started:
        return "starting"
    return "serving" if model.can_serve else "no_worker"


def _steps(worker: WorkerState) -> Json:
    return {"steps": [{"kind": s.name, "seconds": s.seconds, **s.details} for s in worker.steps]}


def _stage(stage: StageInfo) -> Json:
    return {
        "first_layer": stage.layers[0],
        "last_layer": stage.layers[1] - 1,
        "host": stage.host,
        "device": stage.device,
        "kernels": stage.kernels,
        "precision": stage.precision,
        "cores": stage.cores,
        "memory_bytes": stage.memory,
    }


def _worker(worker: WorkerState) -> Json:
    info, speeds = worker.info, {"own": worker.speed, **worker.heartbeat.other_speeds}
    return {
        "id": worker.id,
        "pool": info.pool,
        "role_reason": worker.role_reason or None,
        "pid": info.pid,
        "state": "draining" if worker.draining else "ready",
        "address": info.address,
        "device": info.device,
        "kernels": info.kernels,
        "precision": info.precision,
        "kv_precision": info.kv_dtype,
        "quantization": info.quantization,
        "block_tokens": info.block_tokens,
        "ranks": info.ranks,
        "stages": [_stage(stage) for stage in info.stages],
        "cores": info.cores,
        "memory_bytes": info.memory,
        "context": info.context,
        "paths": [path for path in PATHS if serves(worker, path)],
        "holds_experts": info.holds_experts,
        "feed_forward": info.ffn_shards and info.ffn_shards.in_words,
        "requests": worker.load.requests,
        "unread_tokens": worker.load.pending_tokens,
        "step_seconds": worker.speed.step,
        "prompt_tokens_per_second": 1 / worker.speed.token,
        "speeds": {name: asdict(speed) for name, speed in speeds.items()},
        "kv_tokens": info.kv_tokens,
        "kv_blocks": info.kv_blocks,
        "kv_blocks_in_use": worker.heartbeat.kv_blocks_in_use,
        "tokens_in_cache": len(worker.prefixes) * SPAN,
        "host_cache_bytes": worker.heartbeat.tiers.get("host", 0),
        "disk_cache_bytes": worker.heartbeat.tiers.get("disk", 0),
        "prompt_tokens": worker.prompt_tokens,
        "prompt_tokens_cached": worker.cached_tokens,
        "draft_tokens": worker.drafted,
        "draft_tokens_accepted": worker.accepted,
        "draft_tokens_tested": worker.accepted + worker.rejected,
        "drafter_version": worker.heartbeat.drafter_version if info.drafter else None,
    }
