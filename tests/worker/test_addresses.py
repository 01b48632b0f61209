import sys
from contextlib import closing

import pytest

from twinpool.bridge.links import Links
from twinpool.worker.machine.addresses import Addresses


class Spy(Links):
    def listen(self, address):
        self.bound = super().listen(address)
        return self.bound


@pytest.mark.skipif(sys.platform != "linux", reason="uses a second loopback address")
@pytest.mark.parametrize(
    ("settings", "bound", "advertised"),
    [
        ({}, "127.0.0.1", "127.0.0.1"),
        ({"advertise": "127.0.0.2"}, "127.0.0.2", "127.0.0.2"),
        ({"advertise": "127.0.0.2", "bind": "127.0.0.3"}, "127.0.0.3", "127.0.0.2"),
    ],
)
def test_a_worker_listens_where_others_are_told_to_dial(settings, bound, advertised):
    with closing(Spy("worker")) as links:
        address = Addresses("tcp://127.0.0.1:8100", **settings).listen(links)
    port = address.rpartition(":")[2]
    assert (links.bound, address) == (f"tcp://{bound}:{port}", f"tcp://{advertised}:{port}")
