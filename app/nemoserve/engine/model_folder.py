"""From a model's settings to the folders in the cache that its engine loads: the model's own, and its adapters'."""

import logging
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from nemoserve.adapters.base import AdapterBase
from nemoserve.adapters.bucket_store import BucketAdapterStore
from nemoserve.adapters.merging import plan_merge
from nemoserve.adapters.sources import conflict_message, list_sources
from nemoserve.adapters.store import AdapterStore
from nemoserve.checkpoint.source import CheckpointSource, locate, passing_over_deleted
from nemoserve.config import ModelArgs, cache_root
from nemoserve.conversion.bucket_cache import BucketCache, keep_in_use
from nemoserve.conversion.cache import Cache, Merge, PreparedModel
from nemoserve.conversion.caches import model_files, open_cache
from nemoserve.conversion.options import ConversionOptions, resolve_options
from nemoserve.conversion.progress import Progress
from nemoserve.conversion.shard_jobs import ShardRunner
from nemoserve.engine.adapter_kinds import as_served
from nemoserve.engine.devices import resolve_device
from nemoserve.errors import ConfigError, did_you_mean
from nemoserve.protocol.calls import AdapterRef
from nemoserve.storage.addresses import require_well_formed

logger = logging.getLogger(__name__)

_DTYPES_NARROWEST_FIRST = ("float16", "bfloat16", "float32")  # By the range of values that each can hold.
_DTYPE_ALIASES = {"half": "float16", "float": "float32"}
_MAX_QUOTED_NAME_LENGTH = 200


def conversion_options(args: ModelArgs) -> ConversionOptions:
    """Picks out the settings that affect conversion. `dtype` is left to the engine, so one conversion serves in any."""
    return resolve_options(
        model_type=args.model_type,
        tokenizer=args.tokenizer,
        training_config=args.training_config,
        overrides=args.overrides,
        harmless_settings=args.harmless_settings,
        image_processor=args.image_processor,
    )


def prepare_folder(
    args: ModelArgs, progress: Progress | None = None, runner: ShardRunner | None = None
) -> PreparedModel:
    """Converts the checkpoint, unless the cache has it already.

    The folder is then reserved, so that it cannot be pruned before `lease_from_cache` protects it.
    """
    return prepare_source_and_folder(args, progress, runner)[1]


def prepare_source_and_folder(
    args: ModelArgs, progress: Progress | None = None, runner: ShardRunner | None = None
) -> tuple[CheckpointSource, PreparedModel]:
    """As `prepare_folder`, for a caller that must know which checkpoint that was."""
    require_well_formed_adapters(args)
    return passing_over_deleted(
        find=lambda: locate(args.checkpoint, accept_hugging_face=True),
        read=lambda source: (source, prepare_source(args, source, progress, runner)),
    )


def require_well_formed_adapters(args: ModelArgs) -> None:
    for location in (args.adapter_dir, *args.adapters.values()):
        if location:
            require_well_formed(location)


def prepare_source(
    args: ModelArgs, source: CheckpointSource, progress: Progress | None, runner: ShardRunner | None
) -> PreparedModel:
    cache = open_cache(args.cache_dir)
    options = replace(conversion_options(args), require_finite=args.follow is not None)
    storage = "cache" if args.follow else args.weight_storage
    checkpoint = source if source.from_run or args.follow else args.checkpoint
    prepared = cache.prepare(checkpoint, options, progress, storage, _merge_of(args), runner)
    if isinstance(cache, Cache):
        cache.reserve(prepared.folder)
    for note in prepared.notes:
        logger.warning("%s: %s", args.checkpoint, note)
    return prepared


def _merge_of(args: ModelArgs) -> Merge | None:
    if args.merge is None:
        return None
    adapter = locate(args.merge)
    return Merge(adapter, lambda plan: plan_merge(plan, adapter, scratch=None, check_values=True))


def lease_from_cache(
    args: ModelArgs, folder: Path, adapters: Iterable[AdapterRef] = (), url: str | None = None
) -> ExitStack:
    """Keeps a model and these adapters from being pruned, until the result is closed or the process ends."""
    if url:
        return keep_in_use([url, *{adapter.folder.rpartition("/versions/")[0] for adapter in adapters}])
    cache = Cache(cache_root(args.cache_dir))
    adapter_stores = {Path(adapter.folder).parent.parent for adapter in adapters}  # Each is in STORE/versions/.
    leases = ExitStack()
    for cache_entry in {folder, *adapter_stores}:
        if lease := cache.lease(cache_entry):
            leases.enter_context(lease)
    return leases


def adapter_base(args: ModelArgs, folder: Path, url: str | None) -> AdapterBase:
    """The model as its adapters have to fit it. A model that they cannot be checked against is refused."""
    return as_served(AdapterBase.from_files(url or str(folder), model_files(folder, url)), args)


def open_adapter_store(args: ModelArgs, owner: str, base: AdapterBase, max_rank: int) -> AdapterStore:
    """The place in the cache for the adapters of the served model `owner`."""
    folder = Cache(cache_root(args.cache_dir)).adapters_folder(owner, base.fingerprint)
    dtype = adapter_dtype(args, base)
    cache = open_cache(args.cache_dir)
    if isinstance(cache, BucketCache):
        return BucketAdapterStore(cache.adapters_address(owner, base.fingerprint), folder, base, max_rank, dtype)
    return AdapterStore(folder, base, max_rank, dtype)


def adapter_dtype(args: ModelArgs, base: AdapterBase) -> str:
    """Returns the narrowest dtype in which the engine may store an adapter or compute with it.

    An adapter's values have to fit in that dtype, or they would overflow.
    """
    if args.dtype == "auto":
        model_dtype = _resolve_auto_dtype(args, base)
    else:
        model_dtype = _DTYPE_ALIASES.get(args.dtype, args.dtype)
    dtypes_in_use = (model_dtype, args.engine.get("lora_dtype"))
    return next(dtype for dtype in _DTYPES_NARROWEST_FIRST if dtype in dtypes_in_use)


def _resolve_auto_dtype(args: ModelArgs, base: AdapterBase) -> str:
    """Predicts what vLLM makes of `dtype: auto`. It always chooses 16 bits, even for float32 weights."""
    if resolve_device(args) == "cuda":  # A GPU older than Ampere has no bfloat16, and which one comes is not known.
        return "float16"
    stored_dtype = base.config.get("dtype") or base.config.get("torch_dtype")
    if stored_dtype in ("bfloat16", "float16"):
        return str(stored_dtype)
    is_causal = any(name.endswith("ForCausalLM") for name in base.config.get("architectures") or ())
    is_pooling_model = not is_causal or args.engine.get("runner") == "pooling" or not base.generates
    return "float16" if is_pooling_model else "bfloat16"


class AdapterConverter:
    """Converts adapters for a run that takes them as they are when it starts, such as a batch or the Python API.

    A served model does not use this. Its conversion actor watches its adapters for changes.
    """

    def __init__(self, args: ModelArgs, folder: Path, max_rank: int, url: str | None = None) -> None:
        base = adapter_base(args, folder, url)
        self._base_fingerprint = base.fingerprint
        self._store = open_adapter_store(args, "not served", base, max_rank)
        self._sources_by_name = list_sources(args.adapters, args.adapter_dir)

    def convert(self, name: str) -> tuple[AdapterRef, int]:
        """Converts the adapter with this name, and returns it with its rank."""
        if name not in self._sources_by_name:
            quoted = name[:_MAX_QUOTED_NAME_LENGTH]
            raise ConfigError(f"There is no adapter {quoted!r}.{did_you_mean(quoted, self._sources_by_name)}")
        sources = self._sources_by_name[name]
        if len(sources) > 1:
            raise ConfigError(conflict_message(name, sources))
        version, rank = self._store.convert(sources[0].locate())
        return AdapterRef(name, version, f"{self._store.versions_location}/{version}", self._base_fingerprint), rank
