"""A model made ready for a batch, and what tells whether it is still the one that gave the earlier records."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from nemoserve.adapters.sources import NOT_THE_ADAPTERS_FAULT
from nemoserve.config import ModelArgs
from nemoserve.conversion.manifest import digest_of, read_manifest
from nemoserve.engine.devices import resolve_device
from nemoserve.engine.model_folder import AdapterConverter, prepare_folder
from nemoserve.engine.options import lora_options
from nemoserve.engine.sizing.model_shape import ModelShape
from nemoserve.errors import NemoserveError
from nemoserve.protocol.calls import AdapterRef

# These change how a batch runs, and not what it answers. People adjust them after a run has failed.
_TUNING = frozenset(
    """gpu_memory_utilization kv_cache_memory_bytes max_num_seqs max_num_batched_tokens enforce_eager max_loras
    max_cpu_loras cpu_offload_gb enable_prefix_caching enable_chunked_prefill disable_log_stats""".split()
)


@dataclass(frozen=True)
class BatchModel:
    name: str
    args: ModelArgs
    folder: Path
    shape: ModelShape
    adapters: dict[str, AdapterRef | str]  # Those that lines name, each converted or with the reason why not.
    fingerprint: str

    def fingerprint_of(self, adapter: str | None) -> str:
        found = None if adapter is None else self.adapters[adapter]
        return digest_of([self.fingerprint, found.version if isinstance(found, AdapterRef) else found is None])


def prepare_batch_model(name: str, args: ModelArgs, adapter_names: Collection[str]) -> BatchModel:
    folder = prepare_folder(args).folder
    shape = ModelShape.from_folder(folder)
    shape.check(args, resolve_device(args))
    adapters: dict[str, AdapterRef | str] = dict.fromkeys(adapter_names, f"The model {name!r} has no adapters.")
    if adapter_names and args.has_adapters:
        converter = AdapterConverter(args, folder, lora_options(args, shape)["max_lora_rank"])
        for adapter in adapter_names:
            try:
                adapters[adapter] = converter.convert(adapter)[0]._replace(name=f"{name}:{adapter}")
            except NOT_THE_ADAPTERS_FAULT:
                raise  # No fault of the lines, so the batch stops and can go on later.
            except NemoserveError as error:
                adapters[adapter] = str(error)
    settings = args.model_dump(include={"dtype", "quantization", "max_model_len", "input_prefixes"})
    settings |= {key: value for key, value in args.engine.items() if key not in _TUNING}
    return BatchModel(name, args, folder, shape, adapters, digest_of([_content(folder), settings]))


def _content(folder: Path) -> object:
    manifest = read_manifest(folder)
    if manifest and all(tensor["blake3"] for tensor in manifest["tensors"].values()):
        return [manifest["tensors"], manifest["files"]]
    return sorted(
        (file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in folder.iterdir() if file.is_file()
    )
