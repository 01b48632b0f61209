"""Real gloo ranks against one rank alone."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import tiny
from twinpool.checkpoint.config import CheckpointError
from twinpool.engine.executors.ranks import ring
from twinpool.engine.loader import storage_for

MODELS = {
    "dense": {
        "family": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 21,
        "max_window_layers": 1,
    },
    "experts": {
        "family": "qwen3_moe",
        "moe_intermediate_size": 72,
        "num_experts": 3,
        "num_experts_per_tok": 2,
    },
    "one KV head": {"num_key_value_heads": 1, "tie_word_embeddings": True, "num_hidden_layers": 1},
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return [
        tiny.save_model(tmp_path_factory.mktemp("ranks"), intermediate_size=152, **each)
        for each in MODELS.values()
    ]


@pytest.mark.parametrize("ranks", [2, 4])
def test_a_group_gives_one_ranks_logits_and_kv_in_a_share_of_the_memory(folders, ranks):
    cases = [(kind, "torch", folder) for kind in ("tensor", "context") for folder in folders]
    if ranks == 2 and sys.platform == "linux":  # In Triton's interpreter.
        cases.append(("tensor", "cuda", folders[2]))
    script = Path(__file__).parents[1] / "support/leader.py"
    words = [
        sys.executable,
        "-P",
        script,
        str(ranks),
        *(":".join(map(str, case)) for case in cases),
    ]
    ran = subprocess.run(words, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr[-3000:]
    for (kind, _, folder), result in zip(cases, json.loads(ran.stdout), strict=True):
        assert max(result["errors"].values()) < 2e-4, (kind, folder, result)
        if kind == "context":
            assert result["kv"] == 1 / ranks
        elif folder != folders[2]:
            assert result["weights"] < 1.2 / ranks and result["kv"] == 1 / 2


def test_attention_off_a_cpu_is_that_on_one():
    torch.manual_seed(0)
    query, key, value = torch.randn(5, 4, 16), torch.randn(9, 2, 16), torch.randn(9, 2, 16)
    visible = torch.arange(9) <= torch.arange(5)[:, None]
    heads = (x.transpose(0, 1)[None] for x in (query, key, value))
    mixed, weight = ring.plain_attention(*heads, torch.where(visible, 0.0, -1e30))
    torch.testing.assert_close(
        (mixed[0].transpose(0, 1), weight[0].T), ring._attend(query, key, value, visible)
    )


@pytest.mark.parametrize(
    ("settings", "kind", "ranks", "precision", "said"),
    [
        ({}, "tensor", 4, None, "do not divide .*; use 1 or 2$"),
        ({}, "tensor", 2, "int8", "float32 or bfloat16"),
        ({}, "context", 2, "int8", "float32 or bfloat16"),
        ({"parameters": 9}, "context", 2, None, "takes only 1 rank"),
    ],
)
def test_what_cannot_take_part_is_refused_with_what_can(
    target, settings, kind, ranks, precision, said
):
    checkpoint = replace(target, config=replace(target.config, **settings))
    leader = replace(tiny.processor(), group=SimpleNamespace(size=ranks), parallel=kind)
    with pytest.raises(CheckpointError, match=said):
        storage_for(checkpoint, leader, precision, None)
