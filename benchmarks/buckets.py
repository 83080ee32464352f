"""Converting and fetching through a mock S3 that is as slow to answer as a real one, beside `s5cmd`.

python -m benchmarks.buckets [--rounds N] [--only one|nodes] [--link MB_PER_S]
"""

import argparse
import importlib.util
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import ray
from ray.cluster_utils import Cluster

from benchmarks.checkpoints import llama
from benchmarks.commands import NEMOSERVE, Cost, cost_of
from benchmarks.megatron_writer import write_torch_dist
from benchmarks.rounds import alternating
from benchmarks.slow_store import SlowStore
from benchmarks.tables import median_and_range, print_heading, print_row, ratios_of
from nemoserve import convert
from nemoserve.conversion import shards
from nemoserve.conversion.bucket_cache import BucketCache
from nemoserve.conversion.options import ConversionOptions
from nemoserve.storage.buckets import CONNECTIONS
from nemoserve.storage.node_cache import NodeCache
from nemoserve_ray.model.shard_tasks import run_on_ray

CHECKPOINT = "s3://bench/run"
OUT = "s3://bench/out"
S5CMD = ("s5cmd", "--log", "error", "cp", "--concurrency", str(CONNECTIONS), "--part-size", "8")
NODES = 4
# The model is a hundredth of a large one, and so are its shards and the links. Two cores could not feed faster ones.
SMALL_SHARD_BYTES = 50 * 10**6
SLOW_LINK_BYTES_PER_S = 20e6
_STREAM = """
import sys, time
from runai_model_streamer import SafetensorsStreamer, list_safetensors
started = time.perf_counter()
with SafetensorsStreamer() as streamer:
    streamer.stream_files(list_safetensors(sys.argv[1]))
    for _ in streamer.get_tensors():
        pass
open(sys.argv[2], "w").write(str(time.perf_counter() - started))
"""


def seconds_of(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def put_checkpoint(store: SlowStore, scratch: Path, layers: int, vocabulary: int) -> None:
    store.remove_folder("run")
    folder = llama.generate(scratch, write_torch_dist, layers, vocabulary, with_optimizer_state=True)
    store.add_folder(folder, "run")
    os.sync()


def size_of(store: SlowStore, prefix: str, ending: str = "") -> int:
    return sum(stored.size for key, stored in store.objects.items() if key.startswith(prefix) and key.endswith(ending))


def one_process(store: SlowStore, scratch: Path, rounds: int) -> None:
    put_checkpoint(store, scratch, layers=31, vocabulary=32_000)
    cached = str(BucketCache("s3://bench/cache").prepare(CHECKPOINT, ConversionOptions()).url)
    weight_bytes = size_of(store, "cache/", ".safetensors")
    local = scratch / "local"
    conversions: list[Cost] = []
    shares_read: list[float] = []
    seconds: dict[str, list[float]] = {"down": [], "up": [], "fetch": [], "stream": []}

    def convert_once() -> None:
        store.bytes_read = 0
        conversions.append(cost_of(NEMOSERVE, "convert", CHECKPOINT, OUT))
        shares_read.append(store.bytes_read / weight_bytes)

    def copy_once() -> None:
        seconds["down"].append(cost_of(*S5CMD, f"{cached}/*", local).seconds)
        seconds["up"].append(cost_of(*S5CMD, f"{local}/", f"{OUT}/").seconds)

    def fetch_once() -> None:
        seconds["fetch"].append(seconds_of(lambda: NodeCache(local).hold(cached).close()))

    def stream_once() -> None:
        cost_of(sys.executable, "-c", _STREAM, cached, scratch / "seconds")
        seconds["stream"].append(float((scratch / "seconds").read_text()))

    turns = {"convert": convert_once, "copy": copy_once, "fetch": fetch_once}
    if importlib.util.find_spec("runai_model_streamer"):
        turns["stream"] = stream_once
    for round_index in range(rounds):
        for name in alternating(turns, round_index):
            turns[name]()
            store.remove_folder("out")
            shutil.rmtree(local, ignore_errors=True)

    copies = [down + up for down, up in zip(seconds["down"], seconds["up"], strict=True)]
    print_heading(f"{weight_bytes / 1e9:.2f} GB of weights", "`s5cmd`, s", "Measured, s", "Ratio (range)")
    print_comparison("`convert`, bucket to bucket", copies, [cost.seconds for cost in conversions])
    print_comparison("A node fetches the model", seconds["down"], seconds["fetch"])
    if seconds["stream"]:
        print_comparison("Run:ai's streamer reads it for one worker", seconds["down"], seconds["stream"])
    print(f"\n`convert` took {max(cost.peak_mb for cost in conversions):.0f} MB at most.")
    print(f"It read {max(shares_read):.3f} times the weights, of {size_of(store, 'run/') / weight_bytes:.2f} stored.")
    store.remove_folder("cache")


def print_comparison(name: str, baseline: list[float], measured: list[float]) -> None:
    medians = [f"{statistics.median(values):.1f}" for values in (baseline, measured)]
    print_row(name, *medians, median_and_range(ratios_of(measured, baseline)))


def several_nodes(store: SlowStore, scratch: Path, rounds: int) -> None:
    """The first conversion on each cluster is not counted, since it starts Ray's workers."""
    put_checkpoint(store, scratch, layers=8, vocabulary=4096)
    cluster = Cluster()
    seconds: dict[int, list[float]] = {}

    def convert_once(link_bytes_per_s: float) -> float:
        store.remove_folder("out")
        store.limit_links(link_bytes_per_s)
        store.bytes_read = 0
        with mock.patch.object(shards, "MAX_SHARD_BYTES", SMALL_SHARD_BYTES):
            return seconds_of(lambda: convert(CHECKPOINT, OUT, shard_runner=run_on_ray))

    try:
        for node_count in range(1, NODES + 1):
            with mock.patch.dict(os.environ, AWS_SDK_UA_APP_ID=f"node{node_count}"):
                cluster.add_node(num_cpus=2, object_store_memory=100 * 2**20, include_dashboard=False)
            ray.init(cluster.address, ignore_reinit_error=True, log_to_driver=False, logging_level="ERROR")
            if node_count in (1, NODES):
                convert_once(float("inf"))
                seconds[node_count] = [convert_once(SLOW_LINK_BYTES_PER_S) for _ in range(rounds)]
    finally:
        ray.shutdown()
        cluster.shutdown()
    weight_bytes = size_of(store, "out/", ".safetensors")
    print_heading(f"{weight_bytes / 1e9:.2f} GB of weights", f"{NODES} nodes, s", "One node, s", "Speed-up (range)")
    print_comparison("`convert` on Ray", seconds[NODES], seconds[1])
    print(f"\nThe {NODES} nodes together read {store.bytes_read / weight_bytes:.3f} times the weights.")


def main() -> None:
    parts = {"one": one_process, "nodes": several_nodes}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--link", type=float, default=float("inf"), help="MB/s of the link of the one process")
    options = parser.parse_args()
    store = SlowStore()
    store.limit_links(options.link * 1e6)
    os.environ |= {
        **dict.fromkeys(("AWS_ENDPOINT_URL", "S3_ENDPOINT_URL"), store.url),
        **dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "bench"),
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING": "0",
    }
    for name in [options.only] if options.only else parts:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["NEMOSERVE_NODE_CACHE_DIR"] = f"{folder}/node"
            parts[name](store, Path(folder), options.rounds)


if __name__ == "__main__":
    main()
