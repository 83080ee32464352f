"""Share request counts with the other replicas of the ingress, so that limits hold for the service as a whole.

Each replica writes a note to Ray's key-value store, and reads those of the others. No request waits for that.
"""

import asyncio
import time
from collections.abc import Mapping
from typing import NamedTuple

from nemoserve.json_types import JsonObject
from nemoserve_ray import ray_internals
from nemoserve_ray.ingress.models.request_counts import RequestCounts, sum_counts
from nemoserve_ray.ingress.teams.quotas import Quotas

_NOTE_LASTS_S = 10  # A replica that has been silent for this long is taken to hold nothing.


class _PeerNote(NamedTuple):
    written_at: float  # 0 if the peer has written none.
    counts: dict[str, RequestCounts]  # By model.
    quotas: JsonObject  # As `Quotas` writes them.


class Peers:
    """What this ingress replica last heard from the others."""

    def __init__(self, own_id: str) -> None:
        self.ids: set[str] = set()  # Serve's replica ids, kept up to date by the owner. Ours may be among them.
        self.quotas = Quotas(own_id)
        self._own_id = own_id
        self._notes: dict[str, _PeerNote] = {}

    @property
    def live_count(self) -> int:
        """How many of the others have been heard from lately."""
        return len(self._fresh_notes())

    def counts_of(self, model: str) -> RequestCounts:
        """The others' counts for one model, added up."""
        return sum_counts(note.counts.get(model, RequestCounts()) for note in self._fresh_notes())

    async def exchange(self, own_counts: Mapping[str, RequestCounts]) -> None:
        """Publish this replica's counts for each model, and read those of the others."""
        peer_ids = self.ids - {self._own_id}
        if peer_ids or self._notes:
            own_note = {"time": time.time(), "tallies": own_counts, "quotas": self.quotas.note()}
            self._notes = await asyncio.to_thread(self._write_and_read, own_note, peer_ids)
            oldest = time.time() - _NOTE_LASTS_S
            self.quotas.hear({peer: note.quotas for peer, note in self._notes.items() if note.written_at > oldest})

    def _write_and_read(self, own_note: Mapping[str, object], peer_ids: set[str]) -> dict[str, _PeerNote]:
        ray_internals.write_note(_note_key(self._own_id), own_note)
        for departed_id in self._notes.keys() - peer_ids:  # One that was killed could not remove its own note.
            ray_internals.write_note(_note_key(departed_id), None)
        return {peer_id: _read_peer_note(peer_id) for peer_id in peer_ids}

    def _fresh_notes(self) -> list[_PeerNote]:
        oldest = time.time() - _NOTE_LASTS_S
        return [note for note in self._notes.values() if note.written_at > oldest]


def _read_peer_note(peer_id: str) -> _PeerNote:
    note = ray_internals.read_note(_note_key(peer_id))
    counts = {model: RequestCounts(*fields) for model, fields in note.get("tallies", {}).items()}
    return _PeerNote(note.get("time", 0), counts, note.get("quotas", {}))


def _note_key(replica_id: str) -> str:
    return f"ingress/{replica_id}"
