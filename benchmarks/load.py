"""A streaming client that is light enough to share two cores with the servers that it times."""

import asyncio
import itertools
import statistics
import time
from typing import NamedTuple

import aiohttp
import orjson

KEY = "benchmark"


class Stream(NamedTuple):
    first_token_s: float
    arrivals: list[float]  # Of each read from the first token on.
    tokens: int
    body: bytes

    @property
    def per_token_s(self):
        return (self.arrivals[-1] - self.arrivals[0]) / (self.tokens - 1)

    @property
    def pauses_s(self):
        return [later - earlier for earlier, later in itertools.pairwise(self.arrivals)]

    @property
    def text(self):
        choices = (each for event in self.body.split(b"data: ")[1:-1] for each in orjson.loads(event)["choices"])
        return "".join(each["text"] if "text" in each else each["delta"].get("content") or "" for each in choices)


def session(**options):
    headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
    options = {"connector": aiohttp.TCPConnector(limit=0), "timeout": aiohttp.ClientTimeout(900)} | options
    return aiohttp.ClientSession(headers=headers, **options)


async def stream(client, url, body, tokens):
    """Exactly `tokens` tokens, by the server's own count, or the benchmark ends."""
    fixed = {"max_tokens": tokens, "ignore_eos": True, "temperature": 0, "stream": True}
    data = orjson.dumps(body | fixed | {"stream_options": {"include_usage": True}})
    pieces, arrivals, start = [], [], time.perf_counter()
    async with client.post(url, data=data) as response:
        async for piece in response.content.iter_any():
            pieces.append(piece)
            if arrivals or piece.count(b"data: ") > piece.count(b'"role"'):  # A chat opens with no token.
                arrivals.append(time.perf_counter())
    answer = b"".join(pieces)
    if not answer.endswith(b"data: [DONE]\n\n") or b'"completion_tokens":%d' % tokens not in answer[-600:]:
        raise SystemExit(f"A request failed with {response.status}: {answer[-600:]}")
    return Stream(arrivals[0] - start, arrivals, tokens, answer)


async def closed_loop(url, bodies, tokens, clients):
    """Each client sends the next body once it has its answer. Returns the seconds that all took, and the streams."""
    waiting, streams = iter(bodies), []

    async def one_client(client):
        for body in waiting:
            streams.append(await stream(client, url, body, tokens))

    async with session() as client:
        start = time.perf_counter()
        await asyncio.gather(*(one_client(client) for _ in range(clients)))
        return time.perf_counter() - start, streams


def p99(values):
    return statistics.quantiles(values, n=100, method="inclusive")[-1]


def spread(values, form=".2f"):
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def print_heading(*columns):
    print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")


def print_row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
