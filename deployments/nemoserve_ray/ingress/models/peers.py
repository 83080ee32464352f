"""Hear from the other replicas of the ingress, through notes in Ray's key-value store. No request waits for that.

The oldest replica leads. It alone asks Serve's controller for its status, and the request counts reach it along a
tree. The others read its summary. So no replica's work, nor the controller's, grows with ingresses times models.
"""

import asyncio
import json
import time
from collections.abc import Iterable
from typing import NamedTuple

from nemoserve.json_types import JsonObject
from nemoserve_ray import ray_internals
from nemoserve_ray.ingress.models.cluster_report import ClusterReport
from nemoserve_ray.ingress.models.request_counts import RequestCounts
from nemoserve_ray.ingress.models.tallies import NOBODY, CountsByModel, Tally, add_up, children_of
from nemoserve_ray.ingress.routing.prefixes import short_digest
from nemoserve_ray.ingress.teams.quotas import Quotas

_NOTE_LASTS_S = 10  # A replica that has been silent for this long is taken to hold nothing.
_LEAD_LASTS_S = 3  # After this much silence, the next oldest leads.
_REWRITE_EVERY_ROUNDS = 10  # Another replica may have taken this one for gone, and removed its notes.
_REMEMBERED_ROUNDS = 2 * _NOTE_LASTS_S

# Each replica has up to four notes.
_PRESENCE = "ingress"  # Its age and its quotas, which all the others read.
_COUNTS = "counts"  # Its own request counts and those from below it in the tree, which only its parent reads.
_SUMMARY = "summary"  # A leader's sum of those, and the digest of its report.
_REPORT = "report"  # A leader's `ClusterReport`, which is read only when it has changed.


class DatedReport(NamedTuple):
    report: ClusterReport
    made_at: float  # By this process's monotonic clock.


class _Presence(NamedTuple):
    note: JsonObject
    changed_at: float  # By this process's monotonic clock, since the clocks of two nodes may differ.


class Peers:
    """What this ingress replica last heard from the others."""

    def __init__(self, own_id: str) -> None:
        self.ids: set[str] = set()  # Serve's replica ids, kept up to date by the owner. Ours may be among them.
        self.quotas = Quotas(own_id)
        self.leads = True
        self.leaders_report: DatedReport | None = None
        self._own_id = own_id
        self._started = time.time()
        self._round = 0
        self._own_counts_by_round: dict[int, CountsByModel] = {}
        self._presences: dict[str, _Presence] = {}
        self._counts_of_others: CountsByModel = {}
        self._counted_at = 0.0
        self._written_digest = ""
        self._read_digest = ""

    @property
    def live_count(self) -> int:
        """How many of the others have been heard from lately."""
        return len(self._heard_within(_NOTE_LASTS_S))

    def counts_of(self, model: str) -> RequestCounts:
        """The others' counts for one model, added up."""
        is_fresh = time.monotonic() - self._counted_at < _NOTE_LASTS_S
        return self._counts_of_others.get(model, RequestCounts()) if is_fresh else RequestCounts()

    async def exchange(self, own_counts: CountsByModel, own_report: DatedReport | None = None) -> None:
        """Publish this replica's news, and read that of the others. `own_report` is passed on if this one leads."""
        peer_ids = self.ids - {self._own_id}
        if not peer_ids and not self._presences:
            return
        self._round += 1
        self._own_counts_by_round[self._round] = own_counts
        self._own_counts_by_round.pop(self._round - _REMEMBERED_ROUNDS, None)
        presence = {"round": self._round, "started": self._started, "quotas": self.quotas.note()}
        self._presences = await asyncio.to_thread(self._exchange_presences, presence, peer_ids)
        self.quotas.hear({peer: note["quotas"] for peer, note in self._heard_within(_NOTE_LASTS_S).items()})

        order = self._tree_order()
        self.leads = order[0] == self._own_id
        own = Tally({self._own_id: self._round}, own_counts)
        below = await asyncio.to_thread(self._tally_of, children_of(self._own_id, order))
        note = {"own": own._asdict(), "below": (NOBODY if self.leads else below)._asdict()}
        await asyncio.to_thread(self._write, _COUNTS, note)
        if self.leads:
            self._note_counts_of_others(below.counts)
            await asyncio.to_thread(self._write_summary, add_up([own, below]), own_report)
        else:
            await asyncio.to_thread(self._read_summary, order[0])

    def _tree_order(self) -> list[str]:
        """The oldest first. Those that have fallen silent come last, so that no counts have to pass through them."""
        starts = {peer: note["started"] for peer, note in self._heard_within(_LEAD_LASTS_S).items()}
        starts[self._own_id] = self._started
        silent = self._heard_within(_NOTE_LASTS_S).keys() - starts.keys()
        return sorted(starts, key=lambda peer: (starts[peer], peer)) + sorted(silent)

    def _heard_within(self, seconds: float) -> dict[str, JsonObject]:
        oldest = time.monotonic() - seconds
        return {peer: note for peer, (note, changed_at) in self._presences.items() if changed_at > oldest}

    def _exchange_presences(self, own_note: JsonObject, peer_ids: set[str]) -> dict[str, _Presence]:
        self._write(_PRESENCE, own_note)
        for departed in self._presences.keys() - peer_ids:  # One that was killed could not remove its own notes.
            for kind in (_PRESENCE, _COUNTS, _SUMMARY, _REPORT):
                ray_internals.write_note(f"{kind}/{departed}", None)
        presences = {}
        for peer, note in _read_all(_PRESENCE, peer_ids).items():
            earlier = self._presences.get(peer)
            is_unchanged = earlier and earlier.note["round"] == note["round"]
            presences[peer] = earlier if earlier and is_unchanged else _Presence(note, time.monotonic())
        return presences

    def _tally_of(self, children: Iterable[str]) -> Tally:
        notes = _read_all(_COUNTS, children)
        speaking = self._heard_within(_LEAD_LASTS_S)  # Those below a silent one have another parent by now.
        tallies = [note["own"] for note in notes.values()]
        tallies += [note["below"] for peer, note in notes.items() if peer in speaking]
        return add_up(map(Tally.from_json, tallies), except_for=self._own_id)

    def _write_summary(self, everyone: Tally, own_report: DatedReport | None) -> None:
        summary: JsonObject = {"tally": everyone._asdict()}
        if own_report:
            summary["report_digest"] = self._write_report(own_report.report)
            summary["report_age_s"] = time.monotonic() - own_report.made_at
        self._write(_SUMMARY, summary)

    def _write_report(self, report: ClusterReport) -> str:
        document = report.to_json()
        digest = short_digest(json.dumps(document).encode())
        if digest != self._written_digest or self._round % _REWRITE_EVERY_ROUNDS == 0:
            self._write(_REPORT, {"digest": digest, "report": document})
            self._written_digest = digest
        return digest

    def _read_summary(self, leader: str) -> None:
        summary = _read(_SUMMARY, leader)
        if not summary:
            return
        rounds, totals = Tally.from_json(summary["tally"])
        counted = self._own_counts_by_round.get(rounds.get(self._own_id, 0), {})
        self._note_counts_of_others({model: total.without(counted.get(model)) for model, total in totals.items()})
        if "report_digest" not in summary:
            return
        made_at = time.monotonic() - summary["report_age_s"]
        if self.leaders_report and summary["report_digest"] == self._read_digest:
            self.leaders_report = DatedReport(self.leaders_report.report, made_at)
        elif note := _read(_REPORT, leader):
            self.leaders_report = DatedReport(ClusterReport.from_json(note["report"]), made_at)
            self._read_digest = note["digest"]  # It may be later than the summary's.

    def _note_counts_of_others(self, counts: CountsByModel) -> None:
        self._counts_of_others = counts
        self._counted_at = time.monotonic()

    def _write(self, kind: str, note: JsonObject) -> None:
        ray_internals.write_note(f"{kind}/{self._own_id}", note)


def _read_all(kind: str, peers: Iterable[str]) -> dict[str, JsonObject]:
    notes = ray_internals.read_notes([f"{kind}/{peer}" for peer in peers])
    return {key.removeprefix(f"{kind}/"): note for key, note in notes.items()}


def _read(kind: str, peer: str) -> JsonObject:
    return ray_internals.read_note(f"{kind}/{peer}")
