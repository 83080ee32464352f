"""The other replicas of the ingress. They swap their tallies through notes, off the request path."""

import asyncio
import time
from collections.abc import Mapping
from typing import Any

from nemoserve_ray import ray_internals
from nemoserve_ray.ingress.models.request_counts import Tally, sum_of

_NOTE_LASTS_S = 10  # A replica that has been silent for this long is taken to hold nothing.


class Peers:
    def __init__(self, own_id: str) -> None:
        self.ids: set[str] = set()  # Serve's, kept up to date by the owner. It may hold this replica's own.
        self._own_id = own_id
        self._notes: dict[str, dict[str, Any]] = {}

    @property
    def heard(self) -> int:
        return len(self._fresh_notes())

    def tally_of(self, model: str) -> Tally:
        return sum_of(Tally(*note["tallies"].get(model, ())) for note in self._fresh_notes())

    async def swap(self, own: Mapping[str, Tally]) -> None:
        others = self.ids - {self._own_id}
        if others or self._notes:
            self._notes = await asyncio.to_thread(self._write_and_read, own, others)

    def _write_and_read(self, own: Mapping[str, Tally], others: set[str]) -> dict[str, dict[str, Any]]:
        ray_internals.write_note(_key(self._own_id), {"time": time.time(), "tallies": own})
        for gone in self._notes.keys() - others:  # One that was killed could not remove its own.
            ray_internals.write_note(_key(gone), None)
        return {other: ray_internals.read_note(_key(other)) for other in others}

    def _fresh_notes(self) -> list[dict[str, Any]]:
        oldest = time.time() - _NOTE_LASTS_S
        return [note for note in self._notes.values() if note.get("time", 0) > oldest]


def _key(replica_id: str) -> str:
    return f"ingress/{replica_id}"
