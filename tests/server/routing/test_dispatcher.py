import pytest

from cluster import Cluster
from twinpool.bridge.messages.attempts import Failed, Preempted
from twinpool.bridge.messages.membership import Draining

GONE = "split lacks a worker; no decode worker holds the model"


@pytest.mark.parametrize(
    ("news", "path", "reason"),
    [
        (None, "local", f"resumed after a lost worker on split; {GONE}"),
        (lambda id: Draining(), "local", "migrated from a draining worker on split"),
        (Preempted, "split", "resumed after preemption on split; asked for"),
        (lambda id: Failed(id, "bad KV"), "split", "resumed after a fault on split; asked for"),
    ],
)
def test_a_sample_that_moved_has_its_new_path_and_says_why(target, news, path, reason):
    cluster = Cluster(target)
    answer = cluster.submit([1, 2, 3], 40, "split")
    cluster.run_until(lambda: len(answer.tokens) > 3)
    if news:
        cluster.router.hear("decode", news(answer.sample.current.id), cluster.now)
    else:
        cluster.kill("decode")
    cluster.run_until(lambda: answer.ends)
    assert (answer.sample.placement.path, answer.sample.placement.reason) == (path, reason)
