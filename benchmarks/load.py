"""A streaming client that is light enough to share two cores with the servers that it times."""

import asyncio
import itertools
import time
from collections.abc import Iterable
from typing import NamedTuple

import aiohttp
import orjson

from nemoserve.json_types import JsonObject

API_KEY = "benchmark"
_TAIL_BYTES = 600  # The end of an answer that is this long holds the count of its tokens.


class Stream(NamedTuple):
    """One streamed answer, and when its parts came."""

    first_token_s: float
    arrivals: list[float]  # Of each read from the first token on.
    tokens: int
    body: bytes

    @property
    def per_token_s(self) -> float:
        return (self.arrivals[-1] - self.arrivals[0]) / (self.tokens - 1)

    @property
    def pauses_s(self) -> list[float]:
        return [later - earlier for earlier, later in itertools.pairwise(self.arrivals)]

    @property
    def text(self) -> str:
        events = self.body.split(b"data: ")[1:-1]  # The last is the end mark.
        choices = [choice for event in events for choice in orjson.loads(event)["choices"]]
        return "".join(map(_text_of_choice, choices))


class LoadResult(NamedTuple):
    seconds: float  # For all the requests together.
    streams: list[Stream]  # In the order in which they ended.


def _text_of_choice(choice: JsonObject) -> str:
    text: str | None = choice["text"] if "text" in choice else choice["delta"].get("content")
    return text or ""


def session(base_url: str | None = None, key: str = API_KEY) -> aiohttp.ClientSession:
    """A client that sends the API key, and opens as many connections as it is asked for."""
    return aiohttp.ClientSession(
        base_url,
        headers={"Authorization": f"Bearer {key}", "Content-Type": "application/json"},
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(900),
    )


async def stream(http: aiohttp.ClientSession, url: str, body: JsonObject, tokens: int) -> Stream:
    """Exactly `tokens` tokens, by the server's own count, or the benchmark ends."""
    fixed = {"max_tokens": tokens, "ignore_eos": True, "temperature": 0, "stream": True}
    data = orjson.dumps(body | fixed | {"stream_options": {"include_usage": True}})
    pieces = []
    arrivals: list[float] = []
    start = time.perf_counter()
    async with http.post(url, data=data) as response:
        async for piece in response.content.iter_any():
            pieces.append(piece)
            if arrivals or _holds_a_token(piece):
                arrivals.append(time.perf_counter())
    answer = b"".join(pieces)
    tail = answer[-_TAIL_BYTES:]
    is_complete = tail.endswith(b"data: [DONE]\n\n")
    has_every_token = b'"completion_tokens":%d' % tokens in tail
    if not (is_complete and has_every_token):
        raise SystemExit(f"A request failed with {response.status}: {tail!r}")
    return Stream(arrivals[0] - start, arrivals, tokens, answer)


def _holds_a_token(piece: bytes) -> bool:
    """A chat opens with an event that has a role and no token."""
    return piece.count(b"data: ") > piece.count(b'"role"')


def closed_loop(url: str, bodies: Iterable[JsonObject], tokens: int, clients: int) -> LoadResult:
    """Each client sends the next body once it has its answer."""
    waiting = iter(bodies)
    streams = []

    async def one_client(http: aiohttp.ClientSession) -> None:
        for body in waiting:
            streams.append(await stream(http, url, body, tokens))

    async def all_clients() -> LoadResult:
        async with session() as http:
            start = time.perf_counter()
            await asyncio.gather(*(one_client(http) for _ in range(clients)))
            return LoadResult(time.perf_counter() - start, streams)

    return asyncio.run(all_clients())
