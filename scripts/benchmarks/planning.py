"""What `twinpool plan --measure` predicts, beside what `twinpool bench` then measures.

python scripts/benchmarks/planning.py [OPTION OF SERVE ...]

The host's speed drifts, so each workload has a fresh deployment. That first serves a load of
another shape, which is all that the prediction knows of. A second prediction, made afterwards from
the workload's steps too, shows how much of the error is the model's own.
"""

import json
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path
from statistics import median

from twinpool.bench.launch import TWINPOOL, serving
from twinpool.cli.options import DEFAULT_DRAFTER
from twinpool.server.routing.placement import PATHS

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
CALIBRATION = "--concurrency 2 --requests 3 --prompt-tokens 220 --output-tokens 56"
WORKLOADS = {
    "one user": "--concurrency 1 --requests 4 --prompt-tokens 100 --output-tokens 64",
    "four users": "--concurrency 4 --requests 12 --prompt-tokens 128 --output-tokens 48",
    "long prompts": "--rate 0.2 --requests 5 --prompt-tokens 500 --output-tokens 24",
}


def twinpool(*words: object) -> str:
    command = [*TWINPOOL, *map(str, words)]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def figures(summary: dict) -> list[float]:
    ttft, tbt = summary["ttft"]["p50"], summary["tbt"]["p50"]
    return [1000 * ttft, 1000 * tbt, summary["tokens_per_second"]]


def measured(url: str, path: str, load: str) -> list[float]:
    with tempfile.NamedTemporaryFile() as file:
        twinpool("bench", url, "--path", path, *load.split(), "--json", file.name)
        return figures(json.loads(Path(file.name).read_text())["levels"][0]["summary"])


def predicted(url: str, path: str, load: str) -> list[float]:
    limits = "--ttft-limit", "100s", "--tbt-limit", "100s"  # Missing them is exit status 1.
    report = json.loads(twinpool("plan", "--measure", url, *load.split(), *limits, "--json"))
    return figures(next(plan for plan in report["plans"] if plan["path"] == path))


def main() -> None:
    errors: dict[str, list[float]] = {"beforehand": [], "afterwards": []}
    print("| path | workload | TTFT, ms | TBT, ms | tokens/s |\n|---|---|---|---|---|")
    options = "--draft-model", DEFAULT_DRAFTER, "--max-context", 2048, "--no-prefix-cache"
    for path, (name, load) in product(PATHS, WORKLOADS.items()):
        with serving(MODEL, *options, *sys.argv[1:]) as client:
            url = str(client.base_url)
            # Only whole steps are fitted, and on `attention` there are none after the prompt.
            for each in ["split", "local"] if path == "attention" else [path]:
                measured(url, each, CALIBRATION)
            before, truth = predicted(url, path, load), measured(url, path, load)
            after = predicted(url, path, load)
        errors["beforehand"] += (a / b - 1 for a, b in zip(before, truth, strict=True))
        errors["afterwards"] += (a / b - 1 for a, b in zip(after, truth, strict=True))
        pairs = zip(before, truth, strict=True)
        cells = (f"{a:,.4g} / {b:,.4g} ({a / b - 1:+.0%})" for a, b in pairs)
        print(f"| `{path}` | {name} | {' | '.join(cells)} |", flush=True)
    for name, each in errors.items():
        within, middle = sum(abs(error) <= 0.2 for error in each), median(map(abs, each))
        print(f"{name}: {within} of {len(each)} within 20%; the median error is {middle:.0%}")


if __name__ == "__main__":
    main()
