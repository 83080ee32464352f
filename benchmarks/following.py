"""What following a run costs: a swap beside a restart, a save beside its conversion, and steady traffic.

scripts/isolated python -m benchmarks.following [--rounds N]
"""

import argparse
import itertools
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.checkpoints import smollm
from benchmarks.load import closed_loop
from benchmarks.rounds import alternating
from benchmarks.service import Service, application, serving
from benchmarks.tables import median_and_range, print_heading, print_row, ratios_of
from benchmarks.workloads import SMOL
from nemoserve import convert
from tests.support.ray_cluster import titled

EVERY_S = 1
CLIENTS = 8
TOKENS = 32
_MOST_REQUESTS = 10_000  # While a change is waited for.


class Swap(NamedTuple):
    conversion_s: float  # Of the same save, by `convert`, with nothing else running.
    to_first_answer_s: float
    out_of_service_s: float


def version_of_an_answer(service: Service) -> str:
    response = service.complete("following", "a", max_tokens=1)
    response.raise_for_status()
    return response.headers["X-Model-Version"]


def time_swap(service: Service, run: Path, step: int) -> Swap:
    """One client asks for one token again and again. Its longest wait is the time out of service."""
    save = run.parent / f"step={step}"
    smollm.save(save, step)
    with tempfile.TemporaryDirectory() as out:
        start = time.perf_counter()
        convert(save, out)
        conversion_s = time.perf_counter() - start
    save.rename(run / save.name)
    answered_at = [time.perf_counter()]
    for _ in range(_MOST_REQUESTS):
        version = version_of_an_answer(service)
        answered_at.append(time.perf_counter())
        if version.startswith(f"{step}-"):
            longest_wait_s = max(later - earlier for earlier, later in itertools.pairwise(answered_at))
            return Swap(conversion_s, answered_at[-1] - answered_at[0], longest_wait_s)
    raise SystemExit(f"The step {step} was not served: {service.models()}")


def time_restart(service: Service) -> float:
    (replica,) = titled(service.process, "ray::ServeReplica:following:Replica")
    start = time.perf_counter()
    replica.kill()
    version_of_an_answer(service)
    return time.perf_counter() - start


def tokens_per_second(service: Service, model: str) -> float:
    bodies = [{"model": model, "prompt": f"The number {number}"} for number in range(2 * CLIENTS)]
    return len(bodies) * TOKENS / closed_loop(f"{service.url}/v1/completions", bodies, TOKENS, CLIENTS).seconds


def report(swaps: list[Swap], restarts: list[float], rates: dict[str, list[float]]) -> None:
    conversions, to_first_answers, outages = zip(*swaps, strict=True)
    beyond = [answer - conversion - EVERY_S for answer, conversion in zip(to_first_answers, conversions, strict=True)]
    print_heading("", "Median (range)")
    print_row("Out of service for a swap, s", median_and_range(outages))
    print_row("Out of service for a restart, s", median_and_range(restarts, ".1f"))
    print_row("Their ratio", median_and_range(ratios_of(outages, restarts), ".3f"))
    print_row("From a finished save to its first answer, s", median_and_range(to_first_answers))
    print_row("Its conversion alone, s", median_and_range(conversions))
    print_row("What is left beyond that and `every_s`, s", median_and_range(beyond))
    print_row("Tokens a second, to a model that follows nothing", median_and_range(ratios_of(*rates.values())))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch, "checkpoints")
        smollm.save(run / "step=0", 0)
        following = application("following", SMOL | {"checkpoint": str(run), "follow": {"every_s": EVERY_S}})
        with serving(following, application("fixed", SMOL | {"checkpoint": str(run / "step=0")})) as service:
            rates: dict[str, list[float]] = {"following": [], "fixed": []}
            for model in rates:
                service.wait_for_phase(model, "ready")
                tokens_per_second(service, model)
            swaps = [time_swap(service, run, step) for step in range(1, rounds + 1)]
            for round_index in range(2 * rounds):
                for model in alternating(rates, round_index):
                    rates[model].append(tokens_per_second(service, model))
            restarts = [time_restart(service) for _ in range(rounds)]
    report(swaps, restarts, rates)


if __name__ == "__main__":
    main()
