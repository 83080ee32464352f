"""What one core of the ingress carries, behind an engine that is never the limit, and what a slow reader costs it.

scripts/isolated python -m benchmarks.ingress [--rounds N]
"""

import argparse
import asyncio
import contextlib
import json
import resource
import socket
import statistics
import time

from benchmarks.load import KEY, closed_loop, print_heading, print_row, spread
from benchmarks.paced_engine import TOKENS_A_SECOND
from benchmarks.peers import TINY, application, cpu_seconds, resident_mb, serving
from tests.support.ray_cluster import titled, wait_for

BODY = {"model": "m", "prompt": " word"}
LONG, SHORT = 400, 1
SLOW_READERS, SLOW_TOKEN_BYTES, SLOW_SECONDS = 100, 10_000, (10, 20, 30, 40)


def parts_of(service):
    haproxy = [each for each in service.process.children(recursive=True) if each.name() == "haproxy"]
    ingress, replica = (titled(service.process, f"ray::ServeReplica:{name}") for name in ("nemoserve", "m:Replica"))
    return {"ingress": ingress, "HAProxy": haproxy, "replica": replica}


def turn(service, parts, streams, tokens, requests):
    """What was carried in a second, and in a second of each part's CPU time."""
    before = {name: cpu_seconds(each) for name, each in parts.items()}
    seconds, _ = asyncio.run(closed_loop(f"{service.url}/v1/completions", [BODY] * requests, tokens, streams))
    used = [cpu_seconds(each) - before[name] for name, each in parts.items()]
    return [requests * tokens / each for each in (seconds, *used)]


def capacity(service, parts, rounds):
    print_heading("Streams", "Of", "Offered", "Carried", *(f"A core of the {name}" for name in parts))
    for streams in (100, 1000):
        for unit, tokens, requests in (("tokens/s", LONG, streams), ("requests/s", SHORT, 2000)):
            columns = list(zip(*(turn(service, parts, streams, tokens, requests) for _ in range(rounds)), strict=True))
            offered = f"{streams * TOKENS_A_SECOND:,}" if tokens == LONG else ""
            medians = [f"{statistics.median(each):,.0f}" for each in columns]
            print_row(streams, unit, offered, medians[0], spread(columns[1], ",.0f"), *medians[2:])


def slow_readers(service, parts):
    """Clients that read nothing, of streams with such large tokens that they are far ahead at once."""
    body = json.dumps({"model": "m", "prompt": "x" * SLOW_TOKEN_BYTES, "max_tokens": 10**6, "stream": True})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {len(body)}"
    print_heading("Seconds", "Unread, kB a stream", *(f"Growth of the {name}" for name in parts))
    before = [1e3 * resident_mb(each) for each in parts.values()]
    with contextlib.ExitStack() as stack:
        for _ in range(SLOW_READERS):
            client = stack.enter_context(socket.socket())
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            client.connect(("127.0.0.1", service.port))
            client.sendall(f"{head}\r\n\r\n{body}".encode())
        start = time.monotonic()
        for seconds in SLOW_SECONDS:
            time.sleep(start + seconds - time.monotonic())
            growth = [
                (1e3 * resident_mb(each) - was) / SLOW_READERS for each, was in zip(parts.values(), before, strict=True)
            ]
            unread = seconds * TOKENS_A_SECOND * SLOW_TOKEN_BYTES / 1e3
            print_row(seconds, *(f"{each:,.0f}" for each in (unread, *growth)))
    wait_for(lambda: service.models()["m"]["in_flight"] == 0, timeout=60)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    model = application("m", TINY | {"engine": {"max_num_seqs": 1024}}, "benchmarks.paced_engine:build_model")
    with serving(model) as service:
        service.wait_for_replicas("m", 1)
        turn(service, parts_of(service), 100, 10, 200)
        slow_readers(service, parts := parts_of(service))
        capacity(service, parts, options.rounds)


if __name__ == "__main__":
    main()
