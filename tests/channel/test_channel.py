"""A real ingress's end and a real replica's end, over loopback."""

import asyncio
import ssl
import subprocess
import tracemalloc

import pytest

from nemoserve.errors import EngineError, NemoserveError, RefusedError, ReplicaLostError, TurnedAwayError
from nemoserve.protocol.calls import AdapterRef, Call, Frame, Resumption, Tenant
from nemoserve_ray.channel.ingress_end import open_channel
from nemoserve_ray.channel.messages import WINDOW_BYTES
from tests.support.channels import HEAD, HoldingReplica, all_frames, call_named, connected, listening, until


async def echo(call):
    yield Frame(HEAD, call.body, [], True)


async def test_every_field_of_a_call_and_of_a_frame_arrives_as_it_was():
    resumption = Resumption([1, 2], "engine", [2], 3, [b'"id"'])
    adapter = AdapterRef("m:é", "v1", "/caf\udce9", "base")
    call = Call("/p", b"\xff", "id", "GET", resumption, adapter, "~key", "v2", ("a", "b"), Tenant("team", True, -5))
    head = HEAD._replace(adapter_hit=True, more_headers=((b"metadata", b"{}"),), version="v2", not_resumable="why")
    frame = Frame(head, b"body", [7, 8], True, 5, 2, [1, 1], 2, [b"1"])
    received = []

    async def answer(call):
        received.append(call)
        yield frame

    async with listening(answer) as server, connected(server.address) as channel:
        assert repr(await all_frames(channel.call(call))) == repr([frame])
    assert repr(received) == repr([call])


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (RefusedError("no", 422, "invalid_adapter"), RefusedError),
        (TurnedAwayError("replica", had_begun=True), TurnedAwayError),
        (ReplicaLostError("its engine died"), ReplicaLostError),
        (EngineError("it is not running"), NemoserveError),
        (KeyError("a bug"), RuntimeError),
        (asyncio.CancelledError(), ReplicaLostError),
    ],
)
async def test_an_error_comes_after_the_frames_before_it_and_ends_only_its_own_call(error, kind):
    async def answer(call):
        yield Frame(HEAD, b"text", [], call.request_id == "good")
        raise error

    async with listening(answer) as server, connected(server.address) as channel:
        failing = channel.call(call_named("bad"))
        assert (await failing.next_frame()).body == b"text"
        with pytest.raises(kind) as raised:
            await failing.next_frame()
        assert type(raised.value) is kind
        assert vars(raised.value) == vars(error)
        assert (await all_frames(channel.call(call_named("good"))))[0].body == b"text"
        assert channel.open_calls == 0


async def test_one_step_of_many_streams_is_one_read():
    replica = HoldingReplica()
    async with listening(replica.answer) as server, connected(server.address) as channel:
        answers = [channel.call(call_named(str(number))) for number in range(100)]
        for answer in answers:
            await answer.next_frame()
        reads_before = channel.connection.reads
        for number in range(100):
            replica.release(str(number))
        for answer in answers:
            assert (await answer.next_frame()).last
        assert channel.connection.reads - reads_before <= 2  # A heartbeat may come too.


async def test_a_reader_that_stops_holds_up_only_its_own_stream_and_loses_nothing():
    made = {"slow": 0, "quick": 0}

    async def answer(call):
        for token in range(1000):
            made[call.request_id] += 1
            yield Frame(None if token else HEAD, bytes(1024), [token], token == 999, events=1)

    async with listening(answer) as server, connected(server.address) as channel:
        slow = channel.call(call_named("slow"))
        await all_frames(channel.call(call_named("quick")))
        assert made == {"slow": WINDOW_BYTES // 1024, "quick": 1000}
        frames = await all_frames(slow)
    assert [token for frame in frames for token in frame.token_ids] == list(range(1000))
    assert [frame.head for frame in frames if frame.head] == [frames[0].head] == [HEAD]
    assert sum(frame.events for frame in frames) == 1000
    assert sum(len(frame.body) for frame in frames) == 1000 * 1024


async def test_closing_an_answer_or_losing_the_ingress_aborts_the_calls():
    replica = HoldingReplica()
    async with listening(replica.answer) as server:
        async with connected(server.address) as channel:
            left, _ = channel.call(call_named("left")), channel.call(call_named("stays"))
            channel.call(call_named("left at once")).close()
            await left.next_frame()
            left.close()
            await until(lambda: replica.running.keys() == {"stays"})
        await until(lambda: not replica.running)
        await server.drain()


async def test_a_lost_replica_fails_the_open_answers():
    async with listening(HoldingReplica().answer) as server, connected(server.address) as channel:
        answer = channel.call(call_named("id"))
        await answer.next_frame()
        server.close()
        with pytest.raises(ReplicaLostError):
            await answer.next_frame()


async def test_the_capacity_holds_for_all_ingresses_together_and_none_is_shut_out():
    replica = HoldingReplica()
    async with listening(replica.answer, capacity=4) as server, connected(server.address) as first:
        for number in range(4):
            await first.call(call_named(str(number))).next_frame()
        async with connected(server.address) as second:
            await until(lambda: second.load == 4)
            assert not second.has_free_place
            for name in ("a", "b"):
                assert second.takes_a_call
                second.call(call_named(name))
            assert not second.takes_a_call
            await until(lambda: first.load == 6)
            assert replica.running.keys() == set("0123")
            replica.release("0")
            await until(lambda: replica.running.keys() == set("123a"))
            assert not first.takes_a_call


async def test_draining_waits_for_the_calls():
    replica = HoldingReplica()
    async with listening(replica.answer) as server:
        async with connected(server.address) as channel:
            answer = channel.call(call_named("id"))
            await answer.next_frame()
            draining = asyncio.create_task(server.drain())
            await asyncio.sleep(0)
            with pytest.raises(ConnectionRefusedError):
                await open_channel(server.address)
            assert not draining.done()
            replica.release("id")
            assert (await answer.next_frame()).last
        await draining


@pytest.mark.parametrize("secret", ["password", "countersign"])
async def test_each_end_must_know_its_secret(secret):
    async with listening(echo) as server:
        with pytest.raises(ConnectionError):
            await open_channel(server.address._replace(**{secret: bytes(32)}))


async def test_a_large_message_passes_and_its_memory_is_given_back():
    body = bytes(30 * 2**20)
    async with listening(echo) as server, connected(server.address) as channel:
        tracemalloc.start()
        try:
            assert (await all_frames(channel.call(Call("/p", body, "id"))))[0].body == body
            await all_frames(channel.call(call_named("small")))
            held_bytes, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert held_bytes < 5 * 2**20


@pytest.fixture
def rays_tls(monkeypatch, tmp_path):
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=ray -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-out", "cert", "-keyout", "key"], cwd=tmp_path, check=True, capture_output=True)
    for variable, name in {"CA_CERT": "cert", "SERVER_CERT": "cert", "SERVER_KEY": "key"}.items():
        monkeypatch.setenv(f"RAY_TLS_{variable}", str(tmp_path / name))
    monkeypatch.setenv("RAY_USE_TLS", "1")


async def test_with_rays_tls_the_channel_is_encrypted_and_wants_a_certificate(rays_tls, monkeypatch, tmp_path):
    async with listening(echo) as server:
        async with connected(server.address) as channel:
            assert (await all_frames(channel.call(call_named("id"))))[0].body == b"{}"
        for context in (None, ssl.create_default_context(cafile=tmp_path / "cert")):
            monkeypatch.setattr("nemoserve_ray.channel.ingress_end.tls_context", lambda _, context=context: context)
            with pytest.raises(OSError):  # noqa: PT011  # Which one depends on who hangs up first.
                await open_channel(server.address)
