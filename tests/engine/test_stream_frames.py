"""How a stream's events are joined into frames, and what a client that leaves or stops reading does to the engine."""

import asyncio
from contextlib import aclosing
from pathlib import Path

import pytest

from nemoserve.engine.options import EngineSpec
from nemoserve.engine.requests import asgi_call
from nemoserve.engine.requests.handler import RequestHandler
from nemoserve.protocol.calls import Call
from tests.support.fake_engine import FakeEngine, counted
from tests.support.ray_cluster import events, text_of


@pytest.fixture
def engine():
    return FakeEngine()


@pytest.fixture
def handler(engine):
    return RequestHandler(engine, EngineSpec(Path("/none"), {"model": "/weights"}, {}))


@pytest.fixture
def endless_join_interval(monkeypatch):
    """Only the frames that never wait are sent."""
    monkeypatch.setattr(asgi_call, "JOIN_INTERVAL_S", 10**6)
    monkeypatch.setattr(asgi_call, "MANY_CALLS", 0)


def gated_stream(gate):
    """A call for eight tokens, of which the last four come once the file `gate` exists."""
    return Call("/v1/completions", b'{"stream": true, "max_tokens": 8, "user": "%s"}' % bytes(gate), "id")


async def test_the_first_text_and_the_end_never_wait(engine, handler, endless_join_interval, tmp_path):
    async with aclosing(handler.answer(gated_stream(tmp_path / "gate"))) as frames:
        assert (await anext(frames)).token_ids == [0, 1, 2, 3]
        (tmp_path / "gate").touch()
        (last_frame,) = [frame async for frame in frames]
    assert last_frame.token_ids == [4, 5, 6, 7]
    assert last_frame.last
    assert engine.generating == 0


async def test_with_few_streams_no_event_waits(handler, monkeypatch):
    monkeypatch.setattr(asgi_call, "JOIN_INTERVAL_S", 10**6)
    call = Call("/v1/completions", b'{"stream": true, "max_tokens": 9999}', "id")
    async with aclosing(handler.answer(call)) as frames:
        await anext(frames)
        assert asgi_call.join_interval_s() == 0
        monkeypatch.setattr(asgi_call, "MANY_CALLS", 1)
        assert asgi_call.join_interval_s() == 10**6


async def test_a_client_that_leaves_aborts_its_request(engine, handler, endless_join_interval, tmp_path):
    calls_of_other_tests = set(asgi_call._handler_tasks)
    async with aclosing(handler.answer(gated_stream(tmp_path / "gate"))) as frames:
        assert (await anext(frames)).token_ids == [0, 1, 2, 3]
    await asyncio.gather(*(asgi_call._handler_tasks - calls_of_other_tests))
    assert engine.generating == 0


async def test_a_client_that_stops_reading_stops_the_handler_and_loses_nothing(engine, handler):
    call = Call("/v1/completions", b'{"stream": true, "max_tokens": 9999}', "id")
    async with aclosing(handler.answer(call)) as frames:
        received = [await anext(frames)]
        for _ in range(100):  # The counting engine waits for nothing else.
            await asyncio.sleep(0)
        assert engine.generating == 1
        received += [frame async for frame in frames]
    assert max(len(frame.body) for frame in received) < asgi_call.MAX_BUFFERED_BYTES + 1000
    stream = b"".join(frame.body for frame in received).decode()
    assert text_of(events(stream.splitlines())) == counted(9999)
