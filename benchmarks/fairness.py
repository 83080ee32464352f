"""A light key's time to its first token while another key floods the model, beside that with the model just busy.

scripts/isolated python -m benchmarks.fairness [--rounds N]
"""

import argparse
import asyncio
import random
import statistics
import tempfile
from pathlib import Path

import aiohttp
import yaml

from benchmarks import load
from benchmarks.rounds import rotating
from benchmarks.service import application, serving
from benchmarks.tables import median_and_range, print_heading, print_row, ratios_of
from benchmarks.workloads import TINY

BATCH = 16
FLOOD_CLIENTS = 200
LIGHT_REQUESTS = 30
_MOST_REQUESTS = 10_000  # For each heavy client.
# The heavy key's clients, and the key of the light client.
CASES = {
    "Just busy": (BATCH, "light"),
    "A flood by another key": (FLOOD_CLIENTS, "light"),
    "A flood by the same key": (FLOOD_CLIENTS, "heavy"),
}


async def median_first_token_s(url: str, heavy_clients: int, light_key: str, light_requests: int) -> float:
    rng = random.Random(0)
    body = {"model": "m", "prompt": "a"}
    has_answered = asyncio.Event()

    async def keep_busy(http: aiohttp.ClientSession) -> None:
        for _ in range(_MOST_REQUESTS):
            await load.stream(http, url, body, tokens=rng.randint(16, 80))
            has_answered.set()

    async with load.session(key="heavy") as heavy, load.session(key=light_key) as light:
        clients = [asyncio.create_task(keep_busy(heavy)) for _ in range(heavy_clients)]
        await has_answered.wait()
        streams = [await load.stream(light, url, body, tokens=4) for _ in range(light_requests)]
        for client in clients:
            client.cancel()
        await asyncio.wait(clients)
    return statistics.median(stream.first_token_s for stream in streams)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    medians: dict[str, list[float]] = {case: [] for case in CASES}
    with tempfile.TemporaryDirectory() as scratch:
        keys_file = Path(scratch, "keys.yaml")
        keys = [{"name": name, "key": name} for name in ("heavy", "light", load.API_KEY)]  # The last reads `/status`.
        keys_file.write_text(yaml.safe_dump({"keys": keys}))
        model = application("m", TINY | {"engine": {"max_num_seqs": BATCH}})
        with serving(model, NEMOSERVE_KEYS_FILE=str(keys_file)) as service:
            service.wait_for_phase("m", "ready")
            for round_index in range(rounds):
                for case in rotating(CASES, round_index):
                    clients, key = CASES[case]
                    requests = LIGHT_REQUESTS if key == "light" else 3  # Behind its own flood, each takes seconds.
                    medians[case].append(
                        asyncio.run(median_first_token_s(f"{service.url}/v1/completions", clients, key, requests))
                    )
                    service.wait_until("m", lambda status: status["in_flight"] == 0)
    print_heading("", "First token, ms", "To just busy")
    for case, seconds in medians.items():
        ratios = ratios_of(seconds, medians["Just busy"])
        print_row(case, median_and_range([1000 * each for each in seconds], ",.0f"), median_and_range(ratios))


if __name__ == "__main__":
    main()
