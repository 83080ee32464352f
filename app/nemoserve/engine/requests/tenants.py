"""Keep the tenants of one engine apart: in its prefix cache, and in its queue."""

from nemoserve.protocol.calls import Tenant

_TURN_BITS = 32
_MOST_PRIORITY = 2**31 - 1


def cache_salt_for(tenant: Tenant, client_salt: str | None) -> str | None:
    """A client's own salt goes after the tenant's name, which has no colon. So none can give another tenant's."""
    owner = tenant.name if tenant.has_own_cache else ""
    return f"{owner}:{client_salt or ''}" if owner or client_salt else None


class Turns:
    """Orders the requests that wait in the engine: by priority, then tenant by tenant in turn, then as they came.

    A tenant's next request gets the turn after its last, or after the latest that has been served if that is later.
    """

    def __init__(self) -> None:
        self._last_turns: dict[str, int] = {}
        self._served_turn = 0

    def engine_priority(self, tenant: Tenant, priority: int) -> int:
        turn = max(self._served_turn, self._last_turns.get(tenant.name, 0)) + 1
        self._last_turns[tenant.name] = turn
        lowest = -_MOST_PRIORITY if tenant.min_priority is None else tenant.min_priority
        return (min(max(priority, lowest), _MOST_PRIORITY) << _TURN_BITS) + turn

    def note_served(self, engine_priority: int) -> None:
        self._served_turn = max(self._served_turn, engine_priority % 2**_TURN_BITS)
