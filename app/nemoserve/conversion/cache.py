"""The conversion cache: folders named by their content, published by rename, and never changed afterwards.

v1/models/<plan>-<weights>/   a model. <plan> digests all but the weights' bytes, and <weights> digests those
                              (or, in a folder that leaves them in the checkpoint, where they are: see `direct`)
v1/adapters/<scope>/          the adapters of one served model: see `adapters.store`
v1/sources/<fingerprint>      which model these files, unchanged since, and these options gave
v1/staging/<plan>/            a conversion under way, or the remains of a killed one
v1/locks/                     a lock for each plan, and a lease and a reservation for each model
"""

import fcntl
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

from blake3 import blake3

from nemoserve.checkpoint.source import MODULE_FILE, CheckpointSource, locate, stamps
from nemoserve.config import WeightStorage
from nemoserve.conversion.in_memory import write_without_weights
from nemoserve.conversion.manifest import build_manifest, digest_of, may_be_garbled
from nemoserve.conversion.model_plan import ConversionOptions, ModelPlan, plan_model, require_options_suit_hugging_face
from nemoserve.conversion.streaming import stream_weights
from nemoserve.conversion.writing import Progress, durable_file, require_space, write_plan, writing_to
from nemoserve.errors import NoSpaceError
from nemoserve.storage.blobs import Blob, Tree

LAYOUT = "v1"
# Raise it when a correction changes what the same source converts to, so that sources are looked at afresh.
CONVERTER_REVISION = 1
RESERVATION_S = 600
_COPY_BYTES = 16 * 2**20


@dataclass(frozen=True)
class PreparedModel:
    folder: Path
    converted: bool  # False for a hit, and for a model that needs no conversion.


@dataclass(frozen=True)
class CacheEntry:
    folder: Path
    size: int
    last_used: float
    in_use: bool
    sources: list[str]


class Cache:
    def __init__(self, root: Path) -> None:
        self._root = root.expanduser().absolute()
        self._models, self._adapters, self._sources, self._staging, self._locks = (
            self._root / LAYOUT / name for name in ("models", "adapters", "sources", "staging", "locks")
        )

    def prepare(
        self,
        checkpoint: str,
        options: ConversionOptions,
        progress: Progress | None = None,
        storage: WeightStorage = "cache",
    ) -> PreparedModel:
        """A folder that vLLM loads: the checkpoint's own if it is one already, else its conversion."""
        located = locate(checkpoint, accept_hugging_face=True)
        if located.hugging_face:
            require_options_suit_hugging_face(located, options, storage)
            if "://" not in located.name:
                return PreparedModel(Path(located.name), converted=False)
        source = self._sources / _source_key(located, options, storage)
        with writing_to(self._root):
            for folder in (self._models, self._sources, self._staging, self._locks):
                folder.mkdir(parents=True, exist_ok=True)
            with self._locked(source.name):
                remembered = _read_source(source).get("model")
                if remembered and not located.hugging_face and may_be_garbled(self._models / remembered):
                    remembered = None
                if remembered and storage != "file" and self._touch(self._models / remembered):
                    return PreparedModel(self._models / remembered, converted=False)
                if located.hugging_face:
                    prepared = self._mirror(located, source.name)
                elif storage == "memory":
                    plan = plan_model(located, options, scratch=self._staging)
                    prepared = self._publish(
                        source.name, located, partial(write_without_weights, plan, checkpoint, located)
                    )
                else:
                    try:
                        prepared = self._convert(located, options, progress, reuse=storage != "file")
                    except NoSpaceError:
                        if storage != "auto":
                            raise
                        return self.prepare(checkpoint, options, progress, "memory")
                record = json.dumps({"model": prepared.folder.name, "checkpoint": checkpoint})
                source.with_suffix(".new").write_text(record)
                source.with_suffix(".new").rename(source)
                return prepared

    def _convert(
        self, located: CheckpointSource, options: ConversionOptions, progress: Progress | None, reuse: bool
    ) -> PreparedModel:
        plan = plan_model(located, options, scratch=self._staging)
        manifest = build_manifest(plan, {})
        plan_key = digest_of([manifest[section] for section in ("options", "tensors", "files")])
        with self._locked(plan_key):
            # Only where a model of the same plan exists is it worth reading the weights just to name them.
            if reuse and any(self._models.glob(f"{plan_key}-*")):
                folder = self._models / f"{plan_key}-{digest_of(_tensor_digests(plan))}"
                located.refuse_if_changed()
                if self._touch(folder):
                    return PreparedModel(folder, converted=False)

            def write(staging: Path) -> str:
                tensors = write_plan(plan, staging, progress)["tensors"]
                return digest_of({name: tensor["blake3"] for name, tensor in tensors.items()})

            return self._publish(plan_key, located, write)

    def _mirror(self, located: CheckpointSource, key: str) -> PreparedModel:
        """Copy a Hugging Face model out of an object store. The caller holds the lock of `key`."""
        return self._publish(key, located, partial(_copy, _mirrored_files(located)))

    def _publish(self, key: str, located: CheckpointSource, write: Callable[[Path], str]) -> PreparedModel:
        staging = self._staging / key
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir()
        try:
            folder = self._models / f"{key}-{write(staging)}"
            located.refuse_if_changed()
            if not folder.exists():
                staging.rename(folder)
            else:  # The same bytes, unless the old files were damaged, so whoever is reading them loses nothing.
                for file in [path for path in staging.rglob("*") if path.is_file()]:
                    place = folder / file.relative_to(staging)
                    place.parent.mkdir(exist_ok=True)
                    file.rename(place)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        return PreparedModel(folder, converted=True)

    def _touch(self, folder: Path) -> bool:
        try:
            os.utime(folder)
        except FileNotFoundError:
            return False
        except PermissionError:  # Another user's entry serves all the same.
            pass
        return True

    def adapters_folder(self, model: str, base_fingerprint: str) -> Path:
        """It comes reserved, and is leased and pruned as a model's folder is."""
        folder = self._adapters / digest_of([model, base_fingerprint])
        with writing_to(self._root):
            for each in (folder, self._staging, self._locks):
                each.mkdir(parents=True, exist_ok=True)
        self.reserve(folder)
        return folder

    def reserve(self, folder: Path) -> None:
        """Keep a model from being pruned in the moments before a lease is taken on it."""
        if folder.parent in (self._models, self._adapters):
            with writing_to(self._root):
                (self._locks / f"{folder.name}.reserved").touch()
                open(self._locks / folder.name, "ab").close()  # So that a node that may only read can take its lease.

    def lease(self, folder: Path) -> IO[bytes] | None:
        """Keep a model from being pruned until the result is closed, or its process ends in whatever way."""
        if folder.parent not in (self._models, self._adapters) or not folder.exists():
            return None
        lease = open(self._locks / folder.name, "rb" if (self._locks / folder.name).exists() else "w+b")  # noqa: SIM115
        fcntl.flock(lease, fcntl.LOCK_SH)
        if os.access(self._locks, os.W_OK):
            (self._locks / f"{folder.name}.reserved").unlink(missing_ok=True)
        return lease

    def entries(self) -> list[CacheEntry]:
        records = [_read_source(path) for path in self._sources.glob("*")]
        entries = []
        for folder in sorted([*self._models.glob("*"), *self._adapters.glob("*")]):
            with self._locked(folder.name, wait=False) as free:
                sources = sorted({record["checkpoint"] for record in records if record.get("model") == folder.name})
                size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
                entries.append(
                    CacheEntry(folder, size, folder.stat().st_mtime, not free or self._reserved(folder), sources)
                )
        return entries

    def prune(self, unused_for_s: float = 0) -> list[CacheEntry]:
        """Remove the models that nothing serves and the remains of killed conversions. Returns the models removed."""
        removed = []
        with writing_to(self._root):
            for entry in self.entries():
                with self._locked(entry.folder.name, wait=False) as free:
                    if free and not self._reserved(entry.folder) and time.time() - entry.last_used >= unused_for_s:
                        entry.folder.rename(self._staging / entry.folder.name)  # So that half of it never looks whole.
                        removed.append(entry)
            for remains in self._staging.glob("*"):
                with self._locked(remains.name, wait=False) as free:
                    if free:
                        shutil.rmtree(remains)
            for source in self._sources.glob("*"):
                if (model := _read_source(source).get("model")) and not (self._models / model).exists():
                    source.unlink(missing_ok=True)
        return removed

    def _reserved(self, folder: Path) -> bool:
        try:
            return time.time() - (self._locks / f"{folder.name}.reserved").stat().st_mtime < RESERVATION_S
        except FileNotFoundError:
            return False

    @contextmanager
    def _locked(self, name: str, *, wait: bool = True) -> Iterator[bool]:
        """The kernel releases these locks when their holder dies, so none is ever stale."""
        with open(self._locks / name, "a+b") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
                held = True
            except BlockingIOError:
                held = False
            yield held


def _source_key(located: CheckpointSource, options: ConversionOptions, storage: WeightStorage) -> str:
    files = [stamps(files) for files in (located.content, located.beside, options.tokenizer or {})]
    facts = [CONVERTER_REVISION, files, options.record()]
    if storage == "memory":
        facts.append("memory")
    # The first release left subfolders out of a mirror. Such a one must not be found again.
    if located.hugging_face and any("/" in name for name in _mirrored_files(located)):
        facts.append("with subfolders")
    return digest_of(facts)


def _mirrored_files(located: CheckpointSource) -> Tree:
    assert not isinstance(located.content, Blob)
    return {name: blob for name, blob in located.content.items() if "/" not in name or MODULE_FILE.fullmatch(name)}


def _read_source(path: Path) -> dict[str, str]:
    """A record is only a shortcut, so a lost or torn one counts as none."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, ValueError):
        return {}


def _tensor_digests(plan: ModelPlan) -> dict[str, str]:
    digests = {target.name: blake3() for target in plan.weights.targets}
    with closing(stream_weights(plan)) as slices:
        for target, data in slices:
            digests[target.name].update(data)
    return {name: digest.hexdigest() for name, digest in digests.items()}


def _copy(files: Tree, folder: Path) -> str:
    require_space(folder, sum(blob.size for blob in files.values()))
    digest = blake3()
    for name, blob in sorted(files.items()):
        (folder / name).parent.mkdir(exist_ok=True)
        with blob.open() as source, durable_file(folder / name) as write:
            while data := source.read(_COPY_BYTES):
                digest.update(data)
                write(data)
    return digest.hexdigest(16)
