"""What a routing decision costs as replicas are added, and what Serve's controller does as ingresses are.

scripts/isolated python -m benchmarks.fleet [--only routing|controller]
"""

import argparse
import asyncio
import logging
import os
import resource
import statistics
import time
from contextlib import AsyncExitStack
from dataclasses import asdict

import psutil

from benchmarks.processes import cpu_seconds
from benchmarks.tables import median_and_range, print_heading, print_row
from nemoserve_ray.serve_switches import LOCAL_SERVE_SWITCHES

FLEETS = ((1, 10), (1, 200), (50, 4))  # Models, and the replicas of each.
CALLS = 5000
ROUNDS = 5
MODELS = 50
INGRESS_COUNTS = (1, 4, 8)
SETTLING_S = 10
SAMPLE_S = 20


async def decision_us(models: int, replicas: int, *, with_keys: bool) -> list[float]:
    """The microseconds from a call to its being sent, in each round. The replicas are real channels with no engine."""
    from nemoserve_ray.ingress.routing.replica_pool import ReplicaPool
    from tests.support.channels import HoldingReplica, call_named, listening, until

    async with AsyncExitStack() as stack:
        pools = [ReplicaPool() for _ in range(models)]
        for pool in pools:
            servers = [await stack.enter_async_context(listening(HoldingReplica().answer)) for _ in range(replicas)]
            pool.update({f"replica-{number}": server.address for number, server in enumerate(servers)})
        await until(lambda: all(len(pool._ready) == replicas for pool in pools))
        rounds_us = []
        for round_index in range(ROUNDS):
            times_s = []
            for number in range(CALLS):
                name = f"{round_index}-{number}"
                call = call_named(name, affinity=name if with_keys else "")
                start = time.perf_counter()
                answer = await pools[number % models].send(call)
                times_s.append(time.perf_counter() - start)
                await answer.next_frame()
                answer.close()
            rounds_us.append(statistics.mean(times_s) * 1e6)
        for pool in pools:
            pool.update({})
        await until(lambda: not any(pool._replicas for pool in pools))
        return rounds_us


def measure_routing() -> None:
    print_heading("Models", "Replicas in all", "By load, µs (range)", "By a new key, µs (range)")
    for models, replicas in FLEETS:
        rounds = [asyncio.run(decision_us(models, replicas, with_keys=with_keys)) for with_keys in (False, True)]
        print_row(models, models * replicas, *(median_and_range(times_us, ".0f") for times_us in rounds))


def deploy_stand_ins() -> None:
    """Models that Serve and the ingress take for real ones. They are scaled to zero, so they need no process."""
    from ray import serve

    from nemoserve_ray.model.deployment_info import CONVERTER, REPLICA
    from tests.ingress.helpers import SCALED_TO_ZERO

    class StandIn:
        def __init__(self, *_: object) -> None: ...

        def reconfigure(self, _: object) -> None: ...

    at_zero = serve.deployment(StandIn, autoscaling_config={"min_replicas": 0, "metrics_interval_s": 2})
    replica = at_zero.options(name=REPLICA, user_config=asdict(SCALED_TO_ZERO.info))
    model = at_zero.options(name=CONVERTER).bind(replica.bind())
    serve.run_many([serve.RunTarget(model, f"model-{number}", route_prefix=None) for number in range(MODELS)])


def percent_of_a_core(processes: list[psutil.Process]) -> list[float]:
    before_s = [cpu_seconds([process]) for process in processes]
    time.sleep(SAMPLE_S)
    after_s = [cpu_seconds([process]) for process in processes]
    return [(after - before) / SAMPLE_S * 100 for before, after in zip(before_s, after_s, strict=True)]


def measure_controller() -> None:
    import httpx
    import ray
    from ray import serve

    from nemoserve_ray import build_ingress
    from tests.support.ray_cluster import free_port, titled, wait_for

    logging.getLogger("ray.serve").disabled = True  # It would print a line for each model.
    port = free_port()
    ray.init(address="local", include_dashboard=False, log_to_driver=False)
    try:
        serve.start(http_options={"host": "127.0.0.1", "port": port})
        deploy_stand_ins()
        print_heading("Ingresses", "Serve's controller, % of a core", "The leading ingress", "Another ingress")
        for count in INGRESS_COUNTS:
            serve.run(build_ingress({"autoscaling": {"min_replicas": count, "max_replicas": count}}), name="nemoserve")
            wait_for(lambda count=count: len(titled(psutil.Process(), "ray::ServeReplica:nemoserve")) == count)
            time.sleep(SETTLING_S)
            status = httpx.get(f"http://127.0.0.1:{port}/status", trust_env=False).json()
            assert (len(status["models"]), status["ingress_replicas"], status["stale"]) == (MODELS, count, False)
            processes = titled(psutil.Process(), "ray::ServeController")
            processes += titled(psutil.Process(), "ray::ServeReplica:nemoserve")
            controller, *ingresses = percent_of_a_core(processes)
            *others, leader = sorted(ingresses)
            print_row(count, f"{controller:.1f}", f"{leader:.1f}", f"{statistics.mean(others):.1f}" if others else "")
    finally:
        ray.shutdown()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=["routing", "controller"])
    options = parser.parse_args()
    os.environ.update(LOCAL_SERVE_SWITCHES)  # Serve reads them as it is imported, so the imports above wait for this.
    _, most_open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_open_files, most_open_files))
    if options.only != "controller":
        measure_routing()
    if options.only != "routing":
        measure_controller()


if __name__ == "__main__":
    main()
