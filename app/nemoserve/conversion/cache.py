"""The conversion cache: a checkpoint is converted once, and every later start on any node finds the result.

Its folders are named by their content, published by rename, and never changed afterwards. `cache_layout` has the map.
"""

import fcntl
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

from nemoserve.checkpoint.source import CheckpointSource, locate
from nemoserve.config import WeightStorage
from nemoserve.conversion.cache_layout import CacheLayout
from nemoserve.conversion.cache_names import plan_key, plan_key_of, read_weights_digest, weights_digest
from nemoserve.conversion.earlier_releases import plan_for_cache
from nemoserve.conversion.in_memory import write_without_weights
from nemoserve.conversion.manifest import digest_of, may_be_garbled, read_manifest
from nemoserve.conversion.mirroring import write_mirror
from nemoserve.conversion.model_plan import ModelPlan
from nemoserve.conversion.options import ConversionOptions, require_mergeable, require_options_suit_hugging_face
from nemoserve.conversion.progress import Progress
from nemoserve.conversion.pruning import CacheEntry, list_entries, prune_cache, remove_if_unused
from nemoserve.conversion.shard_jobs import ShardRunner, write_in_shards
from nemoserve.conversion.source_records import (
    CONVERTER_REVISION,
    SourceRecord,
    read_source_record,
    source_key,
    write_source_record,
)
from nemoserve.conversion.version_records import VersionRecords
from nemoserve.conversion.writing import write_plan
from nemoserve.errors import NoSpaceError
from nemoserve.storage.publishing import publish_or_repair, staging_folder, writing_to


@dataclass(frozen=True)
class PreparedModel:
    """A folder that vLLM can load."""

    folder: Path
    converted: bool  # False for a hit, and for a model that needs no conversion.
    notes: tuple[str, ...] = ()  # What the user should know about the model.
    url: str | None = None  # Set if it lies in a bucket. A node then has `folder` only once it has fetched it.

    @property
    def cache_name(self) -> str:
        """What the cache calls it."""
        return self.url.rpartition("/")[2] if self.url else self.folder.name


class Merge(NamedTuple):
    """An adapter to fold into a model as it is converted."""

    adapter: CheckpointSource
    apply: Callable[[ModelPlan], ModelPlan]


class _Writer(NamedTuple):
    """How a model's weights are written."""

    progress: Progress | None
    runner: ShardRunner | None

    def can_resume(self, plan: ModelPlan) -> bool:
        """Only a model of several shards is worth dealing out, and has anything to go on from."""
        return self.runner is not None and len(plan.shards) > 1

    def write(self, plan: ModelPlan, inputs: list[CheckpointSource], folder: Path) -> str:
        """Write the model, and return the digest of its weights."""
        if self.runner and self.can_resume(plan):
            manifest = write_in_shards(plan, inputs, folder, self.runner, self.progress)
        else:
            manifest = write_plan(plan, folder, self.progress)
        return weights_digest({name: tensor["blake3"] for name, tensor in manifest["tensors"].items()})


class Cache:
    """The cache under one root folder, which many processes may use at once."""

    def __init__(self, root: Path) -> None:
        self._layout = CacheLayout(root)

    def prepare(
        self,
        checkpoint: str | CheckpointSource,
        options: ConversionOptions,
        progress: Progress | None = None,
        storage: WeightStorage = "cache",
        merge: Merge | None = None,
        runner: ShardRunner | None = None,
    ) -> PreparedModel:
        """Return a folder that vLLM loads: the checkpoint's own if it is one already, else its conversion.

        `storage` says where the converted weights go. With "cache" they are written unless they are there already,
        and with "file" they are written again in any case. With "memory" they stay in the checkpoint. "auto" is
        "cache" where they fit on the disk, and "memory" where they do not. A `runner` writes the shards elsewhere.
        """
        source, checkpoint = source_and_location(checkpoint)
        if merge:
            require_mergeable(source, storage)
        if source.hugging_face:
            require_options_suit_hugging_face(source, options, storage)
            if "://" not in source.name:
                return PreparedModel(Path(source.name), converted=False)
        layout = self._layout
        key = source_key(source, options, storage, merge.adapter if merge else None)
        with writing_to(layout.root):
            for folder in (layout.models, layout.sources, layout.staging, layout.locks):
                folder.mkdir(parents=True, exist_ok=True)
            writer = _Writer(progress, runner)
            with layout.lock(key):
                record = SourceRecord() if storage == "file" else read_source_record(layout.sources / key)
                recorded_folder = self._recorded_folder(record, source)
                if recorded_folder and (source.hugging_face or record.get("revision") == CONVERTER_REVISION):
                    return PreparedModel(recorded_folder, converted=False, notes=tuple(record.get("notes", ())))
                if source.hugging_face:
                    prepared = self._publish(key, [source], partial(write_mirror, source))
                else:
                    plan = plan_for_cache(layout, source, options)
                    try:
                        if merge:
                            inputs = [source, merge.adapter]
                            prepared = self._convert(merge.apply(plan), inputs, writer, reuse=storage != "file")
                        else:
                            prepared = self._folder_for(plan, checkpoint, source, writer, storage, recorded_folder)
                    except NoSpaceError:
                        if storage != "auto" or merge:
                            raise
                        return self.prepare(checkpoint, options, progress, "memory")
                    prepared = replace(prepared, notes=tuple(plan.notes))
                record = SourceRecord(
                    model=prepared.folder.name,
                    checkpoint=checkpoint,
                    revision=CONVERTER_REVISION,
                    notes=list(prepared.notes),
                )
                write_source_record(layout.sources / key, record)
                return prepared

    def plan_without_weights(self, source: CheckpointSource, options: ConversionOptions) -> ModelPlan:
        """Plan a conversion as `prepare` would, and refuse what it would refuse, but read no weights."""
        return plan_for_cache(self._layout, source, options, for_listing=True)

    def _recorded_folder(self, record: SourceRecord, source: CheckpointSource) -> Path | None:
        """The model that these very files gave before, if it is still there and may be served."""
        name = record.get("model")
        if not name:
            return None
        folder = self._layout.models / name
        if not source.hugging_face and may_be_garbled(folder):
            return None
        return folder if _touch_if_present(folder) else None

    def _folder_for(
        self,
        plan: ModelPlan,
        checkpoint: str,
        source: CheckpointSource,
        writer: _Writer,
        storage: WeightStorage,
        earlier_folder: Path | None,
    ) -> PreparedModel:
        """Keep what an earlier release made of the checkpoint if this plan gives the same, and otherwise convert it."""
        earlier_manifest = read_manifest(earlier_folder) if earlier_folder else None
        if earlier_folder and earlier_manifest and plan_key_of(earlier_manifest) == plan_key(plan):
            return PreparedModel(earlier_folder, converted=False)
        if storage == "memory":
            key = source_key(source, plan.options, storage)
            return self._publish(key, [source], partial(write_without_weights, plan, checkpoint, source))
        return self._convert(plan, [source], writer, reuse=storage != "file")

    def _convert(
        self, plan: ModelPlan, inputs: list[CheckpointSource], writer: _Writer, *, reuse: bool
    ) -> PreparedModel:
        """Convert the checkpoint. With `reuse`, a model of the same content is taken instead, whatever its source."""
        models = self._layout.models
        key = plan_key(plan)
        with self._layout.lock(key):
            # Only where a model of the same plan exists is it worth reading the weights just to name them.
            if reuse and any(models.glob(f"{key}-*")):
                folder = models / f"{key}-{read_weights_digest(plan)}"
                _refuse_if_changed(inputs)
                if _touch_if_present(folder):
                    return PreparedModel(folder, converted=False)
            return self._publish(key, inputs, partial(writer.write, plan, inputs), resumable=writer.can_resume(plan))

    def _publish(
        self, key: str, inputs: list[CheckpointSource], write: Callable[[Path], str], *, resumable: bool = False
    ) -> PreparedModel:
        """Add the model `<key>-<digest>`, where `write` fills a folder and returns the digest.

        The caller holds the lock of `key`.
        """
        with staging_folder(self._layout.staging / key, resumable=resumable) as staging:
            digest = write(staging)
            _refuse_if_changed(inputs)
            folder = self._layout.models / f"{key}-{digest}"
            publish_or_repair(staging, folder)
        return PreparedModel(folder, converted=True)

    def adapters_folder(self, model: str, base_fingerprint: str) -> Path:
        """The folder for a served model's adapters. It comes reserved, and is leased and pruned as a model's is."""
        layout = self._layout
        folder = layout.adapters / digest_of([model, base_fingerprint])
        with writing_to(layout.root):
            for path in (folder, layout.staging, layout.locks):
                path.mkdir(parents=True, exist_ok=True)
        self.reserve(folder)
        return folder

    def reserve(self, folder: Path) -> None:
        """Keep a model from being pruned in the moments before a lease is taken on it."""
        layout = self._layout
        if not layout.is_entry(folder):
            return
        with writing_to(layout.root):
            layout.reservation_file(folder).touch()
            # The file is made here, so that a node that may only read can take its lease.
            open(layout.lease_file(folder), "ab").close()

    def lease(self, folder: Path) -> IO[bytes] | None:
        """Keep a model from being pruned until the result is closed, or its process ends in whatever way.

        Returns None for a folder that is not in the cache.
        """
        layout = self._layout
        if not layout.is_entry(folder) or not folder.exists():
            return None
        path = layout.lease_file(folder)
        lease = open(path, "rb" if path.exists() else "w+b")  # noqa: SIM115
        fcntl.flock(lease, fcntl.LOCK_SH)
        if os.access(layout.locks, os.W_OK):
            layout.reservation_file(folder).unlink(missing_ok=True)
        return lease

    def entries(self) -> list[CacheEntry]:
        return list_entries(self._layout)

    def prune(self, unused_for_s: float = 0) -> list[CacheEntry]:
        """Remove the models that nothing serves and the remains of killed conversions. Returns the models removed."""
        return prune_cache(self._layout, unused_for_s)

    def remove_if_unused(self, name: str) -> bool:
        """Remove one model, unless it is leased. Returns whether it is gone."""
        return remove_if_unused(self._layout, self._layout.models / name)

    def model_named(self, name: str) -> PreparedModel | None:
        folder = self._layout.models / name
        return PreparedModel(folder, converted=False) if _touch_if_present(folder) else None

    @property
    def version_records(self) -> VersionRecords:
        return VersionRecords(str(self._layout.versions))


def source_and_location(checkpoint: str | CheckpointSource) -> tuple[CheckpointSource, str]:
    """Find a checkpoint, and the location to record for it: as the user gave it, unless that is a run's folder."""
    if isinstance(checkpoint, CheckpointSource):
        return checkpoint, checkpoint.name
    source = locate(checkpoint, accept_hugging_face=True)
    return source, source.name if source.from_run else checkpoint


def _refuse_if_changed(inputs: list[CheckpointSource]) -> None:
    for source in inputs:
        source.refuse_if_changed()


def _touch_if_present(folder: Path) -> bool:
    """Record that a model was used just now, and return whether it exists."""
    try:
        os.utime(folder)
    except FileNotFoundError:
        return False
    except PermissionError:  # Another user's entry serves all the same.
        pass
    return True
