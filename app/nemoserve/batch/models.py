"""A model made ready for a batch, and what tells whether it is still the one that gave the earlier records."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from nemoserve.adapters.sources import NOT_THE_ADAPTERS_FAULT
from nemoserve.config import ModelArgs
from nemoserve.conversion.manifest import digest_of
from nemoserve.conversion.shard_jobs import ShardRunner
from nemoserve.engine.devices import resolve_device
from nemoserve.engine.model_folder import AdapterConverter
from nemoserve.engine.options import lora_options
from nemoserve.engine.sizing.model_shape import ModelShape
from nemoserve.errors import NemoserveError
from nemoserve.following.identity import content_of
from nemoserve.following.run import starting_point
from nemoserve.protocol.calls import AdapterRef

# These change how a batch runs, and not what it answers. People adjust them after a run has failed.
_TUNING_OPTIONS = {
    "cpu_offload_gb",
    "disable_log_stats",
    "enable_chunked_prefill",
    "enable_prefix_caching",
    "enforce_eager",
    "gpu_memory_utilization",
    "kv_cache_memory_bytes",
    "max_cpu_loras",
    "max_loras",
    "max_num_batched_tokens",
    "max_num_seqs",
}


@dataclass(frozen=True)
class BatchModel:
    """A converted model, with those of its adapters that the batch's lines name."""

    name: str
    args: ModelArgs
    folder: Path
    shape: ModelShape
    adapters: dict[str, AdapterRef | str]  # Each is converted, or is the reason why it could not be.
    fingerprint: str  # It changes whenever the model's answers could.
    url: str | None = None  # Set if the model lies in a bucket.

    @property
    def converted_adapters(self) -> list[AdapterRef]:
        return [adapter for adapter in self.adapters.values() if isinstance(adapter, AdapterRef)]

    def fingerprint_of(self, adapter_name: str | None) -> str:
        """The fingerprint of the model with this adapter, or with none. It is stored in a batch's progress."""
        if adapter_name is None:
            return digest_of([self.fingerprint, True])
        adapter = self.adapters[adapter_name]
        return digest_of([self.fingerprint, adapter.version if isinstance(adapter, AdapterRef) else False])


def prepare_batch_model(
    name: str, args: ModelArgs, adapter_names: Collection[str], runner: ShardRunner | None = None
) -> BatchModel:
    prepared = starting_point(name, args, runner=runner).model
    folder, url = prepared.folder, prepared.url
    shape = ModelShape.from_folder(folder, url)
    shape.check(args, resolve_device(args))
    adapters: dict[str, AdapterRef | str] = dict.fromkeys(adapter_names, f"The model {name!r} has no adapters.")
    if adapter_names and args.has_adapters:
        converter = AdapterConverter(args, folder, lora_options(args, shape)["max_lora_rank"], url)
        adapters = {adapter: _convert_adapter(converter, name, adapter) for adapter in adapter_names}
    fingerprint = digest_of([content_of(folder, url), _settings_that_change_answers(args)])
    return BatchModel(name, args, folder, shape, adapters, fingerprint, url)


def _convert_adapter(converter: AdapterConverter, model_name: str, adapter_name: str) -> AdapterRef | str:
    try:
        adapter, _rank = converter.convert(adapter_name)
    except NOT_THE_ADAPTERS_FAULT:
        raise  # No fault of the lines, so the batch stops and can go on later.
    except NemoserveError as error:
        return str(error)
    return adapter._replace(name=f"{model_name}:{adapter_name}")


def _settings_that_change_answers(args: ModelArgs) -> dict[str, object]:
    settings = args.model_dump(include={"dtype", "quantization", "max_model_len", "input_prefixes"})
    return settings | {key: value for key, value in args.engine.items() if key not in _TUNING_OPTIONS}
