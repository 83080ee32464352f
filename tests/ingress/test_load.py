"""Who gets a place in a replica and in the queue, with one ingress and with several. No Ray is involved."""

import asyncio
import logging
from contextlib import contextmanager
from dataclasses import replace

import httpx
import pytest

from nemoserve import background
from nemoserve.adapters.views import AdapterView, State
from nemoserve.protocol.calls import Frame, ResponseHead
from nemoserve_ray import ray_internals
from nemoserve_ray.ingress.http_app import http_app
from nemoserve_ray.ingress.models.peers import Peers
from nemoserve_ray.ingress.models.phases import Observation
from nemoserve_ray.ingress.models.request_counts import Tally
from nemoserve_ray.ingress.models.served_model import ServedModel, peers
from nemoserve_ray.ingress.routing.resizable_semaphore import Turnstile
from nemoserve_ray.model.adapter_feed import Snapshot
from tests.ingress.test_ingress import CARD, RUNNING, observe, service

ANSWER = Frame(ResponseHead(200, b"application/json", "engine", None), b"{}", [], True)
ONE_SLOT = replace(CARD, capacity=4, max_queued_requests=4, adapter_slots=1, kept_for_base=1)


async def until_quiet():
    for _ in range(100):
        await asyncio.sleep(0)


class Service:
    """A replica that admits as many as Serve would, and in which requests for adapters wait until `go_on` is set."""

    def __init__(self, card=ONE_SLOT):
        self.go_on = asyncio.Event()
        self.admitted = []
        self.queued_for_scaling = 0
        self._places = asyncio.Semaphore(card.capacity + card.kept_for_base)
        self.model = ServedModel("m", self._call_replica, None, self._counted_as_queued)
        views = {name: AdapterView(State.READY, name) for name in "ab"}
        self.model.adapters.snapshot = Snapshot(("converter", 1), "base", "/versions", views)
        observe(self.model, Observation(card=card, target=1, running=1))
        self.client = httpx.AsyncClient(transport=httpx.ASGITransport(http_app({"m": self.model})), base_url="http://i")

    async def _call_replica(self, call):
        async with self._places:
            self.admitted.append(call.request_id)
            if call.adapter:
                await self.go_on.wait()
        yield ANSWER

    @contextmanager
    def _counted_as_queued(self):
        self.queued_for_scaling += 1
        try:
            yield
        finally:
            self.queued_for_scaling -= 1

    async def ask(self, name, request_id="id"):
        response = await self.client.post("/v1/completions", json={"model": name}, headers={"X-Request-Id": request_id})
        return response.status_code

    async def hold(self, count):
        held = [asyncio.create_task(self.ask("m:b", str(number))) for number in range(count)]
        await until_quiet()
        return held


async def test_the_base_is_answered_while_adapters_fill_the_replica_and_the_queue():
    served = Service()
    held = await served.hold(8)
    assert await served.ask("m:a") == 429
    assert await asyncio.wait_for(served.ask("m"), 10) == 200
    assert served.queued_for_scaling == 4
    served.go_on.set()
    assert await asyncio.gather(*held) == [200] * 8
    assert [each for each in served.admitted if each != "id"] == list("01234567")
    assert served.queued_for_scaling == 0


async def test_the_base_is_answered_in_a_burst_that_comes_just_as_the_adapters_are_known():
    served = Service()
    adapters = served.model.adapters
    snapshot, adapters.snapshot = adapters.snapshot, None
    served.model.tick()
    adapters.snapshot = snapshot
    await served.hold(8)
    assert served.admitted == list("0123")
    assert await asyncio.wait_for(served.ask("m"), 10) == 200


async def test_the_places_for_the_base_are_bounded_too():
    served = Service()
    await served.hold(8)
    with served.model.admit(for_base=True):
        assert await served.ask("m") == 429


async def test_ingresses_share_the_places_for_adapters():
    served = Service()
    served.model.ingresses = 2
    served.model.tick()
    await served.hold(4)
    assert served.admitted == ["0", "1"]


async def test_a_new_replica_takes_the_requests_that_were_held_back():
    served = Service()
    await served.hold(8)
    observe(served.model, Observation(card=ONE_SLOT, target=2, running=2))
    await until_quiet()
    assert served.queued_for_scaling == 0


async def test_nothing_is_held_back_while_every_adapter_has_a_slot():
    served = Service(replace(ONE_SLOT, adapter_slots=3))
    await served.hold(8)
    assert served.queued_for_scaling == 0


@pytest.mark.parametrize("given_a_place", [False, True])
async def test_a_client_that_leaves_the_turnstile_keeps_no_place(given_a_place):
    turnstile = Turnstile()
    turnstile.resize(1)
    await turnstile.enter()
    leaving = asyncio.create_task(turnstile.enter())
    await until_quiet()
    if given_a_place:
        turnstile.leave()
    leaving.cancel()
    await until_quiet()
    if not given_a_place:
        turnstile.leave()
    assert turnstile.try_to_enter()
    assert not turnstile.try_to_enter()


async def test_the_status_and_the_limit_cover_every_ingress():
    served = Service(CARD)
    await served.hold(3)
    served.model.elsewhere = Tally(in_flight=5, retried=2)
    status = (await served.client.get("/status")).json()["models"]["m"]
    assert status["in_flight"] == 8
    assert status["queued"] == 4
    assert status["retried"] == 2
    assert await served.ask("m") == 429


async def test_ingresses_hear_of_each_other_and_forget_one_that_is_silent_or_gone(monkeypatch):
    notes = {}
    monkeypatch.setattr(ray_internals, "write_note", notes.__setitem__)
    monkeypatch.setattr(ray_internals, "read_note", lambda key: notes.get(key) or {})
    ingresses = {name: Peers(name) for name in "abc"}
    for held, ingress in enumerate(ingresses.values(), start=1):
        ingress.ids = set(ingresses)
        await ingress.swap({"m": Tally(in_flight=held)})
    last = ingresses["c"]
    assert last.tally_of("m").in_flight == 1 + 2
    assert last.tally_of("another") == Tally()

    last.ids = {"b", "c"}
    await last.swap({})
    assert last.tally_of("m").in_flight == 2
    assert notes["ingress/a"] is None

    monkeypatch.setattr(peers, "_NOTE_LASTS_S", -1)
    assert last.tally_of("m") == Tally()


async def test_a_wait_ends_with_no_news_of_the_model():
    async def never(call):
        yield await asyncio.Future()

    model, client = service(never, replace(RUNNING, card=replace(CARD, max_wait_s=0), running=0))
    request = asyncio.create_task(client.post("/v1/completions", json={"model": "m"}))
    await until_quiet()
    model.tick()
    assert (await request).status_code == 503


async def test_a_wake_up_that_fails_is_logged_and_tried_again(monkeypatch, caplog):
    monkeypatch.setattr(background, "RESTART_DELAY_S", 0)
    calls = []

    async def failing_once(call):
        calls.append(call)
        if len(calls) == 1:
            raise RuntimeError("a surprise")
        yield ANSWER

    logging.getLogger("ray.serve").addHandler(caplog.handler)  # Serve's logger passes nothing on.
    try:
        service(failing_once, replace(RUNNING, running=0))[0].keep_waking()
        await until_quiet()
    finally:
        logging.getLogger("ray.serve").removeHandler(caplog.handler)
    assert "a surprise" in caplog.text
    assert len(calls) == 2
