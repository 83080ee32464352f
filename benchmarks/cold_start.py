"""From a request to its first token at zero replicas, beside the start of vLLM's own server.

scripts/isolated python -m benchmarks.cold_start [--rounds N]
"""

import argparse
import asyncio
import contextlib
import socket
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

from benchmarks.load import closed_loop, print_heading, print_row, spread
from benchmarks.peers import TINY, application, serving, vllms_own_server
from tests.support.ray_cluster import titled

# Each phase ends when vLLM's log first says this.
PHASES = {
    "A process starts": "",
    "It imports vLLM": "Resolved architecture",
    "The engine core starts": "Initializing a V1 LLM engine",
    "The model loads": "init engine (",
}
AT_ONCE = {"look_back_period_s": 1, "downscale_delay_s": 1}  # These only shorten the wait between rounds.


def ask(url):
    address = urlsplit(url)
    while True:
        with contextlib.suppress(ConnectionRefusedError), socket.create_connection((address.hostname, address.port)):
            break
        time.sleep(0.05)
    (stream,) = asyncio.run(closed_loop(f"{url}/v1/completions", [{"model": "m", "prompt": "a"}], 2, 1))[1]
    return stream.arrivals[0]


def phases(url, find_log, start):
    """The seconds of each phase, and then of what is left until the first token."""
    ends = {}
    with ThreadPoolExecutor(1) as pool:
        first_token = pool.submit(ask, url)
        while not first_token.done():
            if log := find_log():
                text = log.read_text(errors="replace")
                ends = {name: time.perf_counter() for name, mark in PHASES.items() if mark in text} | ends
            time.sleep(0.05)
    marks = [start, *(ends[name] for name in PHASES), first_token.result()]
    return [marks[index + 1] - marks[index] for index in range(len(marks) - 1)]


def ours(service):
    logs = service.log_folder / "serve"
    earlier = set(logs.glob("engine_*"))
    seconds = phases(service.url, lambda: min(set(logs.glob("engine_*")) - earlier, default=None), time.perf_counter())
    service.wait_for_replicas("m", 0)
    assert not titled(service.process, "ray::ServeReplica:m:Replica")
    return seconds


def theirs(service):
    log = service.folder / "vllm.log"
    with vllms_own_server(TINY, log) as url:
        return phases(url, lambda: log, time.perf_counter())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    options, runs = parser.parse_args(), {theirs: [], ours: []}
    with serving(application("m", TINY | {"autoscaling": {"min_replicas": 0} | AT_ONCE})) as service:
        service.wait_for_phase("m", "idle")
        for round_ in range(options.rounds):
            for run in list(runs)[:: (-1) ** round_]:
                runs[run].append(run(service))
    print_heading("Seconds", "vLLM", "nemoserve")
    for index, name in enumerate([*PHASES, "The app starts and answers"]):
        print_row(name, *(f"{statistics.median(each[index] for each in runs[run]):.1f}" for run in runs))
    print_row("In all (range)", *(spread(list(map(sum, runs[run])), ".1f") for run in runs))
    print(f"\nRatio: {spread([sum(our) / sum(their) for their, our in zip(*runs.values(), strict=True)])}")


if __name__ == "__main__":
    main()
