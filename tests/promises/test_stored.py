"""What c2921d9 stored, as it answered PROMPT with the tiny model beside it, still serves."""

import os
import shutil

import pytest
from scipy.special import logsumexp

import tiny
from processes import serving
from surface import PROMISES
from twinpool.checkpoint.files import find

PROMPT = list(range(40))
WRITTEN_BY = "torch", "avx512_vnni"  # Other kernels round differently, and so use no such KV.


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_old_kv_is_used_and_old_packed_weights_do_no_harm(tmp_path, precision):
    stored = shutil.copytree(PROMISES / "stored", tmp_path / "stored")
    options = "--precision", precision, "--disk-cache", stored / "kv", "--decode-workers", 0
    environment = os.environ | {"TWINPOOL_CACHE": str(stored / "cache")}
    with serving(stored / "model", *options, env=environment) as server:
        answer = server.complete(PROMPT, "local", temperature=0, max_tokens=1, logprobs=0)
        has_old_kv = server.worker("prefill")["kernels"] in WRITTEN_BY
    assert answer.usage.prompt_tokens_details.cached_tokens == 32 * has_old_kv
    logits = tiny.expected_logits(find(str(stored / "model")), PROMPT)[-1]
    expected = logits.max() - logsumexp(logits)
    assert answer.choices[0].logprobs.token_logprobs == [pytest.approx(expected, abs=0.1)]
