"""From a model's settings to the folder that its engine loads."""

from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

from nemoserve.adapters.base import AdapterBase
from nemoserve.adapters.sources import conflict_message, list_sources
from nemoserve.adapters.store import AdapterStore
from nemoserve.config import ModelArgs, cache_root
from nemoserve.conversion.cache import Cache, PreparedModel
from nemoserve.conversion.model_plan import ConversionOptions, resolve_options
from nemoserve.conversion.writing import Progress
from nemoserve.engine.devices import resolve_device
from nemoserve.errors import ConfigError, did_you_mean
from nemoserve.protocol.calls import AdapterRef
from nemoserve.storage.addresses import is_address, require_well_formed

_BY_RANGE = ("float16", "bfloat16", "float32")
_DTYPE_SPELLINGS = {"half": "float16", "float": "float32"}


def conversion_options(args: ModelArgs) -> ConversionOptions:
    # `dtype` is left to the engine, so that one conversion serves in any.
    return resolve_options(
        model_type=args.model_type,
        tokenizer=args.tokenizer,
        training_config=args.training_config,
        overrides=args.overrides,
    )


def prepare_folder(args: ModelArgs, progress: Progress | None = None) -> PreparedModel:
    """The folder is reserved, so that no pruning takes it before its lease is taken."""
    if args.cache_dir and is_address(args.cache_dir):
        raise ConfigError(f"args.cache_dir: {args.cache_dir} is not a folder. Mount the storage, and give its path.")
    for location in filter(None, [args.adapter_dir, *args.adapters.values()]):
        require_well_formed(location)
    cache = Cache(cache_root(args.cache_dir))
    prepared = cache.prepare(args.checkpoint, conversion_options(args), progress, args.weight_storage)
    cache.reserve(prepared.folder)
    return prepared


def adapter_dtype(args: ModelArgs, folder: Path, base: AdapterBase) -> str:
    """The dtype of the least range among those in which the engine may hold an adapter, or compute with it."""
    own = _auto_dtype(args, folder, base) if args.dtype == "auto" else _DTYPE_SPELLINGS.get(args.dtype, args.dtype)
    return next(dtype for dtype in _BY_RANGE if dtype in (own, args.engine.get("lora_dtype")))


def _auto_dtype(args: ModelArgs, folder: Path, base: AdapterBase) -> str:
    """vLLM never leaves `auto` in float32."""
    if resolve_device(args) == "cuda":  # A GPU older than Ampere has no bfloat16, and which one comes is not known.
        return "float16"
    stored = base.config.get("dtype") or base.config.get("torch_dtype")
    if stored in ("bfloat16", "float16"):
        return str(stored)
    is_causal = any(name.endswith("ForCausalLM") for name in base.config.get("architectures") or ())
    pools = not is_causal or args.engine.get("runner") == "pooling" or (folder / "modules.json").exists()
    return "float16" if pools else "bfloat16"


class AdapterConverter:
    """For a run that takes its adapters as they are at its start. A served model's are followed by its Converter."""

    def __init__(self, args: ModelArgs, folder: Path, max_rank: int) -> None:
        base = AdapterBase.from_folder(folder)
        self._fingerprint = base.fingerprint
        home = Cache(cache_root(args.cache_dir)).adapters_folder("not served", base.fingerprint)
        self._store = AdapterStore(home, base, max_rank, adapter_dtype(args, folder, base))
        self._claims = list_sources(args.adapters, args.adapter_dir)

    def convert(self, name: str) -> tuple[AdapterRef, int]:
        """The adapter and its rank."""
        if name not in self._claims:
            raise ConfigError(f"There is no adapter {name[:200]!r}.{did_you_mean(name[:200], self._claims)}")
        if len(sources := self._claims[name]) > 1:
            raise ConfigError(conflict_message(name, sources))
        version, rank = self._store.convert(sources[0].locate())
        return AdapterRef(name, version, str(self._store.versions / version), self._fingerprint), rank


def lease_from_cache(args: ModelArgs, folder: Path, adapters: Iterable[AdapterRef] = ()) -> ExitStack:
    """Keep a model and these adapters from being pruned, until the result is closed or the process ends."""
    cache, leases = Cache(cache_root(args.cache_dir)), ExitStack()
    for each in {folder, *(Path(adapter.folder).parent.parent for adapter in adapters)}:
        if lease := cache.lease(each):
            leases.enter_context(lease)
    return leases
