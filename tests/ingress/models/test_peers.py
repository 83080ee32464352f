"""Replicas of the ingress learn each other's news. A dict stands in for Ray's key-value store."""

import json
import time
from collections import Counter
from dataclasses import replace

import pytest

from nemoserve.conversion.version_records import Version, VersionRecord
from nemoserve_ray import ray_internals
from nemoserve_ray.ingress.models import peers
from nemoserve_ray.ingress.models.cluster_report import ClusterReport
from nemoserve_ray.ingress.models.peers import DatedReport, Peers
from nemoserve_ray.ingress.models.phases import ModelStatus, Phase, ReplicaError
from nemoserve_ray.ingress.models.request_counts import RequestCounts
from tests.ingress.helpers import RUNNING

IN_FLIGHT = {"a": 1, "b": 2, "c": 3}
REPORT = ClusterReport("::", "http://x", ["a", "b", "c"], {"m": (RUNNING, ModelStatus(Phase.READY))})


class Notes(dict):
    def __init__(self):
        self.reads = Counter()

    def write(self, key, note):
        self[key] = None if note is None else json.dumps(note)

    def read(self, key):
        self.reads[key] += 1
        return json.loads(self.get(key) or "{}")

    def read_many(self, keys):
        return {key: note for key in keys if (note := self.read(key))}


@pytest.fixture
def notes(monkeypatch):
    notes = Notes()
    monkeypatch.setattr(ray_internals, "write_note", notes.write)
    monkeypatch.setattr(ray_internals, "read_note", notes.read)
    monkeypatch.setattr(ray_internals, "read_notes", notes.read_many)
    monkeypatch.setattr(peers, "_LEAD_LASTS_S", 600)
    monkeypatch.setattr(peers, "_NOTE_LASTS_S", 600)
    return notes


async def exchange(ingresses, report=REPORT, age_s=0):
    for name, ingress in ingresses.items():
        counts = {"m": RequestCounts(in_flight=IN_FLIGHT[name])}
        await ingress.exchange(counts, DatedReport(report, time.monotonic() - age_s))


@pytest.fixture
async def ingresses(notes):
    """Three that have met, of which `a` is the oldest."""
    ingresses = {name: Peers(name) for name in IN_FLIGHT}
    for ingress in ingresses.values():
        ingress.ids = set(IN_FLIGHT)
    for _ in range(2):
        await exchange(ingresses)
    return ingresses


def counts_of_others(ingresses):
    return {name: ingress.counts_of("m").in_flight for name, ingress in ingresses.items()}


async def test_each_knows_the_counts_of_the_others_for_each_model(ingresses):
    assert counts_of_others(ingresses) == {"a": 2 + 3, "b": 1 + 3, "c": 1 + 2}
    assert ingresses["c"].counts_of("another") == RequestCounts()


async def test_an_ingresss_own_older_counts_are_not_taken_for_those_of_others(ingresses):
    await ingresses["c"].exchange({"m": RequestCounts(in_flight=100)})
    assert ingresses["c"].counts_of("m").in_flight == 1 + 2


async def test_only_the_oldest_leads_and_a_follower_reads_no_note_of_another_followers_models(ingresses, notes):
    assert [name for name, ingress in ingresses.items() if ingress.leads] == ["a"]
    notes.reads.clear()
    await exchange({"c": ingresses["c"]})
    assert notes.reads.keys() == {"ingress/a", "ingress/b", "summary/a"}


async def test_a_follower_gets_each_new_report_whole_and_knows_its_age(ingresses):
    record = VersionRecord("layout", [Version("v1", "/run/caf\udce9", 7, [7])], "v1")
    state = replace(RUNNING, fault=ReplicaError("it hung", 5.0), record=record)
    status = ModelStatus(Phase.READY, "", "it hung", {"needed": {"GPU": 1}})
    await exchange(ingresses, replace(REPORT, models={"m": (state, status)}), age_s=100)
    report, made_at = ingresses["c"].leaders_report
    got_state, got_status = report.models["m"]
    assert got_status.phase is Phase.READY
    assert (got_status, got_state.fault.message, got_state.record) == (status, "it hung", record)
    assert got_state.info.placement.needed == {"GPU": 1}
    assert time.monotonic() - made_at >= 100


async def test_an_ingress_that_is_gone_is_forgotten_and_the_next_oldest_leads(ingresses, notes):
    del ingresses["a"]
    for ingress in ingresses.values():
        ingress.ids = {"b", "c"}
    await exchange(ingresses)
    assert [name for name, ingress in ingresses.items() if ingress.leads] == ["b"]
    assert counts_of_others(ingresses) == {"b": 3, "c": 2}
    assert not any(note for key, note in notes.items() if key.endswith("/a"))


async def test_a_silent_leader_is_replaced_and_then_counts_for_nothing(ingresses, monkeypatch):
    monkeypatch.setattr(peers, "_LEAD_LASTS_S", -1)
    await exchange({"b": ingresses["b"]})
    assert ingresses["b"].leads
    monkeypatch.setattr(peers, "_NOTE_LASTS_S", -1)
    assert ingresses["b"].counts_of("m") == RequestCounts()


async def test_in_a_fleet_each_reads_the_counts_of_a_few_and_all_know_the_sum(notes):
    fleet = {f"{number:03}": Peers(f"{number:03}") for number in range(40)}

    async def run_rounds():
        """Returns the most notes of counts that one ingress read in a round, and all the sums that were seen."""
        most_read, sums = 0, set()
        for ingress in list(fleet.values()) * 5:
            notes.reads.clear()
            ingress.ids = set(fleet)
            await ingress.exchange({"m": RequestCounts(in_flight=1)})
            most_read = max(most_read, sum(key.startswith("counts/") for key in notes.reads))
            sums.add(ingress.counts_of("m").in_flight)
        return most_read, sums

    most_read, _ = await run_rounds()
    assert most_read == 16
    assert set(counts_of_others(fleet).values()) == {39}

    del fleet["001"]  # It had children.
    _, sums = await run_rounds()
    assert max(sums) <= 39, "an ingress was counted twice while the tree changed"
    assert set(counts_of_others(fleet).values()) == {38}
