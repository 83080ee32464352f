"""Write the files of a plan into an empty folder, and flush them to the disk."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from blake3 import blake3

from nemoserve.conversion.hf_files import to_json
from nemoserve.conversion.manifest import MANIFEST_FILE, Manifest, build_manifest
from nemoserve.conversion.plan import ConversionPlan
from nemoserve.conversion.progress import Progress, ProgressCounter
from nemoserve.conversion.shards import Shard
from nemoserve.conversion.streaming import TensorSlice, stream_weights, take_tensor
from nemoserve.storage.publishing import durable_file, require_space, write_durable_files


def write_plan(plan: ConversionPlan, folder: Path, progress: Progress | None = None) -> Manifest:
    """Write a model or an adapter, and return its manifest."""
    hf_file_bytes = sum(len(content) for content in plan.hf_files.values())
    require_space(folder, plan.weight_bytes + hf_file_bytes)
    tensor_digests = _write_shards(plan, folder, ProgressCounter(plan.weight_bytes, progress))
    manifest = build_manifest(plan, tensor_digests)
    write_durable_files(folder, plan.hf_files | {MANIFEST_FILE: to_json(manifest)})
    return manifest


def _write_shards(plan: ConversionPlan, folder: Path, counter: ProgressCounter) -> dict[str, str]:
    tensor_digests: dict[str, str] = {}
    with closing(stream_weights(plan)) as slices:
        for shard in plan.shards:
            with durable_file(folder / shard.name) as write:
                tensor_digests |= write_shard(shard, slices, write, counter.advance)
    return tensor_digests


def write_shard(
    shard: Shard,
    slices: Iterator[TensorSlice],
    write: Callable[[bytes | memoryview], object],
    advance: Callable[[int], None],
) -> dict[str, str]:
    """Write a safetensors file from a stream in which its tensors come next, and return the digest of each."""
    tensor_digests = {}
    write(shard.header())
    with ThreadPoolExecutor(1) as hashing_thread:
        for target in shard.targets:
            digest = blake3()
            for data in take_tensor(slices, target):
                hashing = hashing_thread.submit(digest.update, data)
                write(data)
                hashing.result()
                advance(len(data))
            tensor_digests[target.name] = digest.hexdigest()
    return tensor_digests
