import asyncio
from threading import Event
from types import SimpleNamespace

from twinpool.server.api.body import BodyReader


def request_of(body):
    async def stream():
        yield body

    return SimpleNamespace(headers={}, stream=stream)


def test_schemas_that_are_slow_to_check_do_not_delay_a_plain_body():
    bodies, checked = BodyReader(), Event()

    async def run():
        slow = [
            asyncio.create_task(bodies.read(request_of(body), lambda _: checked.wait(10)))
            for body in [b'{"tools": []}', b'{"text": {"format": {"schema": {}}}}'] * 20
        ]
        await asyncio.sleep(0)
        assert await bodies.read(request_of(b'{"a": 1}'), dict) == {"a": 1}
        checked.set()
        assert all(await asyncio.gather(*slow))

    asyncio.run(run())
