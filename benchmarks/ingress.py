"""What one core of the ingress carries, behind an engine that is never the limit, and what a slow reader costs it.

scripts/isolated python -m benchmarks.ingress [--rounds N]
"""

import argparse
import contextlib
import json
import resource
import socket
import statistics
import time
from typing import NamedTuple

import psutil

from benchmarks.load import API_KEY, closed_loop
from benchmarks.paced_engine import TOKENS_A_SECOND
from benchmarks.processes import cpu_seconds, resident_mb
from benchmarks.service import Service, application, serving
from benchmarks.tables import median_and_range, print_heading, print_row
from benchmarks.workloads import TINY
from tests.support.ray_cluster import titled, wait_for

BODY = {"model": "m", "prompt": " word"}
LONG_ANSWER_TOKENS = 400
SHORT_REQUESTS = 2000  # Each is for one token.
SLOW_READERS = 100
SLOW_TOKEN_BYTES = 10_000
SLOW_SAMPLES_AT_S = (10, 20, 30, 40)

Parts = dict[str, list[psutil.Process]]
"""The processes of each part of the service."""


class Throughput(NamedTuple):
    """Tokens a second."""

    carried: float
    per_core: dict[str, float]  # In a second of each part's CPU time.


def parts_of(service: Service) -> Parts:
    return {
        "ingress": titled(service.process, "ray::ServeReplica:nemoserve"),
        "HAProxy": [process for process in service.process.children(recursive=True) if process.name() == "haproxy"],
        "replica": titled(service.process, "ray::ServeReplica:m:Replica"),
    }


def turn(service: Service, parts: Parts, streams: int, tokens: int, requests: int) -> Throughput:
    cpu_before_s = {part: cpu_seconds(processes) for part, processes in parts.items()}
    seconds = closed_loop(f"{service.url}/v1/completions", [BODY] * requests, tokens, streams).seconds
    cpu_used_s = {part: cpu_seconds(processes) - cpu_before_s[part] for part, processes in parts.items()}
    all_tokens = requests * tokens
    return Throughput(all_tokens / seconds, {part: all_tokens / used_s for part, used_s in cpu_used_s.items()})


def throughput_cells(turns: list[Throughput]) -> list[str]:
    """The medians of the rounds, and for the ingress the range too."""
    cells = [f"{statistics.median(turn.carried for turn in turns):,.0f}"]
    for part in turns[0].per_core:
        rates = [turn.per_core[part] for turn in turns]
        cells.append(median_and_range(rates, ",.0f") if part == "ingress" else f"{statistics.median(rates):,.0f}")
    return cells


def measure_capacity(service: Service, parts: Parts, rounds: int) -> None:
    print_heading("Streams", "Of", "Offered", "Carried", *(f"A core of the {part}" for part in parts))
    for streams in (100, 1000):
        long_answers = [turn(service, parts, streams, LONG_ANSWER_TOKENS, requests=streams) for _ in range(rounds)]
        print_row(streams, "tokens/s", f"{streams * TOKENS_A_SECOND:,}", *throughput_cells(long_answers))
        short_answers = [turn(service, parts, streams, tokens=1, requests=SHORT_REQUESTS) for _ in range(rounds)]
        print_row(streams, "requests/s", "", *throughput_cells(short_answers))


def open_unread_stream(port: int) -> socket.socket:
    """Ask for an endless stream, with such large tokens that it is far ahead of the client at once."""
    body = json.dumps({"model": "m", "prompt": "x" * SLOW_TOKEN_BYTES, "max_tokens": 10**6, "stream": True})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {API_KEY}\r\nContent-Length: {len(body)}"
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.connect(("127.0.0.1", port))
    client.sendall(f"{head}\r\n\r\n{body}".encode())
    return client


def measure_slow_readers(service: Service, parts: Parts) -> None:
    """How much each part's memory grows for each client that reads nothing."""
    print_heading("Seconds", "Unread, kB a stream", *(f"Growth of the {part}" for part in parts))
    before_mb = {part: resident_mb(processes) for part, processes in parts.items()}
    with contextlib.ExitStack() as stack:
        for _ in range(SLOW_READERS):
            stack.enter_context(open_unread_stream(service.port))
        start = time.monotonic()
        for seconds in SLOW_SAMPLES_AT_S:
            time.sleep(start + seconds - time.monotonic())
            unread_kb = seconds * TOKENS_A_SECOND * SLOW_TOKEN_BYTES / 1e3
            growths_mb = [resident_mb(processes) - before_mb[part] for part, processes in parts.items()]
            growths_kb_a_stream = [growth_mb * 1e3 / SLOW_READERS for growth_mb in growths_mb]
            print_row(seconds, *(f"{size:,.0f}" for size in (unread_kb, *growths_kb_a_stream)))
    wait_for(lambda: service.models()["m"]["in_flight"] == 0, timeout=60)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    _, most_open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_open_files, most_open_files))
    model = application("m", TINY | {"engine": {"max_num_seqs": 1024}}, "benchmarks.paced_engine:build_model")
    with serving(model) as service:
        service.wait_for_replicas("m", 1)
        turn(service, parts_of(service), streams=100, tokens=10, requests=200)  # To warm up.
        parts = parts_of(service)
        measure_slow_readers(service, parts)
        measure_capacity(service, parts, options.rounds)


if __name__ == "__main__":
    main()
