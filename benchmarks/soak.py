"""Mixed traffic, disconnects and adapter swaps on real vLLM: every answer is checked, and memory is watched.

scripts/isolated python -m benchmarks.soak [--minutes N]
"""

import argparse
import asyncio
import tempfile
import time
from pathlib import Path

import tritonclient.grpc.aio as grpcclient

from benchmarks.load import session
from benchmarks.mixed_traffic import ADAPTERS, ADMIN_KEY, MixedTraffic
from benchmarks.processes import resident_mb
from benchmarks.service import Service, application, serving
from benchmarks.tables import print_heading, print_row
from nemoserve.json_types import JsonObject
from tests.support.ray_cluster import titled
from tests.support.references import ATLAS, CHECKPOINTS

CLIENTS = 8
THINKING_S = 0.5  # A client's mean pause between requests.
SWAP_S = 5  # The mean pause between uploads.
SAMPLES = 10
PROCESS_TITLES = {
    "Ingress": "ray::ServeReplica:nemoserve",
    "Converter": "ray::ServeReplica:atlas:Converter",
    "Replicas and engines": "ray::ServeReplica:atlas:Replica",
}


def two_models(adapter_dir: Path) -> list[JsonObject]:
    small_footprint: JsonObject = {"dtype": "float32", "cpus_per_worker": 0.5, "gpu_fraction": 0.3}
    atlas = {
        "checkpoint": str(ATLAS.path),
        "adapter_dir": str(adapter_dir),
        "adapters": {name: str(reference.path) for name, reference in ADAPTERS.items()},
        "autoscaling": {"min_replicas": 2},
        "engine": {"max_cpu_loras": 32},
    }
    embedder = {"checkpoint": str(CHECKPOINTS / "nemo2-llama-embedding/checkpoint")}
    return [application("atlas", atlas | small_footprint), application("embedder", embedder | small_footprint)]


async def soak(service: Service, scratch: Path, minutes: float) -> int:
    """Returns how many requests failed."""
    parts = {part: titled(service.process, title) for part, title in PROCESS_TITLES.items()}
    parts["All"] = [service.process]
    async with (
        session(service.url) as http,
        grpcclient.InferenceServerClient(f"127.0.0.1:{service.grpc_port}") as triton,
    ):
        traffic = MixedTraffic(service.url, http, triton, scratch)
        await traffic.swap()  # The clients ask for this adapter from the start.
        start = time.monotonic()
        deadline = start + 60 * minutes
        administrator = traffic.repeat([traffic.swap], SWAP_S, deadline)
        clients = [traffic.repeat(traffic.client_actions, THINKING_S, deadline) for _ in range(CLIENTS)]
        running = asyncio.gather(administrator, *clients)
        print_heading("Minute", "Requests", "Errors", *(f"{part}, MB" for part in parts))
        for sample in range(1, SAMPLES + 1):
            minute = minutes * sample / SAMPLES
            await asyncio.sleep(start + 60 * minute - time.monotonic())
            sizes = [f"{resident_mb(processes):,.0f}" for processes in parts.values()]
            print_row(f"{minute:g}", traffic.done.total(), traffic.errors.total(), *sizes)
        await running
    print(f"\nDone: {dict(traffic.done)}\nErrors: {dict(traffic.errors)}")
    return traffic.errors.total()


def print_final_status(service: Service) -> None:
    statuses = {
        model: (status["in_flight"], status["retried"], status["last_error"])
        for model, status in service.models().items()
    }
    print(f"In flight, retried and the last error at the end: {statuses}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=float, default=20)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        adapter_dir = Path(scratch, "adapters")
        adapter_dir.mkdir()
        with serving(*two_models(adapter_dir), NEMOSERVE_ADMIN_KEYS=ADMIN_KEY) as service:
            service.wait_for_replicas("atlas", 2)
            service.wait_for_replicas("embedder", 1)
            errors = asyncio.run(soak(service, Path(scratch), options.minutes))
            print_final_status(service)
    raise SystemExit(1 if errors else 0)


if __name__ == "__main__":
    main()
