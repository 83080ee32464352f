"""From a request to its first token at zero replicas, beside the start of vLLM's own server.

scripts/isolated python -m benchmarks.cold_start [--rounds N]
"""

import argparse
import contextlib
import itertools
import socket
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

from benchmarks.bare_vllm import vllms_own_server
from benchmarks.load import closed_loop
from benchmarks.rounds import alternating
from benchmarks.service import Service, application, serving
from benchmarks.tables import median_and_range, print_heading, print_row, ratios_of
from benchmarks.workloads import TINY
from tests.support.ray_cluster import titled

# Each phase ends when vLLM's log first says this.
PHASES = {
    "A process starts": "",
    "It imports vLLM": "Resolved architecture",
    "The engine core starts": "Initializing a V1 LLM engine",
    "The model loads": "init engine (",
}
LAST_PHASE = "The app starts and answers"  # It ends with the first token.
QUICK_DOWNSCALE = {"look_back_period_s": 1, "downscale_delay_s": 1}  # These only shorten the wait between rounds.
POLL_S = 0.05

PhaseSeconds = dict[str, float]


def wait_until_listening(url: str) -> None:
    address = urlsplit(url)
    while True:
        with contextlib.suppress(ConnectionRefusedError), socket.create_connection((address.hostname, address.port)):
            return
        time.sleep(POLL_S)


def first_token_time(url: str) -> float:
    """Send a request as soon as the server listens. Returns the clock's reading at its first token."""
    wait_until_listening(url)
    (stream,) = closed_loop(f"{url}/v1/completions", [{"model": "m", "prompt": "a"}], tokens=2, clients=1).streams
    return stream.arrivals[0]


def time_phases(url: str, find_log: Callable[[], Path | None]) -> PhaseSeconds:
    """Send a request, and follow vLLM's log until it is answered."""
    start = time.perf_counter()
    ends: dict[str, float] = {}
    with ThreadPoolExecutor(1) as pool:
        first_token = pool.submit(first_token_time, url)
        while not first_token.done():
            if log := find_log():
                logged = log.read_text(errors="replace")
                for phase, mark in PHASES.items():
                    if mark in logged:
                        ends.setdefault(phase, time.perf_counter())
            time.sleep(POLL_S)
    boundaries = [start, *(ends[phase] for phase in PHASES), first_token.result()]
    durations = [later - earlier for earlier, later in itertools.pairwise(boundaries)]
    return dict(zip([*PHASES, LAST_PHASE], durations, strict=True))


def start_nemoserve(service: Service) -> PhaseSeconds:
    """Wake the idle model, and wait until it is idle again."""
    log_folder: Path = service.log_folder / "serve"
    earlier_logs = set(log_folder.glob("engine_*"))

    def new_log() -> Path | None:
        return min(set(log_folder.glob("engine_*")) - earlier_logs, default=None)

    seconds = time_phases(service.url, new_log)
    service.wait_for_replicas("m", 0)
    assert not titled(service.process, "ray::ServeReplica:m:Replica")
    return seconds


def start_vllm(service: Service) -> PhaseSeconds:
    log = service.folder / "vllm.log"
    with vllms_own_server(TINY, log) as url:
        return time_phases(url, lambda: log)


def report(starts: dict[str, list[PhaseSeconds]]) -> None:
    print_heading("Seconds", *starts)
    for phase in [*PHASES, LAST_PHASE]:
        medians = [statistics.median(start[phase] for start in rounds) for rounds in starts.values()]
        print_row(phase, *(f"{median:.1f}" for median in medians))
    totals = {server: [sum(start.values()) for start in rounds] for server, rounds in starts.items()}
    print_row("In all (range)", *(median_and_range(seconds, ".1f") for seconds in totals.values()))
    print(f"\nRatio: {median_and_range(ratios_of(totals['nemoserve'], totals['vLLM']))}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    starters = {"vLLM": start_vllm, "nemoserve": start_nemoserve}
    starts: dict[str, list[PhaseSeconds]] = {server: [] for server in starters}
    with serving(application("m", TINY | {"autoscaling": {"min_replicas": 0} | QUICK_DOWNSCALE})) as service:
        service.wait_for_phase("m", "idle")
        for round_index in range(options.rounds):
            for server in alternating(starters, round_index):
                starts[server].append(starters[server](service))
    report(starts)


if __name__ == "__main__":
    main()
