"""The account of one client's request, from its key to its line in the log."""

import time
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from starlette.requests import Request

from nemoserve_ray.ingress.responses import MAX_NAME_SHOWN
from nemoserve_ray.ingress.teams.caller import Caller
from nemoserve_ray.ingress.teams.quotas import KeyQuota
from nemoserve_ray.ingress.teams.request_log import request_log

if TYPE_CHECKING:
    from nemoserve_ray.ingress.models.names import Addressee

CLIENT_LEFT = 499  # The status that such a request is recorded with, as in nginx.
SCOPE_KEY = "nemoserve.ticket"


@dataclass
class Ticket:
    request_id: str
    route: str
    caller: Caller | None = None  # None until its key has been accepted.
    quota: KeyQuota | None = None
    status: int = CLIENT_LEFT
    addressee: "Addressee | None" = None
    version: str | None = None
    prompt_tokens: int = 0
    output_tokens: int = 0
    first_token_s: float | None = None
    arrived_at: float = field(default_factory=time.monotonic)
    _expected_tokens: int | None = None  # Set once the request counts against its key's limits.

    def admit(self, addressee: "Addressee", expected_tokens: int) -> None:
        """Raises a 429 if the key is past a limit. Until its tokens are known, it counts as `expected_tokens`."""
        self.addressee = addressee
        if self.quota and self.caller and self.caller.rights:
            self.quota.admit(self.caller.rights, expected_tokens)
            self._expected_tokens = expected_tokens

    def add_tokens(self, prompt: int, output: int) -> None:
        self.prompt_tokens += prompt
        self.output_tokens += output
        if self.quota and self._expected_tokens is not None:
            expected_among_them = min(prompt + output, self._expected_tokens)
            self._expected_tokens -= expected_among_them
            self.quota.charge(prompt + output, expected_among_them)

    def limit_headers(self) -> dict[str, str]:
        if self._expected_tokens is None or not (self.quota and self.caller and self.caller.rights):
            return {}
        return self.quota.headers(self.caller.rights)

    def close(self) -> None:
        if self.quota and self._expected_tokens is not None:
            self.quota.release(self._expected_tokens)
        if self.addressee and self.caller:
            metrics = self.addressee.model.metrics
            metrics.count_usage(self.caller.name, self.status, self.prompt_tokens, self.output_tokens)
        request_log.add(self._line())

    def _line(self) -> dict[str, object]:
        return {
            "time": datetime.now(UTC),
            "id": self.request_id,
            "key": self.caller and self.caller.name,
            "route": self.route[:MAX_NAME_SHOWN],
            "model": self.addressee and self.addressee.name[:MAX_NAME_SHOWN],
            "alias": self.addressee and self.addressee.alias,
            "version": self.version,
            "status": self.status,
            "prompt_tokens": self.prompt_tokens,
            "output_tokens": self.output_tokens,
            "first_token_s": self.first_token_s and round(self.first_token_s, 4),
            "duration_s": round(time.monotonic() - self.arrived_at, 4),
        }


def ticket_of(request: Request) -> Ticket:
    ticket: Ticket = request.scope[SCOPE_KEY]
    return ticket


def caller_of(request: Request) -> Caller:
    caller = ticket_of(request).caller
    assert caller is not None, "only a probe gets to its route without a key"
    return caller
