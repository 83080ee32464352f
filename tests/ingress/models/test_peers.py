"""Replicas of the ingress learn each other's request counts. A dict stands in for Ray's key-value store."""

import pytest

from nemoserve_ray import ray_internals
from nemoserve_ray.ingress.models import peers
from nemoserve_ray.ingress.models.peers import Peers
from nemoserve_ray.ingress.models.request_counts import RequestCounts


@pytest.fixture
def notes(monkeypatch):
    notes = {}
    monkeypatch.setattr(ray_internals, "write_note", notes.__setitem__)
    monkeypatch.setattr(ray_internals, "read_note", lambda key: notes.get(key) or {})
    return notes


@pytest.fixture
async def ingress_c(notes):
    """The last of three ingresses to report. `a` holds one request for the model `m`, `b` two, and `c` three."""
    for name, in_flight in {"a": 1, "b": 2, "c": 3}.items():
        ingress = Peers(name)
        ingress.ids = {"a", "b", "c"}
        await ingress.exchange({"m": RequestCounts(in_flight=in_flight)})
    return ingress


async def test_an_ingress_adds_up_the_counts_of_the_others_for_each_model(ingress_c):
    assert ingress_c.counts_of("m").in_flight == 1 + 2
    assert ingress_c.counts_of("another") == RequestCounts()


async def test_an_ingress_that_is_gone_is_forgotten_and_its_note_removed(ingress_c, notes):
    ingress_c.ids = {"b", "c"}
    await ingress_c.exchange({})
    assert ingress_c.counts_of("m").in_flight == 2
    assert notes["ingress/a"] is None


async def test_an_ingress_that_has_long_been_silent_counts_for_nothing(ingress_c, monkeypatch):
    monkeypatch.setattr(peers, "_NOTE_LASTS_S", -1)
    assert ingress_c.counts_of("m") == RequestCounts()
