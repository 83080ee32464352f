"""Requests while replicas swap their weights. The gates and the ranking are real, and the engines count."""

import asyncio
from contextlib import aclosing
from dataclasses import replace

import pytest

from nemoserve.engine.requests import gate as gate_module
from nemoserve.engine.requests.gate import VersionGate
from nemoserve.errors import ReplicaLostError
from nemoserve_ray.ingress.models.served_model import ServedModel
from tests.ingress.helpers import INFO, RUNNING, client_of, complete, counting_replica, set_state
from tests.support.fake_engine import counted
from tests.support.ray_cluster import events, text_of


class Replicas:
    """An answer stops halfway, if it is told to, until `finish_long_answers`. The first replica has the least load."""

    def __init__(self, names, tmp_path):
        self.gates = {name: VersionGate(name, "old") for name in names}
        self.answered = []  # The replica and its version, for each call that was let in.
        self.asked_for = []
        self.next_choices = iter(())
        self._go_on = tmp_path / "go on"
        model = ServedModel("m", self._call_replica, self._call_converter)
        set_state(model, replace(RUNNING, info=replace(INFO, follows=True)))
        self.client = client_of(model)

    async def _call_replica(self, call):
        name = next(self.next_choices, None) or min(self.gates, key=lambda name: name in call.avoid)
        gate = self.gates[name]

        def answer(call):
            self.answered.append((name, gate.version))
            return counting_replica(gate.version)(call)

        async with aclosing(gate.answer(call, answer)) as frames:
            async for frame in frames:
                if name not in self.gates:
                    raise ReplicaLostError("it was killed")
                yield frame

    async def _call_converter(self, method, version):
        self.asked_for.append(version)
        await self.swap(next(iter(self.gates)), version)
        return True

    async def swap(self, name, version="new", timeout_s=600):
        async with self.gates[name].closed(timeout_s):
            self.gates[name].version = version

    async def begin_long_answer(self, **fields):
        calls = len(self.answered)
        task = asyncio.create_task(complete(self.client, user=str(self._go_on), **fields))
        while len(self.answered) == calls:  # noqa: ASYNC110
            await asyncio.sleep(0)
        for _ in range(100):
            await asyncio.sleep(0)
        return task

    def finish_long_answers(self):
        self._go_on.touch()

    async def version_of_an_answer(self):
        response = await complete(self.client)
        assert response.status_code == 200, response.text
        return response.headers["x-model-version"]


def streamed(response):
    return list(events(response.text.splitlines()))


async def test_a_replica_that_is_to_swap_finishes_its_stream_and_others_take_the_rest(tmp_path):
    replicas = Replicas("ab", tmp_path)
    stream = await replicas.begin_long_answer(stream=True)
    swap = asyncio.create_task(replicas.swap("a"))
    await asyncio.sleep(0)
    assert await replicas.version_of_an_answer() == "old"
    assert replicas.answered == [("a", "old"), ("b", "old")]
    assert not swap.done()
    replicas.finish_long_answers()
    await swap
    assert text_of(streamed(await stream)) == counted(8)


async def test_with_one_replica_a_new_request_waits_for_the_load_and_gets_the_new_version(tmp_path):
    replicas = Replicas("a", tmp_path)
    async with replicas.gates["a"].closed(600):
        request = asyncio.create_task(replicas.version_of_an_answer())
        await asyncio.wait([request], timeout=0.1)
        replicas.gates["a"].version = "new"
    assert await request == "new"


async def test_with_one_replica_a_new_request_does_not_wait_for_a_long_stream(tmp_path, monkeypatch):
    monkeypatch.setattr(gate_module, "FIRST_HOLD_S", 0.01)
    replicas = Replicas("a", tmp_path)
    stream = await replicas.begin_long_answer(stream=True)
    swap = asyncio.create_task(replicas.swap("a"))
    await asyncio.sleep(0)
    assert await replicas.version_of_an_answer() == "old"
    replicas.finish_long_answers()
    await asyncio.gather(swap, stream)
    assert await replicas.version_of_an_answer() == "new"


@pytest.mark.parametrize(
    ("names", "stream", "answered_by"),
    [("ab", True, ("b", "old")), ("a", False, ("a", "new"))],
)
async def test_a_request_that_outlasts_the_timeout_moves(names, stream, answered_by, tmp_path):
    replicas = Replicas(names, tmp_path)
    request = await replicas.begin_long_answer(stream=stream)
    await replicas.swap("a", timeout_s=0)
    replicas.finish_long_answers()
    response = await request
    assert (text_of(streamed(response)) if stream else response.json()["choices"][0]["text"]) == counted(8)
    assert replicas.answered[-1] == answered_by
    assert response.headers["x-model-version"] == answered_by[1]


async def test_a_stream_that_outlasts_the_timeout_on_the_last_old_replica_ends_in_an_error(tmp_path):
    replicas = Replicas("a", tmp_path)
    request = await replicas.begin_long_answer(stream=True)
    await replicas.swap("a", timeout_s=0)
    replicas.finish_long_answers()
    received = streamed(await request)
    assert text_of(received) == counted(4)
    assert received[-1]["error"]["code"] == "version_replaced"


async def test_a_stream_whose_version_died_with_its_replica_has_another_take_it(tmp_path):
    replicas = Replicas("ab", tmp_path)
    request = await replicas.begin_long_answer(stream=True)
    await replicas.swap("b")
    del replicas.gates["a"]
    replicas.finish_long_answers()
    assert text_of(streamed(await request)) == counted(8)
    assert replicas.asked_for == ["old"]
    assert replicas.answered[-1] == ("b", "old")


async def test_the_rows_of_one_triton_request_get_one_version(tmp_path):
    replicas = Replicas("ab", tmp_path)
    await replicas.swap("b")
    replicas.next_choices = iter("ab")
    prompts = {"name": "prompts", "datatype": "BYTES", "shape": [2, 1], "data": ["x", "y"]}
    response = await replicas.client.post("/v2/models/m/infer", json={"inputs": [prompts]})
    assert response.headers["x-model-version"] == "old"
    assert replicas.answered == [("a", "old"), ("b", "new"), ("a", "old")]
