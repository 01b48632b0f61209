"""`twinpool status`: a running deployment's workers, caches and links."""

import json
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import quote

from .. import options as o

if TYPE_CHECKING:
    from rich.console import RenderableType

Json = dict[str, Any]

_WATCH_SECONDS = 1.0


@o.command("status_")
def status(
    url: o.Url = o.DEFAULT_URL,
    api_key: o.ClientKey = None,
    watch: Annotated[bool, o.option("Show it anew each second.")] = False,
    as_json: Annotated[bool, o.option("Print JSON, one line each time.", flag="json")] = False,
) -> None:
    """Show a running server's workers, load, caches and links."""
    from rich.console import Console, Group
    from rich.live import Live

    from ...bench.client import connect, get
    from ...bench.errors import ServerError

    with connect(url, api_key) as client, suppress(KeyboardInterrupt):

        def fetch() -> list[Json]:
            first = get(client, "/status")
            names = () if as_json else (each["model"] for each in first.get("models", ()))
            return [get(client, f"/status?model={quote(name)}") for name in names] or [first]

        states = fetch()
        console = Console(width=None if Console().is_terminal else 160)
        live = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False)
        with live:
            while True:
                if as_json:
                    print(json.dumps(states[0]), flush=True)
                elif watch and console.is_terminal:
                    live.update(Group(*map(_render, states)), refresh=True)
                else:
                    console.print(*map(_render, states))
                if not watch:
                    return
                time.sleep(_WATCH_SECONDS)
                try:
                    states = fetch()
                except ServerError as error:  # It may be restarting.
                    states = [{"error": str(error)}]


def _render(state: Json) -> "RenderableType":
    from rich import box
    from rich.console import Group
    from rich.table import Table

    from ...bench.terminal import plain

    def table(rows: list[dict[str, str]]) -> list[Table]:
        if not rows:
            return []
        made = Table(*rows[0], box=box.SIMPLE_HEAD, pad_edge=False, padding=(0, 1, 0, 0))
        for row in rows:
            made.add_row(*map(plain, row.values()))
        return [made]

    if "error" in state:
        return plain(state["error"], "red")
    health = "serving" if state["healthy"] else "waiting for workers"
    row = _worker_row if state.get("task", "generate") == "generate" else _pooling_row
    return Group(
        plain(f"{state['model']}: {health}, context {state['context']}, {state['requests']} open"),
        *([plain(_learning(state["learning"]))] if state.get("learning") else []),
        *table([row(worker) for worker in state["workers"]]),
        *table([_stage_row(w, stage) for w in state["workers"] for stage in w.get("stages", ())]),
        *table([_role_row(worker) for worker in state["workers"] if worker.get("role_reason")]),
        *table([_link_row(link) for link in state["links"] if link["reachable"]]),
        *(plain(_unreachable(link), "red") for link in state["links"] if not link["reachable"]),
        *table([{"lately": c["path"], "because": c["reason"]} for c in state["choices"][-5:]]),
    )


def _learning(learning: Json) -> str:
    return f"drafter version {learning['drafter_version']}, trainer {learning['trainer']}"


def _worker_row(worker: Json) -> dict[str, str]:
    def share(part: str, whole: str) -> str:
        return f"{worker[part] / worker[whole]:.0%}" if worker[whole] else "-"

    return {
        "worker": worker["id"],
        "state": worker["state"],
        "device": worker["device"],
        "feed-forward": worker["feed_forward"] or "-",
        "open": str(worker["requests"]),
        "KV used": share("kv_blocks_in_use", "kv_blocks"),
        "cached": str(worker["tokens_in_cache"]),
        "hits": share("prompt_tokens_cached", "prompt_tokens"),
        "accepted": share("draft_tokens_accepted", "draft_tokens"),
        "step": f"{1000 * worker['step_seconds']:.0f} ms",
    }


def _pooling_row(worker: Json) -> dict[str, str]:
    return {
        "worker": worker["id"],
        "state": worker["state"],
        "device": worker["device"],
        "batches": str(worker["requests"]),
        "tokens": str(worker["prompt_tokens"]),
    }


def _role_row(worker: Json) -> dict[str, str]:
    return {"free role": worker["id"], "pool": worker["pool"], "because": worker["role_reason"]}


def _stage_row(worker: Json, stage: Json) -> dict[str, str]:
    return {
        "pipeline": worker["id"],
        "layers": f"{stage['first_layer']} to {stage['last_layer']}",
        "host": stage["host"],
        "device": stage["device"],
        "weights": stage["precision"],
        "cores": str(stage["cores"]),
        "memory": f"{stage['memory_bytes'] / 2**30:.1f} GiB",
    }


def _unreachable(link: Json) -> str:
    return (
        f"{link['prefill']} cannot reach {link['decode']} at {link['address']}; "
        "check the firewall, and that worker's --advertise and --bridge-port"
    )


def _link_row(link: Json) -> dict[str, str]:
    def rate(name: str) -> str:
        return f"{8e-6 * link[name]:,.0f} Mbit/s" if link.get(name) else "-"

    seconds = link["round_trip_seconds"]
    return {
        "from": link["prefill"],
        "to": link["decode"],
        "round trip": "-" if seconds is None else f"{1000 * seconds:.1f} ms",
        "bandwidth": rate("bytes_per_second"),
        "KV by": link.get("kv_transport") or "-",
        "KV rate": rate("kv_bytes_per_second"),
    }
