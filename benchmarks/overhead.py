"""Where the servers' differences come from: delay to the first token, and CPU at rest and for each request."""

import contextlib
import random
import re
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator

import psutil

from benchmarks.load import closed_loop
from benchmarks.processes import cpu_seconds, with_descendants
from benchmarks.rounds import alternating
from benchmarks.servers import NEMOSERVE, ROUTER, VLLM, Load, Urls
from benchmarks.tables import heading, row
from benchmarks.workloads import words

PARTS = {  # A process belongs to the first of these that its command line matches.
    "Engine": "VLLM::",
    "vLLM's app": "api_server|:m:Replica",
    "Ingress": ":Ingress",
    "HAProxy or the router": "bin/haproxy|vllm.*router",
    "Client": "benchmarks",
    "The rest of Ray": "",
}


def added_to_first_token(urls: Urls, rounds: int = 60) -> str:
    """Single requests in turns, since the machine's speed drifts by more than the difference."""
    rng = random.Random(1)
    added_ms: dict[str, list[float]] = {ROUTER: [], NEMOSERVE: []}
    for round_index in range(rounds):
        body = {"model": "m", "prompt": words(rng, 2)}
        first_token_s = {}
        for server in alternating(sorted(urls), round_index):
            _opens_connection, timed = closed_loop(urls[server], [body, body], tokens=2, clients=1).streams
            first_token_s[server] = timed.first_token_s
        for server, delays_ms in added_ms.items():
            delays_ms.append((first_token_s[server] - first_token_s[VLLM]) * 1e3)
    return "; ".join(f"{server} {_median_and_quartiles(delays_ms)}" for server, delays_ms in added_ms.items())


def _median_and_quartiles(values_ms: list[float]) -> str:
    lower, median, upper = statistics.quantiles(values_ms)
    return f"{median:.1f} ms (quartiles {lower:.1f} to {upper:.1f})"


def cpu_percent_at_rest() -> float:
    psutil.cpu_percent()  # The next call reports on the time since this one.
    time.sleep(3)
    return float(psutil.cpu_percent())


def cpu_per_request(urls: Urls, load: Load, rounds: int) -> Iterator[str]:
    """Lines of a table: the milliseconds of CPU that a request costs in each part."""
    rng = random.Random(2)
    used_s: dict[str, dict[str, float]] = {server: defaultdict(float) for server in urls}
    for round_index in range(rounds):
        bodies = load.bodies(rng)
        for server in alternating(urls, round_index):
            before_s = _cpu_seconds_by_part()
            used_s[server]["Wall"] += closed_loop(urls[server], bodies, load.tokens, load.clients).seconds
            after_s = _cpu_seconds_by_part()
            for part in PARTS:
                used_s[server][part] += max(0, after_s[part] - before_s[part])  # A process may have ended.
    columns = [*PARTS, "Wall"]
    requests = rounds * load.requests
    yield heading("Server", *columns)
    for server, seconds in used_s.items():
        yield row(server, *(f"{seconds[column] / requests * 1e3:.1f}" for column in columns))


def _cpu_seconds_by_part() -> dict[str, float]:
    used_s = dict.fromkeys(PARTS, 0.0)
    for process in with_descendants(psutil.Process()):
        with contextlib.suppress(psutil.NoSuchProcess):
            command_line = " ".join(process.cmdline())
            part = next(part for part, pattern in PARTS.items() if re.search(pattern, command_line))
            used_s[part] += cpu_seconds([process])
    return used_s
