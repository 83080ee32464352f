"""From a model's settings to the options and the environment of its vLLM engine."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nemoserve.config import LORA_RANKS, Device, ModelArgs, cache_root
from nemoserve.conversion.hf_files import TEMPLATE_FILE
from nemoserve.conversion.in_memory import reads_its_source
from nemoserve.conversion.manifest import read_manifest
from nemoserve.engine.sizing.kv_cache import SPARE_TOKENS
from nemoserve.engine.sizing.model_shape import ModelShape
from nemoserve.engine.vllm_internals.kv_zeroing import ZERO_KV_BLOCKS
from nemoserve.engine.vllm_internals.loader import LOAD_FORMAT

GPU_MEMORY_SHARE = 0.9
_CPU_KV_CACHE_BYTES = 2 * 2**30
_DEFAULT_LORA_RANK = 64
_BATCHED_ADAPTER_BYTES, _LOADED_ADAPTER_BYTES = 2 * 2**30, 8 * 2**30  # A worker's, on its device and in its host's RAM.
_INTERNALS = "nemoserve.engine.vllm_internals"
# No fewer than vLLM's own defaults for `max_num_seqs` would run at once.
_DEFAULT_SEQUENCES = {"cuda": 1024, "cpu": 128, "neuron": 256}


@dataclass(frozen=True)
class EngineSpec:
    folder: Path
    options: dict[str, Any]  # Those of `vllm serve`.
    environment: dict[str, str]  # Defaults: what a node sets itself wins.
    trusts_templates: bool = False  # Whether a client may send a chat template.
    input_prefixes: dict[str, str] = field(default_factory=dict)  # By `input_type`, over those that the model records.
    pairs_texts: bool = False  # Whether its template is for a query and a passage, and not for a chat.
    device: Device = "cpu"

    @property
    def identity(self) -> str:
        """Equal for engines that compute the same function, so that one may finish another's stream."""
        return " ".join(str(self.options.get(key)) for key in ("model", "dtype", "quantization", "hf_overrides"))


def sequences_at_once(args: ModelArgs, device: Device) -> int:
    return int(args.engine.get("max_num_seqs", _DEFAULT_SEQUENCES[device]))


def engine_spec(
    args: ModelArgs, device: Device, folder: Path, shape: ModelShape, *, stage_bundles: bool | None
) -> EngineSpec:
    """`stage_bundles` says whether the placement group has one bundle a pipeline stage. With no group, it is None."""
    # With no domain listed vLLM would fetch an image from any, so one is listed that cannot exist.
    defaults: dict[str, Any] = {"allowed_media_domains": ["nemoserve.invalid"]}
    environment = {
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
        "VLLM_MAX_STOP_STRINGS": "64",  # vLLM's 4 would have to cover the model's own stops too.
    }
    if pairs_texts := (read_manifest(folder) or {}).get("task") == "rerank":
        defaults["chat_template"] = str(folder / TEMPLATE_FILE)  # For scoring, vLLM takes only one that it is given.
    if device != "neuron":  # Else `priority` is ignored. Requests of one priority still go in order of arrival.
        defaults["scheduling_policy"] = "priority"
    if args.has_adapters:
        environment[ZERO_KV_BLOCKS] = "1"
    if device == "cuda":
        defaults["gpu_memory_utilization"] = round(GPU_MEMORY_SHARE * args.gpu_fraction, 4)
        # What it compiles outlives the pod, and serves the other replicas too.
        environment["VLLM_CACHE_ROOT"] = str(cache_root(args.cache_dir) / "vllm")
    if device == "cpu":
        # Compiling needs a C++ compiler and stalls the first request; left alone, the KV cache takes most of the RAM.
        defaults["enforce_eager"] = True
        if "gpu_memory_utilization" not in args.engine:
            defaults["kv_cache_memory_bytes"] = cpu_kv_cache_bytes(args, shape)
        if args.engine.get("enforce_eager", True):
            environment["TORCH_COMPILE_DISABLE"] = "1"
        environment |= {
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # Else the engine core spins on one core and its worker on another.
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # Else every replica of a node binds to the same cores.
        }
    fixed = {
        "model": str(folder),
        "dtype": args.dtype,
        "max_model_len": args.max_model_len,
        "quantization": args.quantization,
        "tensor_parallel_size": args.tensor_parallel_size,
        "pipeline_parallel_size": args.pipeline_parallel_size,
        "distributed_executor_backend": _executor(args, device, stage_bundles),
        "worker_extension_cls": f"{_INTERNALS}.worker.WorkerExtension",
    }
    if reads_its_source(folder):
        fixed["load_format"] = LOAD_FORMAT
    options = defaults | args.engine | fixed | lora_options(args, shape)
    given = {key: value for key, value in options.items() if value is not None}
    trusts_templates = bool(args.engine.get("trust_request_chat_template"))
    prefixes = args.input_prefixes.model_dump(exclude_none=True)
    return EngineSpec(folder, given, environment, trusts_templates, prefixes, pairs_texts, device)


def lora_options(args: ModelArgs, shape: ModelShape) -> dict[str, Any]:
    if not args.has_adapters:
        return {}
    rank = min(each for each in LORA_RANKS if each >= args.engine.get("max_lora_rank", _DEFAULT_LORA_RANK))
    size = max(1, shape.worker_adapter_bytes(args, rank))
    # One more than are named, for the new version of one whose old version is still in use.
    most = 32 if args.adapter_dir else len(args.adapters) + 1
    batched = args.engine.get("max_loras", min(most, 32, max(4, _BATCHED_ADAPTER_BYTES // size)))
    loaded = args.engine.get("max_cpu_loras", min(512, _LOADED_ADAPTER_BYTES // size))
    return {
        "enable_lora": True,
        "max_lora_rank": rank,
        "max_loras": batched,
        "max_cpu_loras": max(loaded, batched) + 1,  # A newcomer is loaded before another is evicted.
        "trust_request_chat_template": True,  # For adapters' own. The replica refuses those of clients.
    }


def cpu_kv_cache_bytes(args: ModelArgs, shape: ModelShape) -> int:
    """Room for a full batch if that is little, and always for one sequence of the greatest length."""
    sequence = shape.worker_kv_bytes_per_token(args) * (shape.served_length(args) + SPARE_TOKENS)
    batch = sequence * sequences_at_once(args, "cpu")
    return max(sequence, min(batch, _CPU_KV_CACHE_BYTES)) or _CPU_KV_CACHE_BYTES


def _executor(args: ModelArgs, device: Device, stage_bundles: bool | None) -> str:
    if args.workers == 1:
        return "uni"
    if device == "neuron" or stage_bundles is None:
        return "mp"
    return "ray" if device == "cuda" and not stage_bundles else f"{_INTERNALS}.ray_executor.BundleExecutor"
