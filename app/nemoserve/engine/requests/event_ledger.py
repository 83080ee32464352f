"""Keep track of a stream's events, so that another replica can go on with the same stream.

That replica runs vLLM's handler over the earlier tokens again, which brings every parser back to where it was. It drops
the events that the client has had. The handler makes up new ids and timestamps on the way, so in the remaining events
each is replaced by the one that came in the same place the first time.
"""

import re

from nemoserve.protocol.calls import Resumption

# Within a JSON string the quotes would be escaped, so this matches no text of the model's.
_ID = re.compile(rb'(?P<key>"(?:id|item_id|call_id|created|created_at)":)(?P<value>"[^"\\]*"|\d+)')


class EventLedger:
    def __init__(self, resumption: Resumption | None) -> None:
        self.events_to_drop = resumption.events if resumption else 0
        self._earlier_ids = iter(resumption.ids if resumption else ())
        self._known_ids = set(resumption.ids if resumption else ())
        self._replacements: dict[bytes, bytes] = {}

    def drop(self, event: bytes) -> None:
        self.events_to_drop -= count_events(event)
        for match in _ID.finditer(event):
            if match["value"] not in self._replacements:
                self._replacements[match["value"]] = next(self._earlier_ids, match["value"])

    def with_earlier_ids(self, events: bytes) -> bytes:
        if not self._replacements:
            return events
        return _ID.sub(lambda match: match["key"] + self._replacements.get(match["value"], match["value"]), events)

    def new_ids_in(self, events: bytes) -> list[bytes]:
        found = dict.fromkeys(value for _, value in _ID.findall(events))
        new_ids = [value for value in found if value not in self._known_ids]
        self._known_ids.update(new_ids)
        return new_ids

    @property
    def knows_an_id(self) -> bool:
        return bool(self._known_ids)


def count_events(events: bytes) -> int:
    """A comment that keeps the connection alive is none."""
    return events.count(b"\ndata: ") + events.startswith(b"data: ")
