"""What the router prints once it serves: its models, their workers, and what to try."""

import json
import shlex

from ..bridge.secret import VARIABLE, stays_on_this_machine
from ..server.models.base import ServedModel
from ..server.router import Router
from ..server.routing.placement import PATHS, serves, usual_placement
from ..server.routing.shards import held_share
from ..worker.budget import size_text
from ..worker.machine.addresses import dialled

_EXAMPLES = {
    None: ("chat/completions", {"messages": [{"role": "user", "content": "Hello!"}]}),
    "embed": ("embeddings", {"input": "Hello!"}),
    "rerank": ("rerank", {"query": "Hello!", "documents": ["Hi.", "Bye."]}),
}


def how_to_join(router: Router) -> str:
    secret = f"{VARIABLE}=... " if router.settings.keys else ""
    model = " --model NAME" * (len(router.models) > 1)
    command = f"{secret}twinpool %s --router {dialled(router.bridge)}{model}"
    where = "this machine" if stays_on_this_machine(router.bridge) else "any machine"
    return f"To add one, run on {where}:\n  {command % 'prefill'}\n  {command % 'decode'}"


def announcement(router: Router, url: str) -> str:
    served = [model for model in router.models if model.can_serve]
    lines = [line for model in served for line in _described(model, url)]
    route, fields = _EXAMPLES[served[0].settings.task]
    body = json.dumps({"model": served[0].settings.served_name, **fields})
    key = ' -H "Authorization: Bearer $TWINPOOL_API_KEY"' if router.settings.api_key else ""
    lines.append(f"Watch it, and chat, at {url}/")
    lines.append(
        f"Try:\n  curl {url}/v1/{route} -H 'Content-Type: application/json'{key} "
        f"-d {shlex.quote(body)}"
    )
    return "\n".join(lines)


def _described(model: ServedModel, url: str) -> list[str]:
    settings, registry = model.settings, model.registry
    how = f"for /v1/{_EXAMPLES[settings.task][0]}"
    if not settings.task and (usual := usual_placement(registry, settings.path)):
        how = f"drafts from {settings.draft_model}, path {usual.path} ({usual.reason})"
    lines = [
        f"twinpool is serving {settings.served_name} at {url}",
        f"  context {model.context}, {how}",
    ]
    for worker in registry.pool("prefill") + registry.pool("decode"):
        info = worker.info
        paths = [p for p in PATHS if serves(worker, p) and usual_placement(registry, p)]
        serving = "" if model.settings.task else f", paths: {', '.join(paths)}"
        ranks = f"{info.ranks} ranks, the first with " if info.ranks > 1 else ""
        shards = f", {info.ffn_shards.in_words}" if info.ffn_shards and not info.target else ""
        shards += ", no feed-forward weights" * (not info.holds_experts)
        kv = ", int8 KV" * (info.kv_dtype == "int8")
        weights = info.quantization or info.precision
        if info.quantization and (info.precision != "int8" or info.device != "cpu"):
            weights += f" in {info.precision}"
        lines.append(
            f"  {info.pool:8} {info.device} ({info.kernels}, {weights}{kv}), "
            f"{ranks}{info.cores} {'core' if info.cores == 1 else 'cores'}, "
            f"{size_text(info.memory)}{serving}{shards}"
        )
        lines += (
            f"{'':11}{stage.in_words} on {stage.host}: {stage.device}, {size_text(stage.memory)}"
            for stage in info.stages
        )
    if 0 < (held := held_share(registry.pool("decode"))) < 1:
        lines.append(
            f"  The decode pool holds {held:.0%} of the feed-forward weights, and the prefill pool "
            "runs the rest. Add decode workers, or memory."
        )
    return lines
