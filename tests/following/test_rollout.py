"""The order in which replicas swap, and what the record keeps meanwhile."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nemoserve.conversion.version_records import Version, VersionRecord
from nemoserve.errors import RefusedError
from nemoserve.following import history
from nemoserve.following.rollout import ANY_NEW_REPLICA, ReplicaReport, Rollout, SwapOrder


def version(step, error=None):
    return Version(str(step), f"/run/{step}", step, [step], model=None if error else f"model-{step}", error=error)


class Service:
    """Replicas that do as they are told, when a test lets them."""

    def __init__(self, replicas="ab"):
        first = version(0)
        first.is_proven = True
        self.record = VersionRecord("layout", [first], serving="0")
        self.reports = dict.fromkeys(replicas, ReplicaReport("0"))
        self.rollout = Rollout()

    def order(self, needed=()):
        self.rollout.advance(self.record, dict(self.reports), needed)
        return self.rollout.order

    def settle(self):
        while order := self.order():
            self.reports[order.replica] = ReplicaReport(order.version)

    def states(self):
        return {entry["version"]: entry["state"] for entry in history.listing(self.record)}


def test_one_replica_swaps_at_a_time_and_new_ones_start_on_what_has_passed_the_probe():
    service = Service()
    history.add(service.record, version(1))
    assert service.order() == SwapOrder("a", "1")
    service.reports["a"] = ReplicaReport("0", loading="1")
    history.add(service.record, version(2))
    assert service.order().replica == "a"
    assert service.record.start_version.id == "0"
    service.reports["a"] = ReplicaReport("2")
    assert service.order() == SwapOrder("b", "2")
    assert service.record.start_version.id == "2"
    assert service.states() == {"0": "serving", "1": "ready", "2": "rolling_out"}
    service.settle()
    assert service.states() == {"0": "ready", "1": "ready", "2": "serving"}


def test_a_failed_swap_stops_the_rollout_and_a_pin_tries_it_again():
    service = Service()
    history.add(service.record, version(1))
    service.reports["a"] = ReplicaReport("1")
    service.order()
    history.refuse(service.record, "1", "It failed.", may_be_tried_again=True)
    assert service.order() == SwapOrder("a", "0")
    history.drop_old_versions(service.record, keep=1, in_use=())
    history.pin(service.record, "1")
    service.settle()
    assert service.states()["1"] == "serving"


def test_the_second_replica_that_is_lost_while_loading_stops_the_rollout():
    service = Service("abc")
    history.add(service.record, version(1))
    for replica, state in [("a", "rolling_out"), ("b", "refused")]:
        service.reports[replica] = ReplicaReport("0", loading="1")
        service.order()
        del service.reports[replica]
        service.order()
        assert service.states()["1"] == state


def test_a_replica_goes_back_for_lost_streams_and_stays_while_they_ask():
    service = Service("a")
    history.add(service.record, version(1))
    service.settle()
    assert service.order(needed=["0"]) == SwapOrder("a", "0")
    service.reports["a"] = ReplicaReport("0")
    assert service.order(needed=["0"]) is None
    assert service.order() == SwapOrder("a", "1")


def test_with_no_replica_the_next_one_to_start_tries_the_new_version():
    service = Service("")
    history.add(service.record, version(1))
    assert service.order() == SwapOrder(ANY_NEW_REPLICA, "1")
    assert service.record.start_version.id == "0"


def test_a_rollback_takes_only_a_version_that_has_been_served():
    service = Service()
    with pytest.raises(RefusedError, match="No version before 0"):
        history.roll_back(service.record)
    for later in (version(1), version(2, error="NaN"), version(3)):
        history.add(service.record, later)
    service.settle()
    history.roll_back(service.record)
    assert service.record.pinned == "0"


@given(st.lists(st.sampled_from(["save", "bad save", "swap", "fail", "roll back", "unpin"])), st.integers(1, 3))
def test_whatever_happens_the_cache_is_bounded_and_keeps_what_is_needed(events, keep):
    service = Service()
    record = service.record
    for step, event in enumerate(events, start=1):
        order = service.order()
        if event.endswith("save"):
            history.add(record, version(step, error="NaN" if event == "bad save" else None))
        elif event == "swap" and order:
            service.reports[order.replica] = ReplicaReport(order.version)
        elif event == "fail" and order:
            history.refuse(record, order.version, "It failed.", may_be_tried_again=step % 2 == 0)
        elif event == "unpin":
            history.unpin(record)
        earlier = [old for old in record.versions if old.step < record.start_version.step]
        fallbacks = [old for old in earlier if old.is_proven and not old.error]
        if event == "roll back" and fallbacks:
            history.roll_back(record)
            fallbacks = []
        history.drop_old_versions(record, keep, {report.version for report in service.reports.values()})

        assert list(service.states().values()).count("serving") == 1
        assert all(record[needed].model for needed in (record.serving, record.target, record.pinned) if needed)
        assert all(old.model for old in fallbacks[-1:])
        assert sum(kept.model is not None for kept in record.versions) <= keep + 4 + len(service.reports)
    service.settle()
    assert set(service.reports.values()) == {ReplicaReport(record.pinned or record.serving)}
