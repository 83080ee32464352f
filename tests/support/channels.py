"""Both ends of a channel on loopback, with no Ray."""

import asyncio
from contextlib import asynccontextmanager, closing

from nemoserve.protocol.calls import Call, Frame, ResponseHead
from nemoserve_ray.channel.ingress_end import open_channel
from nemoserve_ray.channel.replica_end import ChannelServer

HEAD = ResponseHead(200, b"text/event-stream", "engine", None)


@asynccontextmanager
async def listening(answer, capacity=100):
    server = ChannelServer(answer, capacity)
    await server.start("127.0.0.1")
    with closing(server):
        yield server


@asynccontextmanager
async def connected(address):
    channel = await open_channel(address)
    running = asyncio.create_task(channel.run())
    try:
        yield channel
    finally:
        channel.connection.close()
        await running


async def all_frames(answer):
    with closing(answer):
        frames = [await answer.next_frame()]
        while not frames[-1].last:
            frames.append(await answer.next_frame())
    return frames


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110  # Any condition may be given.
            await asyncio.sleep(0.001)


def call_named(request_id, **fields):
    return Call("/v1/completions", b"{}", request_id, **fields)


class HoldingReplica:
    """Begins each answer with its own name, and ends it when `release` is called with the call's id."""

    def __init__(self, name="replica"):
        self.name = name
        self.running = {}

    def release(self, request_id):
        self.running[request_id].set()

    async def answer(self, call):
        released = self.running[call.request_id] = asyncio.Event()
        try:
            yield Frame(HEAD, self.name.encode(), [], False)
            await released.wait()
            yield Frame(None, b"", [], True)
        finally:
            del self.running[call.request_id]
