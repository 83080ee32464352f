"""Who gets a place in a replica and in the queue, with one ingress and with several."""

import asyncio
from contextlib import contextmanager
from dataclasses import replace

from nemoserve.adapters.views import AdapterState, AdapterView
from nemoserve_ray.ingress.models.phases import DeploymentState
from nemoserve_ray.ingress.models.request_counts import RequestCounts
from nemoserve_ray.ingress.models.served_model import ServedModel
from nemoserve_ray.model.adapter_feed import Snapshot
from tests.ingress.helpers import INFO, client_of, json_frame, let_tasks_run, set_state

ONE_ADAPTER_SLOT = replace(INFO, capacity=4, max_queued_requests=4, adapter_slots=1, kept_for_base=1)


class Service:
    """The model `m` with the adapters `a` and `b`, behind an ingress.

    Its one replica admits as many requests as Serve would. Those for adapters then wait until `finish` is set.
    """

    def __init__(self, info=ONE_ADAPTER_SLOT):
        self.finish = asyncio.Event()
        self.admitted_ids = []
        self.queued_for_autoscaler = 0
        self._replica_places = asyncio.Semaphore(info.capacity + info.kept_for_base)
        self.model = ServedModel("m", self._call_replica, None, self._counted_as_queued)
        views = {name: AdapterView(AdapterState.READY, name) for name in ("a", "b")}
        self.model.adapters.snapshot = Snapshot(("converter", 1), "base", "/versions", views)
        set_state(self.model, DeploymentState(info=info, target=1, running=1))
        self.client = client_of(self.model)

    async def _call_replica(self, call):
        async with self._replica_places:
            self.admitted_ids.append(call.request_id)
            if call.adapter:
                await self.finish.wait()
        yield json_frame()

    @contextmanager
    def _counted_as_queued(self):
        self.queued_for_autoscaler += 1
        try:
            yield
        finally:
            self.queued_for_autoscaler -= 1

    async def status_of_request(self, model_name, request_id="single"):
        headers = {"X-Request-Id": request_id}
        response = await self.client.post("/v1/completions", json={"model": model_name}, headers=headers)
        return response.status_code

    async def start_adapter_requests(self, count):
        """Their ids are "0", "1" and so on."""
        tasks = [asyncio.create_task(self.status_of_request("m:b", str(number))) for number in range(count)]
        await let_tasks_run()
        return tasks


async def test_the_base_is_answered_while_adapters_fill_the_replica_and_the_queue():
    service = Service()
    adapter_requests = await service.start_adapter_requests(8)
    assert await service.status_of_request("m:a") == 429
    assert await asyncio.wait_for(service.status_of_request("m"), 10) == 200
    assert service.queued_for_autoscaler == 4

    service.finish.set()
    assert await asyncio.gather(*adapter_requests) == [200] * 8
    assert [request_id for request_id in service.admitted_ids if request_id != "single"] == list("01234567")
    assert service.queued_for_autoscaler == 0


async def test_the_base_is_answered_in_a_burst_that_comes_just_as_the_adapters_are_known():
    service = Service()
    adapters = service.model.adapters
    snapshot = adapters.snapshot
    adapters.snapshot = None
    service.model.tick()
    adapters.snapshot = snapshot
    await service.start_adapter_requests(8)
    assert service.admitted_ids == list("0123")
    assert await asyncio.wait_for(service.status_of_request("m"), 10) == 200


async def test_the_places_for_the_base_are_bounded_too():
    service = Service()
    await service.start_adapter_requests(8)
    with service.model.queue.admit(for_base=True):
        assert await service.status_of_request("m") == 429


async def test_ingresses_share_the_places_for_adapters():
    service = Service()
    service.model.ingress_replicas = 2
    service.model.tick()
    await service.start_adapter_requests(4)
    assert service.admitted_ids == ["0", "1"]


async def test_a_new_replica_takes_the_requests_that_were_held_back():
    service = Service()
    await service.start_adapter_requests(8)
    set_state(service.model, DeploymentState(info=ONE_ADAPTER_SLOT, target=2, running=2))
    await let_tasks_run()
    assert service.queued_for_autoscaler == 0


async def test_nothing_is_held_back_while_every_adapter_has_a_slot():
    service = Service(replace(ONE_ADAPTER_SLOT, adapter_slots=3))
    await service.start_adapter_requests(8)
    assert service.queued_for_autoscaler == 0


async def test_the_status_and_the_limit_cover_every_ingress():
    service = Service(INFO)
    await service.start_adapter_requests(3)
    service.model.peer_counts = RequestCounts(in_flight=5, retried=2)
    status = (await service.client.get("/status")).json()["models"]["m"]
    assert status["in_flight"] == 8
    assert status["queued"] == 4
    assert status["retried"] == 2
    assert await service.status_of_request("m") == 429
