"""A key's limits, its turns at a full model, and the record of its use."""

import asyncio
import json
import random
from contextlib import suppress
from types import SimpleNamespace

import pytest

from nemoserve.engine.requests.tenants import Turns, cache_salt_for
from nemoserve.keys import KeyRights
from nemoserve.protocol.calls import Tenant
from nemoserve_ray.ingress.responses import ApiError
from nemoserve_ray.ingress.teams import allowance, ticket
from nemoserve_ray.ingress.teams.quotas import Quotas
from nemoserve_ray.ingress.teams.request_log import RequestLog
from tests.ingress.helpers import client_of, complete, counting_replica, json_frame, let_tasks_run, served_model
from tests.ingress.routing.test_relay import LostReplicas


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1000.0)
    monkeypatch.setattr(allowance, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def client_with_key(name, model):
    client = client_of(model)
    client.headers["x-api-key"] = f"sk-{name}"
    return client


@pytest.mark.parametrize(
    ("limit", "kind"), [({"requests_per_minute": 2}, "requests"), ({"tokens_per_minute": 16}, "tokens")]
)
async def test_past_a_limit_a_key_gets_429_until_the_time_that_it_is_told(write_keys, clock, limit, kind):
    write_keys(team=limit, other=limit)
    client = client_with_key("team", served_model(counting_replica()))
    assert (await complete(client)).headers[f"x-ratelimit-limit-{kind}"] == str(*limit.values())
    clock.now += 20
    assert (await complete(client)).status_code == 200
    refusal = await complete(client)
    assert refusal.status_code == 429
    assert (refusal.headers["retry-after"], refusal.headers[f"x-ratelimit-remaining-{kind}"]) == ("40", "0")
    assert (await client.post("/v2/models/m/generate", json={"text_input": "a"})).status_code == 429
    as_other = await client.post("/v1/completions", json={"model": "m"}, headers={"x-api-key": "sk-other"})
    assert as_other.status_code == 200
    clock.now += 40
    assert (await complete(client)).status_code == 200


class HeldReplica:
    """It notes whose calls come, and answers one each time that it is let."""

    def __init__(self):
        self.tenants = []
        self.may_answer = asyncio.Semaphore(0)

    async def __call__(self, call):
        self.tenants.append(call.tenant.name)
        await self.may_answer.acquire()
        yield json_frame()


async def test_a_key_has_only_so_many_requests_at_once(write_keys):
    write_keys(team={"max_concurrent": 2})
    replica = HeldReplica()
    client = client_with_key("team", served_model(replica))
    requests = [asyncio.create_task(complete(client)) for _ in range(2)]
    await let_tasks_run()
    assert (await complete(client)).status_code == 429
    requests.pop().cancel()
    await let_tasks_run()
    replica.may_answer.release(), replica.may_answer.release()
    assert (await complete(client)).status_code == 200
    await requests[0]


async def test_a_flood_that_fills_the_queue_neither_shuts_out_nor_holds_back_another_key(write_keys):
    write_keys(flood={}, light={})
    replica = HeldReplica()
    model = served_model(replica)  # It runs four requests, and queues four.
    requests = [asyncio.create_task(complete(client_with_key("flood", model))) for _ in range(9)]
    await let_tasks_run()
    requests.append(asyncio.create_task(complete(client_with_key("light", model))))
    for _ in range(9):
        await let_tasks_run()
        replica.may_answer.release()
    statuses = [response.status_code for response in await asyncio.gather(*requests)]
    assert statuses == [200] * 8 + [429, 200]
    assert replica.tenants.index("light") == 5


async def test_a_key_cannot_jump_the_queue(write_keys):
    write_keys(team={}, urgent={"min_priority": -5})
    model = served_model(counting_replica())
    assert (await complete(client_with_key("team", model), priority=-1_000_000)).status_code == 403
    assert (await complete(client_with_key("urgent", model), priority=-5)).status_code == 200


def test_in_the_engine_priority_comes_first_and_then_tenants_take_turns():
    turns, flood, light = Turns(), Tenant("flood", min_priority=0), Tenant("light")
    asked = [(flood, -9), (flood, 0), (flood, 0), (light, 0), (light, 1), (light, -1)]
    priorities = [turns.engine_priority(tenant, priority) for tenant, priority in asked]
    assert sorted(range(6), key=priorities.__getitem__) == [5, 0, 3, 1, 2, 4]


def test_no_salt_of_a_clients_reaches_another_tenants_cache():
    own = cache_salt_for(Tenant("a", has_own_cache=True), None)
    others = (Tenant("b", has_own_cache=True), Tenant("(api-key)"))
    assert own not in [cache_salt_for(other, salt) for other in others for salt in (None, "a", own)]


@pytest.mark.parametrize("weights", [(1, 1, 1), (1, 0, 0), (8, 1, 1, 0, 0, 0, 0, 0)])
@pytest.mark.parametrize("flood_per_second", [20, 700])
def test_several_ingresses_together_keep_a_limit_to_a_tenth_in_any_minute(clock, weights, flood_per_second):
    """Each hears of the others at its own moment, once a second."""
    rng, rights = random.Random(0), KeyRights(name="team", requests_per_minute=600)
    ingresses = {str(number): Quotas(str(number)) for number in range(len(weights))}
    notes = {name: {} for name in ingresses}
    admitted = []
    for _ in range(3 * 60):
        for name, quotas in ingresses.items():
            notes[name] = json.loads(json.dumps(quotas.note()))
            quotas.hear({peer: note for peer, note in notes.items() if peer != name})
        admitted.append(0)
        for quotas in rng.choices(list(ingresses.values()), weights, k=flood_per_second):
            with suppress(ApiError):
                quotas.of(rights).admit(rights, 0)
                admitted[-1] += 1
        clock.now += 1
    assert max(sum(admitted[start : start + 60]) for start in range(120)) <= 660
    assert sum(admitted) >= 3 * 540


async def test_a_resumed_stream_is_one_line_in_the_log_with_each_token_once(write_keys, tmp_path, monkeypatch):
    request_log = RequestLog()
    request_log.open(tmp_path / "requests.jsonl")
    monkeypatch.setattr(ticket, "request_log", request_log)
    write_keys(team={})
    replicas = LostReplicas(tmp_path / "gate", losses=1)
    client = client_with_key("team", served_model(replicas.call_replica))
    await complete(client, prompt="a secret", stream=True, user=str(replicas.gate))
    await client.post("/v1/completions", json={"model": "m"}, headers={"x-api-key": "sk-wrong"})
    await request_log.write()
    lines = (tmp_path / "requests.jsonl").read_text().splitlines()
    resumed, refused = map(json.loads, lines)
    expected = {"key": "team", "model": "m", "status": 200, "prompt_tokens": len("a secret"), "output_tokens": 8}
    assert expected.items() <= resumed.items()
    assert 0 < resumed["first_token_s"] <= resumed["duration_s"]
    assert (refused["key"], refused["status"]) == (None, 401)
    assert not any(word in "".join(lines) for word in ("secret", "sk-"))
