import time

import pytest
import zmq

from processes import wait_for
from twinpool.bridge.channel import Broken
from twinpool.bridge.links import LinkError, Links
from twinpool.bridge.messages import Abort, Peer


@pytest.fixture
def links():
    made = []
    yield lambda name: made.append(Links(name)) or made[-1]
    for each in made:
        each.close()


def news(links):
    return wait_for(lambda: list(links.receive(time.monotonic())), seconds=5)


def call(caller, address):
    caller.dial(Peer("host", address))
    caller.send("host", Abort(caller.identity), time.monotonic())


def test_messages_go_both_ways_over_one_connection(links):
    host, guest = links("host"), links("guest")
    call(guest, host.listen("tcp://127.0.0.1:*"))
    assert news(host) == [("guest", Abort("guest"))]
    host.send("guest", Abort("back"), time.monotonic())
    assert news(guest) == [("host", Abort("back"))]


@pytest.mark.parametrize("frames", [[b""], [b"junk" * 9], [b"two", b"parts"]])
def test_a_malformed_frame_harms_only_its_sender(links, frames):
    host, guest = links("host"), links("guest")
    address = host.listen("tcp://127.0.0.1:*")
    with zmq.Context() as context, context.socket(zmq.DEALER) as stranger:
        stranger.linger = 0
        stranger.connect(address)
        stranger.send_multipart(frames)
        assert isinstance(news(host)[0][1], Broken)
    call(guest, address)
    assert news(host) == [("guest", Abort("guest"))]


def test_a_peer_that_was_forgotten_is_told_and_can_dial_again(links):
    host, guest = links("host"), links("guest")
    address = host.listen("tcp://127.0.0.1:*")
    call(guest, address)
    news(host)
    host.drop("guest")
    call(guest, address)
    assert isinstance(news(host)[0][1], Broken)
    assert isinstance(news(guest)[0][1], Broken)
    call(guest, address)
    wait_for(lambda: news(host)[-1] == ("guest", Abort("guest")))
    host.send("guest", Abort("back"), time.monotonic())
    assert news(guest) == [("host", Abort("back"))]


def test_a_busy_port_is_named(links):
    address = links("first").listen("tcp://127.0.0.1:*")
    with pytest.raises(LinkError, match=f"{address}.*in use"):
        links("second").listen(address)
