"""Write a plan shard by shard, in such a way that any node can do a shard and a stopped conversion can go on.

A finished shard gets a receipt with its digests. The same files and options always give the same bytes, so it does no
harm if a shard is written twice.
"""

import os
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypedDict, cast

import orjson

from nemoserve.checkpoint.source import CheckpointSource
from nemoserve.conversion.cache_names import plan_key
from nemoserve.conversion.hf_files import to_json
from nemoserve.conversion.manifest import MANIFEST_FILE, Manifest, build_manifest, digest_of
from nemoserve.conversion.plan import ConversionPlan
from nemoserve.conversion.progress import Progress, ProgressCounter
from nemoserve.conversion.shards import Shard
from nemoserve.conversion.streaming import require_equal_copies, stream_targets
from nemoserve.conversion.writing import write_shard
from nemoserve.errors import CheckpointError, ConfigError, OutputError
from nemoserve.storage.archives import is_gzipped
from nemoserve.storage.blobs import Blob, stamps
from nemoserve.storage.locations import store_of
from nemoserve.storage.publishing import durable_file, require_space, write_durable_files, writing_to
from nemoserve.storage.sealed_folders import FileDigests
from nemoserve.storage.uploading import uploading

RECEIPT_VERSION = 1
_RECEIPT_READERS = 16

Advance = Callable[[int], None]
"""Is told of each further number of bytes that are done."""


class Receipt(TypedDict):
    format_version: int
    work: str  # A digest of the source's files and of the plan.
    tensors: dict[str, str]  # The digest of each.
    file: FileDigests | None  # Only a bucket needs them.


class ConvertedShard(NamedTuple):
    """A shard that is not in its place yet. One of the two functions must be called."""

    deliver: Callable[[], Receipt]
    discard: Callable[[], None]


@dataclass(frozen=True)
class Work:
    """What all the shards of one conversion share. It is plain data, which can be sent to another node."""

    key: str
    inputs: Sequence[CheckpointSource]
    is_remote: bool  # Whether the inputs are in a bucket.
    destination: str  # A folder, or an address in a bucket.
    receipts: str  # The same.

    @property
    def is_portable(self) -> bool:
        """A gzipped archive is inflated into a file that only this process has."""
        return not any(isinstance(source.content, Blob) and is_gzipped(source.content) for source in self.inputs)

    def require_reach(self) -> None:
        """Raise unless this node sees the same files as the one that made the plan."""
        if "://" not in self.receipts and not os.path.isdir(self.receipts):
            raise OutputError(f"{self.destination} is not on this node's disk.")
        self.refuse_if_changed()

    def refuse_if_changed(self) -> None:
        for source in self.inputs:
            source.refuse_if_changed()

    def write(self, shard: Shard, advance: Advance = lambda byte_count: None) -> Receipt:
        return self.convert(shard, advance).deliver()

    def convert(self, shard: Shard, advance: Advance) -> ConvertedShard:
        store, _ = store_of(self.destination)
        location = f"{self.destination}/{shard.name}"
        upload, draft = None, Path(self.receipts, uuid.uuid4().hex)
        with ExitStack() as cleanup, closing(stream_targets(shard.targets, self.is_remote)) as slices:
            if "://" in location:
                upload = cleanup.enter_context(uploading(location, shard.weight_bytes))
                tensors = write_shard(shard, slices, upload.write, advance)
            else:
                cleanup.enter_context(writing_to(Path(self.destination)))
                with durable_file(draft) as write:
                    tensors = write_shard(shard, slices, write, advance)
            later_cleanup = cleanup.pop_all()

        def deliver() -> Receipt:
            with later_cleanup:
                self.refuse_if_changed()  # Or bytes of a newer save could replace a sound shard.
                receipt = Receipt(format_version=RECEIPT_VERSION, work=self.key, tensors=tensors, file=None)
                if upload:
                    receipt["file"] = upload.finish()
                else:
                    store.put(draft, location)
                store.write(f"{self.receipts}/{shard.name}.json", orjson.dumps(receipt))
            return receipt

        return ConvertedShard(deliver, discard=later_cleanup.close)


ShardRunner = Callable[[Work, Sequence[Shard], Advance], dict[str, Receipt]]
"""Writes these shards, and returns their receipts by the shards' names."""


def run_here(work: Work, shards: Sequence[Shard], advance: Advance) -> dict[str, Receipt]:
    """Each shard is delivered while the next is converted."""
    deliveries: dict[str, Future[Receipt]] = {}
    with ThreadPoolExecutor(1) as uploader:
        for shard in shards:
            converted = work.convert(shard, advance)
            try:
                for earlier in deliveries.values():  # So that the disk holds two shards at most.
                    earlier.result()
            except BaseException:
                converted.discard()
                raise
            deliveries[shard.name] = uploader.submit(converted.deliver)
    return {name: delivery.result() for name, delivery in deliveries.items()}


class WrittenShards(NamedTuple):
    """What is known once all the weights are in place."""

    manifest: Manifest
    digests: dict[str, FileDigests]  # Of each shard, if they are in a bucket.
    other_files: dict[str, bytes]  # These have yet to be written.


def write_shards(
    plan: ConversionPlan,
    inputs: Sequence[CheckpointSource],
    destination: str,
    receipts: str,
    runner: ShardRunner,
    progress: Progress | None,
) -> WrittenShards:
    """Write the shards that have no receipt yet."""
    key = digest_of([[stamps(source.content) for source in inputs], plan_key(plan)])
    work = Work(key, inputs, plan.remote, destination, receipts)
    shards = plan.shards
    done = _earlier_receipts(work, shards)
    counter = ProgressCounter(plan.weight_bytes, progress)
    if done:
        counter.advance(sum(shard.weight_bytes for shard in shards if shard.name in done))
    require_equal_copies(plan)
    remaining = [shard for shard in shards if shard.name not in done]
    done |= (runner if work.is_portable else run_here)(work, remaining, counter.advance)
    work.refuse_if_changed()
    manifest = build_manifest(plan, {name: digest for r in done.values() for name, digest in r["tensors"].items()})
    digests = {name: receipt["file"] for name, receipt in done.items() if receipt["file"]}
    return WrittenShards(manifest, digests, plan.hf_files | {MANIFEST_FILE: to_json(manifest)})


def write_in_shards(
    plan: ConversionPlan,
    inputs: Sequence[CheckpointSource],
    folder: Path,
    runner: ShardRunner,
    progress: Progress | None,
) -> Manifest:
    """Write a whole plan into a local staging folder, which may hold what an earlier attempt left."""
    receipts = folder / ".receipts"
    receipts.mkdir(exist_ok=True)
    for draft in receipts.iterdir():
        if draft.suffix != ".json":
            draft.unlink()
    require_space(folder, plan.weight_bytes - sum(path.stat().st_size for path in folder.glob("*.safetensors")))
    written = write_shards(plan, inputs, str(folder), str(receipts), runner, progress)
    write_durable_files(folder, written.other_files)
    store, _ = store_of(str(folder))
    for name in set(os.listdir(folder)) - {shard.name for shard in plan.shards} - written.other_files.keys():
        store.remove(str(folder / name))
    return written.manifest


def _earlier_receipts(work: Work, shards: Sequence[Shard]) -> dict[str, Receipt]:
    """Receipts of other work are removed, since their shards are about to be written over."""
    store, _ = store_of(work.destination)
    saved = {name: file for name, file in store.listing(work.receipts).files.items() if name.endswith(".json")}
    present = store.listing(work.destination).files if saved else {}
    sizes = {shard.name: len(shard.header()) + shard.weight_bytes for shard in shards if shard.name in present}
    receipts = {}
    with ThreadPoolExecutor(_RECEIPT_READERS) as pool:
        for name, receipt in zip(saved, pool.map(_read_receipt, saved.values()), strict=True):
            shard_name = name.removesuffix(".json")
            is_whole = shard_name in sizes and present[shard_name].size == sizes[shard_name]
            if receipt and receipt["work"] == work.key and is_whole:
                receipts[shard_name] = receipt
            else:
                store.remove(f"{work.receipts}/{name}")
    return receipts


def _read_receipt(file: Blob) -> Receipt | None:
    """A receipt is only a shortcut. One that is torn, of another release, or just removed by its writer is none."""
    with suppress(CheckpointError, ConfigError):
        receipt = file.json()
        if isinstance(receipt, dict) and receipt.get("format_version") == RECEIPT_VERSION:
            return cast(Receipt, receipt)
    return None
