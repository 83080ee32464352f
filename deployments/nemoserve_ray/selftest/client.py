"""An HTTP client of the ingress. It takes no proxy from the environment, and hangs up when its caller leaves."""

import json
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPResponse

from nemoserve.json_types import JsonObject
from nemoserve_ray.selftest.steps import ANSWER_LIMIT_S, CheckFailedError

COMPLETIONS = "/v1/completions"


@dataclass(frozen=True)
class Client:
    port: int
    key: str

    def ask(self, path: str, body: JsonObject | None = None) -> JsonObject:
        with self.open(path, body) as response:
            return dict(json.load(response))

    @contextmanager
    def open(
        self, path: str, body: JsonObject | None, request_id: str | None = None, limit_s: float = ANSWER_LIMIT_S
    ) -> Iterator[HTTPResponse]:
        headers = {"Authorization": f"Bearer {self.key}", "Content-Type": "application/json"}
        if request_id:
            headers["X-Request-Id"] = request_id
        try:
            with closing(HTTPConnection("127.0.0.1", self.port, timeout=limit_s)) as connection:
                connection.request("POST" if body else "GET", path, json.dumps(body) if body else None, headers)
                with connection.getresponse() as response:
                    if response.status != 200:
                        cause = response.read().decode(errors="replace")
                        raise CheckFailedError(f"{path} answered {response.status}: {cause}")
                    yield response
        except TimeoutError:
            raise CheckFailedError(f"{path} was silent for {limit_s} s.") from None


def events_of(response: HTTPResponse) -> Iterator[JsonObject]:
    """Raises unless the stream ends with its end mark."""
    for line in response:
        data = line.removeprefix(b"data:").strip()
        if data == b"[DONE]":
            return
        if data:
            event = json.loads(data)
            if "error" in event:
                raise CheckFailedError(f"The stream ended with an error: {event['error']['message']}")
            yield event
    raise CheckFailedError("The stream broke off before its end mark.")


def text_of(events: list[JsonObject]) -> str:
    return "".join(choice["text"] for event in events for choice in event["choices"])
