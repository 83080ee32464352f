"""The conversion cache in a bucket. Its nodes share nothing else, and each keeps its own copy of what it serves.

v1/models/<source key>-<plan>/   a sealed folder. While it is written, it has a receipt for each finished shard
v1/adapters/<scope>/             the adapters of one served model: see `adapters.bucket_store`
v1/versions/<key>.json           the versions of a model that follows a run: see `version_records`

Each folder has an object `used`, which its users write now and then in the place of a lease.
"""

import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from nemoserve.checkpoint.source import CheckpointSource
from nemoserve.config import WeightStorage, node_cache_root
from nemoserve.conversion.cache import Merge, PreparedModel, source_and_location
from nemoserve.conversion.cache_layout import LAYOUT
from nemoserve.conversion.cache_names import plan_key, read_weights_digest, weights_digest
from nemoserve.conversion.in_memory import files_without_weights
from nemoserve.conversion.manifest import digest_of
from nemoserve.conversion.mirroring import files_to_mirror
from nemoserve.conversion.model_plan import ModelPlan, plan_model
from nemoserve.conversion.options import ConversionOptions, require_mergeable, require_options_suit_hugging_face
from nemoserve.conversion.progress import Progress
from nemoserve.conversion.pruning import CacheEntry
from nemoserve.conversion.shard_jobs import ShardRunner, run_here, write_shards
from nemoserve.conversion.source_records import CONVERTER_REVISION, source_key
from nemoserve.conversion.version_records import VersionRecords
from nemoserve.errors import NemoserveError
from nemoserve.json_types import JsonObject
from nemoserve.storage.blobs import memory_blob
from nemoserve.storage.buckets import RemoteStore, StoredObject
from nemoserve.storage.heartbeat import heartbeat
from nemoserve.storage.node_cache import NodeCache
from nemoserve.storage.sealed_folders import SEAL_FILE, Seal, digests_of, read_seal, upload_sealed, write_seal

USE_INTERVAL_S = 600
IN_USE_FOR_S = 3 * USE_INTERVAL_S
UNFINISHED_KEPT_S = 86400  # Until then, a conversion that was stopped may go on.
_USED = "used"
_RECEIPTS = "receipts"


class BucketCache:
    """The cache under one address, which many processes and clusters may use at once."""

    def __init__(self, url: str) -> None:
        self._store = RemoteStore(url)
        self._root = f"{url}/{LAYOUT}"
        self._models = f"{self._root}/models"

    def prepare(
        self,
        checkpoint: str | CheckpointSource,
        options: ConversionOptions,
        progress: Progress | None = None,
        storage: WeightStorage = "cache",
        merge: Merge | None = None,
        runner: ShardRunner | None = None,
    ) -> PreparedModel:
        """As `Cache.prepare`, but the folder is where a node will have the model once it has fetched it."""
        source, checkpoint = source_and_location(checkpoint)
        if merge:
            require_mergeable(source, storage)
        if source.hugging_face:
            require_options_suit_hugging_face(source, options, storage)
            return self._mirror(checkpoint, source)
        key = source_key(source, options, storage, merge.adapter if merge else None)
        names = self._store.listing(self._models).folders if storage != "file" else []
        for name in names:
            if name.startswith(f"{key}-") and (found := self._find(name)):
                return found

        scratch = node_cache_root()
        scratch.mkdir(parents=True, exist_ok=True)
        plan = plan_model(source, options, scratch)
        plan = merge.apply(plan) if merge else plan
        about = {"checkpoint": checkpoint, "revision": CONVERTER_REVISION, "notes": plan.notes}
        url = f"{self._models}/{key}-{plan_key(plan)}"
        if storage == "memory":
            files = files_without_weights(plan, checkpoint, source)
            upload_sealed({name: memory_blob(name, content) for name, content in files.items()}, url, about)
        elif not options.require_finite and (same_content := self._find_by_content(plan, source, names)):
            return same_content
        else:
            inputs = [source, merge.adapter] if merge else [source]
            shard_runner = runner if runner and len(plan.shards) > 1 else run_here
            self._convert(plan, inputs, url, about, shard_runner, progress, afresh=storage == "file")
        return _prepared(url, about, converted=True)

    def plan_without_weights(self, source: CheckpointSource, options: ConversionOptions) -> ModelPlan:
        return plan_model(source, options, for_listing=True)

    def adapters_address(self, model: str, base_fingerprint: str) -> str:
        return f"{self._root}/adapters/{digest_of([model, base_fingerprint])}"

    def entries(self) -> list[CacheEntry]:
        recorded = {f"models/{name}" for name in self.version_records.models_to_start_on()}
        objects_by_entry = sorted(self._objects_by_entry().items())
        return [self._entry(path, objects, is_recorded=path in recorded) for path, objects in objects_by_entry]

    def remove_if_unused(self, name: str) -> bool:
        """Remove a model of a followed run. It needs no lease: only such runs use it, and they keep records."""
        self._remove(f"models/{name}")
        return True

    def model_named(self, name: str) -> PreparedModel | None:
        url = f"{self._models}/{name}"
        seal = read_seal(url)
        return _prepared(url, seal["about"], converted=False) if seal and self._is_whole(url, seal) else None

    @property
    def version_records(self) -> VersionRecords:
        return VersionRecords(f"{self._root}/versions")

    def prune(self, unused_for_s: float = 0) -> list[CacheEntry]:
        """Remove the entries that nothing has used for so long, finished or not. Returns them."""
        now = time.time()
        unused = [entry for entry in self.entries() if not entry.in_use and now - entry.last_used >= unused_for_s]
        for entry in unused:
            self._remove(entry.folder.as_posix().removeprefix(f"{LAYOUT}/"))
        self._store.abort_unfinished_uploads(self._root, older_than_s=IN_USE_FOR_S)
        return unused

    def _find(self, name: str) -> PreparedModel | None:
        url = f"{self._models}/{name}"
        seal = read_seal(url)
        if seal is None or seal["about"].get("revision") != CONVERTER_REVISION or not self._is_whole(url, seal):
            return None
        _mark_used(url)
        return _prepared(url, seal["about"], converted=False)

    def _is_whole(self, url: str, seal: Seal) -> bool:
        """A bucket's lifecycle rule, or a person, may have deleted some of its files."""
        objects = self._store.objects(url)
        return all(name in objects and objects[name].size == file["size"] for name, file in seal["files"].items())

    def _find_by_content(self, plan: ModelPlan, source: CheckpointSource, names: Sequence[str]) -> PreparedModel | None:
        """A local checkpoint has other dates in each new pod. One in a bucket is not read twice for this."""
        suffix = f"-{plan_key(plan)}"
        seals = {
            name: read_seal(f"{self._models}/{name}") for name in names if name.endswith(suffix) and not plan.remote
        }
        names_by_weights = {seal["about"].get("weights"): name for name, seal in seals.items() if seal}
        if not names_by_weights:
            return None
        name = names_by_weights.get(read_weights_digest(plan))
        source.refuse_if_changed()
        return self._find(name) if name else None

    def _convert(
        self,
        plan: ModelPlan,
        inputs: Sequence[CheckpointSource],
        url: str,
        about: JsonObject,
        runner: ShardRunner,
        progress: Progress | None,
        *,
        afresh: bool,
    ) -> None:
        self._store.write(f"{url}/{_USED}", b"")  # It also shows at once whether we may write.
        self._remove_abandoned()
        receipts = f"{url}/{_RECEIPTS}"
        if afresh:
            self._store.remove(receipts)
        with keep_in_use([url]):
            written = write_shards(plan, inputs, url, receipts, runner, progress)
        digests = dict(written.digests)
        for name, content in written.other_files.items():
            self._store.write(f"{url}/{name}", content)
            digests[name] = digests_of(memory_blob(name, content))
        tensor_digests = {name: tensor["blake3"] for name, tensor in written.manifest["tensors"].items()}
        # No other model may find that of a followed run by its content, since the run will remove it.
        findable = {} if plan.options.require_finite else {"weights": weights_digest(tensor_digests)}
        write_seal(url, digests, about | findable)
        with suppress(NemoserveError):  # They are small, and go with the entry at the latest.
            self._store.remove(receipts)

    def _mirror(self, checkpoint: str, source: CheckpointSource) -> PreparedModel:
        """A Hugging Face model needs no conversion, but every node needs its files."""
        files = files_to_mirror(source)
        identity = {name: file.stamp if file.remote else digests_of(file) for name, file in files.items()}
        name = f"{digest_of(identity)}-copy"
        if found := self._find(name):
            return found
        url = f"{self._models}/{name}"
        about = {"checkpoint": checkpoint, "revision": CONVERTER_REVISION}
        with keep_in_use([url]):
            upload_sealed(files, url, about, before_sealing=source.refuse_if_changed)
        return _prepared(url, about, converted=True)

    def _remove_abandoned(self) -> None:
        """Clear away what killed conversions left long ago. Credentials that may not delete are no reason to stop."""
        with suppress(NemoserveError):
            for path, objects in self._objects_by_entry().items():
                is_unfinished = path.startswith("models/") and SEAL_FILE not in objects
                if is_unfinished and time.time() - _last_written(objects) > UNFINISHED_KEPT_S:
                    self._remove(path)
            self._store.abort_unfinished_uploads(self._root, older_than_s=UNFINISHED_KEPT_S)

    def _remove(self, path: str) -> None:
        """The seal goes first, so that half a model never looks whole."""
        self._store.remove_file(f"{self._root}/{path}/{SEAL_FILE}")
        self._store.remove(f"{self._root}/{path}")

    def _objects_by_entry(self) -> dict[str, dict[str, StoredObject]]:
        entries: dict[str, dict[str, StoredObject]] = defaultdict(dict)
        for path, stored in self._store.objects(self._root).items():
            kind, *rest = path.split("/", 2)
            if kind in ("models", "adapters") and len(rest) == 2:
                entries[f"{kind}/{rest[0]}"][rest[1]] = stored
        return entries

    def _entry(self, path: str, objects: dict[str, StoredObject], *, is_recorded: bool) -> CacheEntry:
        seal = read_seal(f"{self._root}/{path}") if SEAL_FILE in objects else None
        unfinished = ["(unfinished)"] if path.startswith("models/") else []
        return CacheEntry(
            folder=Path(LAYOUT, path),
            size=sum(stored.size for stored in objects.values()),
            last_used=_last_written(objects),
            in_use=is_recorded or time.time() - _last_written(objects) < IN_USE_FOR_S,
            sources=[seal["about"]["checkpoint"]] if seal else unfinished,
        )


def keep_in_use(entries: Sequence[str]) -> ExitStack:
    """Keep the entries at these addresses from being pruned, until the result is closed or the process ends."""
    leases = ExitStack()
    for url in entries:
        leases.enter_context(heartbeat(partial(_mark_used, url), USE_INTERVAL_S))
    return leases


def _mark_used(url: str) -> None:
    with suppress(NemoserveError):  # A node that may only read serves all the same.
        RemoteStore(url).write(f"{url}/{_USED}", b"")


def _prepared(url: str, about: JsonObject, *, converted: bool) -> PreparedModel:
    folder = NodeCache(node_cache_root()).folder_for(url)
    return PreparedModel(folder, converted, tuple(about.get("notes", ())), url)


def _last_written(objects: dict[str, StoredObject]) -> float:
    return max(stored.modified for stored in objects.values())
