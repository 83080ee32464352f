"""From a model's settings to the options and the environment variables of its vLLM engine."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from nemoserve.adapters.base import AdapterBase
from nemoserve.config import LORA_RANKS, Device, ModelArgs, cache_root
from nemoserve.conversion.caches import model_files
from nemoserve.conversion.hf_files import TEMPLATE_FILE
from nemoserve.conversion.in_memory import has_no_weights
from nemoserve.conversion.manifest import manifest_in
from nemoserve.engine.adapter_kinds import adapter_options
from nemoserve.engine.parsers import parser_options
from nemoserve.engine.sizing.kv_cache import SPARE_TOKENS
from nemoserve.engine.sizing.model_shape import ModelShape
from nemoserve.engine.vllm_internals.kv_zeroing import ZERO_KV_BLOCKS_VARIABLE
from nemoserve.engine.vllm_internals.loader import LOAD_FORMAT
from nemoserve.json_types import JsonObject
from nemoserve.storage.node_cache import NodeCache

GPU_MEMORY_SHARE = 0.9
_CPU_KV_CACHE_BYTES = 2 * 2**30
# No lower than vLLM's own defaults for `max_num_seqs`.
_DEFAULT_SEQUENCES = {"cuda": 1024, "cpu": 128, "neuron": 256}

_DEFAULT_LORA_RANK = 64
# What one worker may spend on adapters by default: on its device for those in a batch, and in RAM for all loaded ones.
_BATCHED_ADAPTERS_BYTES = 2 * 2**30
_LOADED_ADAPTERS_BYTES = 8 * 2**30
_MIN_BATCHED_ADAPTERS = 4
_MAX_BATCHED_ADAPTERS = 32
_MAX_LOADED_ADAPTERS = 512

# These are named and not imported, since vLLM loads them in its own processes.
_WORKER_EXTENSION = "nemoserve.engine.vllm_internals.worker.WorkerExtension"
_BUNDLE_EXECUTOR = "nemoserve.engine.vllm_internals.ray_executor.BundleExecutor"
# For a model with a vision tower and no image processor.
_TEXT_ONLY = {"limit_mm_per_prompt": {"image": 0, "video": 0}}


@dataclass(frozen=True)
class Split:
    """An engine's part in a model that has `prefill`."""

    is_prefiller: bool
    min_prompt_tokens: int
    build: str  # Engines of one build have the same options, but for those that change no block.


@dataclass(frozen=True)
class EngineSpec:
    """All that a process needs to start one model's engine."""

    folder: Path
    options: JsonObject  # Those of `vllm serve`.
    environment: dict[str, str]  # Defaults: a variable that the node sets itself wins.
    trusts_templates: bool = False  # Whether a client may send a chat template.
    input_prefixes: dict[str, str] = field(default_factory=dict)  # By `input_type`. They override the model's own.
    task: str | None = None  # As the manifest has it. None for a model that nemoserve did not convert.
    device: Device = "cpu"
    url: str | None = None  # If the model is in a bucket, each node fetches it from here into `folder`.
    has_adapters: bool = False
    adapts_experts: bool = False
    trusts_embeddings: bool = False  # Whether a client may send a prompt as embeddings.
    split: Split | None = None

    @property
    def identity(self) -> str:
        """Is equal for engines that compute the same function, so that one may finish another's stream."""
        return " ".join(str(self.options.get(key)) for key in ("model", "dtype", "quantization", "hf_overrides"))

    def with_weights(self, folder: Path, url: str | None) -> "EngineSpec":
        """The spec for another version of the model."""
        options = self.options | {"model": str(folder)}
        if options.get("chat_template") == str(self.folder / TEMPLATE_FILE):
            options["chat_template"] = str(folder / TEMPLATE_FILE)
        return replace(self, folder=folder, url=url, options=options)


def engine_spec(
    args: ModelArgs,
    device: Device,
    folder: Path,
    shape: ModelShape,
    *,
    stage_bundles: bool | None,
    url: str | None = None,
) -> EngineSpec:
    """Works out how to start the engine for the converted model in `folder`.

    `stage_bundles` says whether each bundle of the Ray placement group holds a whole pipeline stage, as opposed to one
    worker. It is None where there is no placement group.
    """
    files = model_files(folder, url)
    manifest = manifest_in(files)
    task = manifest.get("task") if manifest else None
    options = (
        _default_options(args, device, folder, shape, task)
        | (_TEXT_ONLY if manifest is not None and manifest.get("takes_images") is False else {})
        | (parser_options(files, args.engine) if args.detect_parsers and task in (None, "generate") else {})
        | args.engine
        | (adapter_options(AdapterBase.from_files(url or str(folder), files), args) if args.has_adapters else {})
        | _fixed_options(args, device, folder, stage_bundles)
        | ({"load_format": LOAD_FORMAT} if has_no_weights(files) else {})
        | lora_options(args, shape)
    )
    return EngineSpec(
        folder=folder,
        options={key: value for key, value in options.items() if value is not None},
        environment=_environment(
            args, device, NodeCache.that_holds(folder).root if url else cache_root(args.cache_dir)
        ),
        url=url,
        trusts_templates=bool(args.engine.get("trust_request_chat_template")),
        input_prefixes=args.input_prefixes.model_dump(exclude_none=True),
        task=task,
        device=device,
        has_adapters=args.has_adapters,
        adapts_experts=args.adapt_experts,
        trusts_embeddings=bool(args.engine.get("enable_prompt_embeds")),
    )


def sequences_at_once(args: ModelArgs, device: Device) -> int:
    """Returns the most sequences that the engine may have in one batch."""
    return int(args.engine.get("max_num_seqs", _DEFAULT_SEQUENCES[device]))


def lora_options(args: ModelArgs, shape: ModelShape) -> JsonObject:
    """Returns vLLM's LoRA options. Unless the user says how many adapters to keep, that follows from their size."""
    if not args.has_adapters:
        return {}
    wanted_rank = args.engine.get("max_lora_rank", _DEFAULT_LORA_RANK)
    rank = min(supported for supported in LORA_RANKS if supported >= wanted_rank)
    adapter_bytes = max(1, shape.worker_adapter_bytes(args, rank))
    batched = args.engine.get("max_loras", _default_batched_adapters(args, adapter_bytes))
    loaded = args.engine.get("max_cpu_loras", min(_MAX_LOADED_ADAPTERS, _LOADED_ADAPTERS_BYTES // adapter_bytes))
    return {
        "max_lora_rank": rank,
        "max_loras": batched,
        "max_cpu_loras": max(loaded, batched) + 1,  # A new adapter is loaded before another is evicted.
        "trust_request_chat_template": True,  # For the adapters' own templates. The replica refuses those of clients.
    }


def cpu_kv_cache_bytes(args: ModelArgs, shape: ModelShape) -> int:
    """Sizes a CPU worker's KV cache: for a full batch if that takes little, and always for one longest sequence."""
    sequence_bytes = shape.worker_kv_bytes_per_token(args) * (shape.served_length(args) + SPARE_TOKENS)
    if not sequence_bytes:  # The model's config does not give its sizes.
        return _CPU_KV_CACHE_BYTES
    batch_bytes = sequence_bytes * sequences_at_once(args, "cpu")
    return max(sequence_bytes, min(batch_bytes, _CPU_KV_CACHE_BYTES))


def _default_batched_adapters(args: ModelArgs, adapter_bytes: int) -> int:
    affordable = max(_MIN_BATCHED_ADAPTERS, _BATCHED_ADAPTERS_BYTES // adapter_bytes)
    count = min(affordable, _MAX_BATCHED_ADAPTERS)
    if args.adapter_dir:
        return count
    # One more than are named, for the new version of an adapter whose old version is still in use.
    return min(count, len(args.adapters) + 1)


def _default_options(args: ModelArgs, device: Device, folder: Path, shape: ModelShape, task: str | None) -> JsonObject:
    """Returns the options that the user may override under `engine`."""
    # With no domain listed vLLM would fetch an image from any, so one is listed that cannot exist.
    options: JsonObject = {"allowed_media_domains": ["nemoserve.invalid"]}
    if task == "rerank":
        options["chat_template"] = str(folder / TEMPLATE_FILE)  # For scoring, vLLM takes only one that it is given.
    if device != "neuron":  # Else `priority` is ignored. Requests of one priority still go in order of arrival.
        options["scheduling_policy"] = "priority"
    if device == "cuda":
        options["gpu_memory_utilization"] = round(GPU_MEMORY_SHARE * args.gpu_fraction, 4)
    if device == "cpu":
        options["enforce_eager"] = True  # Compiling needs a C++ compiler, and stalls the first request.
        if "gpu_memory_utilization" not in args.engine:  # Left alone, the KV cache takes most of the RAM.
            options["kv_cache_memory_bytes"] = cpu_kv_cache_bytes(args, shape)
    return options


def _fixed_options(args: ModelArgs, device: Device, folder: Path, stage_bundles: bool | None) -> JsonObject:
    """Returns the options that follow from the model's other settings, and so win over `engine`."""
    return {
        "model": str(folder),
        "dtype": args.dtype,
        "max_model_len": args.max_model_len,
        "quantization": args.quantization,
        "tensor_parallel_size": args.tensor_parallel_size,
        "pipeline_parallel_size": args.pipeline_parallel_size,
        "distributed_executor_backend": _executor_backend(args, device, stage_bundles),
        "worker_extension_cls": _WORKER_EXTENSION,
    }


def _executor_backend(args: ModelArgs, device: Device, stage_bundles: bool | None) -> str:
    if args.workers == 1:
        return "uni"
    if device == "neuron" or stage_bundles is None:
        return "mp"
    if device == "cuda" and not stage_bundles:
        return "ray"
    return _BUNDLE_EXECUTOR


def _environment(args: ModelArgs, device: Device, cache: Path) -> dict[str, str]:
    environment = {
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
        "VLLM_MAX_STOP_STRINGS": "64",  # vLLM's 4 would have to cover the model's own stops too.
    }
    if args.has_adapters:
        environment[ZERO_KV_BLOCKS_VARIABLE] = "1"
    if device == "cuda":
        # In the cache, what vLLM compiles outlives the pod and serves the other replicas too.
        environment["VLLM_CACHE_ROOT"] = str(cache / "vllm")
    if device == "cpu":
        if args.engine.get("enforce_eager", True):
            environment["TORCH_COMPILE_DISABLE"] = "1"
        environment |= {
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # Else the engine core spins on one core and its worker on another.
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # Else every replica of a node binds to the same cores.
        }
    return environment
