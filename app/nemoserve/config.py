"""The `args` of the two kinds of application in a serve config: a model (`ModelArgs`) and the ingress (`IngressArgs`).

docs/configuration.md explains each key. `parse` validates them, and words each mistake for the user.
"""

import os
import re
from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from nemoserve.aliases import read_aliases
from nemoserve.config_hints import COMMON_ENGINE_OPTIONS, PREFILL_ENGINE_OPTIONS, RESERVED_ENGINE_OPTIONS
from nemoserve.config_parsing import Section
from nemoserve.config_parsing import parse as parse
from nemoserve.errors import did_you_mean
from nemoserve.json_types import JsonObject


def _lowercase(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _refuse_boolean(value: object) -> object:
    """pydantic would take `true` for the number 1."""
    if isinstance(value, bool):
        raise ValueError("it must be a number")
    return value


def _require_origin(value: str) -> str:
    origin = value.strip().lower().removesuffix("/")
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s*]+", origin):
        raise ValueError("it must be `*`, or a scheme and a host with no path, such as https://app.example.com")
    return origin


def _require_custom_resource(name: str) -> str:
    if name.lower() in _BUILT_IN_RAY_RESOURCES:
        raise ValueError("it must be a custom resource from `ray start --resources`, and none of Ray's own")
    if not re.fullmatch(r"\S+", name):
        raise ValueError("it must be the name of one resource, with no spaces")
    return name


_IGNORE_CASE = BeforeValidator(_lowercase)
_NO_BOOLEAN = BeforeValidator(_refuse_boolean)

Device = Literal["cuda", "cpu", "neuron"]
WeightStorage = Literal["auto", "cache", "file", "memory"]
Count = Annotated[int, _NO_BOOLEAN, Field(ge=0)]
PositiveCount = Annotated[int, _NO_BOOLEAN, Field(ge=1)]
Seconds = Annotated[float, _NO_BOOLEAN, Field(ge=0, allow_inf_nan=False)]
Positive = Annotated[float, _NO_BOOLEAN, Field(gt=0, allow_inf_nan=False)]
Text = Annotated[str, Field(min_length=1)]
Origin = Annotated[str, AfterValidator(_require_origin)]
CustomResource = Annotated[Text, AfterValidator(_require_custom_resource)]

# The names of the environment variables that hold the keys.
API_KEYS = "NEMOSERVE_API_KEYS"
ADMIN_KEYS = "NEMOSERVE_ADMIN_KEYS"
KEYS_FILE = "NEMOSERVE_KEYS_FILE"
# The names of those that say where a node keeps its copies of what is in a bucket, and how much of it.
NODE_CACHE_DIR = "NEMOSERVE_NODE_CACHE_DIR"
NODE_CACHE_BYTES = "NEMOSERVE_NODE_CACHE_BYTES"
_DEFAULT_CACHE = "~/.cache/nemoserve"

ADAPTER_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")
ADAPTER_NAME_RULE = "use up to 128 letters, digits, `.`, `_` and `-`, and start with a letter or a digit"
LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # The values that vLLM takes for `max_lora_rank`.

# Placement and scaling use these options of vLLM's before vLLM sees them, so they are checked here.
_ENGINE_COUNTS = ("max_num_seqs", "max_loras", "max_cpu_loras", "max_lora_rank")
CHECKED_ENGINE_OPTIONS = (*_ENGINE_COUNTS, "gpu_memory_utilization")

_PROMPTS_OF_A_PREFILLER = 8  # A prompt that would wait behind more is better computed by its decoder.
_PREFILLS_OWN_KEYS = {"min_prompt_tokens", "max_wait_s", "target_prompt_tokens", "autoscaling", "engine"}

_BUILT_IN_RAY_RESOURCES = ("cpu", "gpu", "memory", "object_store_memory", "neuron_cores", "bundle")
_MIB = 2**20
_GIB = 2**30


class Autoscaling(Section):
    """Ray's `autoscaling_config`. A key left out gets the default in `model/autoscaling.py`, or else Ray's."""

    min_replicas: Count = 1
    max_replicas: PositiveCount | None = None
    initial_replicas: Count | None = None
    target_ongoing_requests: Positive | None = None
    upscale_delay_s: Seconds | None = None
    downscale_delay_s: Seconds | None = None
    downscale_to_zero_delay_s: Seconds | None = None
    look_back_period_s: Positive | None = None
    metrics_interval_s: Positive | None = None
    upscaling_factor: Positive | None = None
    downscaling_factor: Positive | None = None
    smoothing_factor: Positive | None = None
    upscale_smoothing_factor: Positive | None = None
    downscale_smoothing_factor: Positive | None = None
    aggregation_function: Annotated[Literal["mean", "max", "min"], _IGNORE_CASE] | None = None
    policy: JsonObject | None = None

    @property
    def effective_max_replicas(self) -> int:
        """The limit that applies: `max_replicas`, or if that is left out, `min_replicas` but at least 1."""
        return self.max_replicas or max(1, self.min_replicas)

    @model_validator(mode="after")
    def _require_counts_in_order(self) -> Self:
        if self.min_replicas > self.effective_max_replicas:
            raise ValueError(
                f"min_replicas ({self.min_replicas}) must not be above max_replicas ({self.effective_max_replicas})"
            )
        if (
            self.initial_replicas is not None
            and not self.min_replicas <= self.initial_replicas <= self.effective_max_replicas
        ):
            raise ValueError("initial_replicas must lie between min_replicas and max_replicas")
        return self


class TritonSettings(Section):
    """How a model describes itself to Triton's clients."""

    version: PositiveCount = 1
    # Whether one request over gRPC may get many replies.
    # NeMo's streaming client insists on it, and its plain client on the opposite.
    decoupled: bool = True


class InputPrefixes(Section):
    """The texts that an embedding model expects before a query and before a passage."""

    query: str | None = None
    passage: str | None = None


class Follow(Section):
    """How a model follows a training run."""

    every_s: Positive = 30
    keep: PositiveCount = 3
    swap_timeout_s: Seconds = 120  # How long running requests may delay the swap of one replica.


class Prefill(Section):
    """A second pool of replicas, which compute long prompts. A key of the model's that is left out has its value."""

    min_prompt_tokens: PositiveCount = 512
    max_wait_s: Positive = 30  # For a prefiller's answer.
    target_prompt_tokens: PositiveCount | None = None  # How many each replica should have in hand.
    autoscaling: Autoscaling = Autoscaling()
    engine: JsonObject = {}

    accelerator_type: Text | None = None
    node_resource: CustomResource | None = None
    tensor_parallel_size: PositiveCount | None = None
    devices_per_node: PositiveCount | None = None
    gpu_fraction: Annotated[Positive, Field(ge=0.01, le=1)] | None = None
    cpus_per_worker: Annotated[Positive, Field(ge=0.01)] | None = None

    @field_validator("engine")
    @classmethod
    def _require_options_that_change_no_block(cls, written: JsonObject) -> JsonObject:
        options = _by_option_names(written)
        if others := options.keys() - PREFILL_ENGINE_OPTIONS:
            raise ValueError(
                f"{min(others)} must be the same for both pools, so write it under the model's own `engine`. "
                f"The options here are: {', '.join(sorted(PREFILL_ENGINE_OPTIONS))}"
            )
        _require_valid_engine_numbers(options)
        return options

    @field_validator("autoscaling")
    @classmethod
    def _refuse_a_target_of_requests(cls, autoscaling: Autoscaling) -> Autoscaling:
        if autoscaling.target_ongoing_requests:
            raise ValueError("prefillers scale on tokens, so write `target_prompt_tokens` beside `autoscaling`")
        return autoscaling


class ModelArgs(Section):
    """The `args` of an application that `nemoserve_ray:build_model` builds."""

    # The checkpoint, and how it is converted.
    checkpoint: Text
    follow: Follow | None = None
    cache_dir: Text | None = None
    model_type: Text | None = None
    tokenizer: Text | None = None
    training_config: Text | None = None
    overrides: JsonObject = {}  # Corrections to the settings that training recorded.
    harmless_settings: list[Text] = []  # Keys of the training config that the user knows not to change the model.
    image_processor: Text | None = None
    merge: Text | None = None  # An adapter to fold into the weights.
    weight_storage: Annotated[WeightStorage, _IGNORE_CASE] = "auto"

    # The hardware of one replica.
    device: Annotated[Literal["auto", "cuda", "cpu", "neuron"], _IGNORE_CASE] = "auto"
    accelerator_type: Text | None = None
    node_resource: CustomResource | None = None  # Replicas go only to the nodes that have it.
    tensor_parallel_size: PositiveCount = 1
    pipeline_parallel_size: PositiveCount = 1
    devices_per_node: PositiveCount | None = None
    gpu_fraction: Annotated[Positive, Field(ge=0.01, le=1)] = 1.0
    cpus_per_worker: Annotated[Positive, Field(ge=0.01)] = 1

    # The vLLM engine.
    dtype: Annotated[Literal["auto", "bfloat16", "float16", "float32", "half", "float"], _IGNORE_CASE] = "auto"
    max_model_len: PositiveCount | None = None
    quantization: Annotated[Literal["fp8"], _IGNORE_CASE] | None = None
    engine: JsonObject = {}  # Further options of `vllm serve`.
    detect_parsers: bool = True  # For tool calls and reasoning.
    input_prefixes: InputPrefixes = InputPrefixes()

    # LoRA adapters, and Triton's clients, which call an adapter by its position in `lora_uids`.
    adapters: dict[str, Text] = {}
    adapter_dir: Text | None = None
    adapt_experts: bool = False  # Whether the engine keeps room for LoRA on each expert.
    max_adapter_bytes: PositiveCount = 2 * _GIB
    lora_uids: list[Annotated[str, Field(coerce_numbers_to_str=True)]] = []
    triton: TritonSettings = TritonSettings()

    # Scaling, queueing and failures.
    prefill: Prefill | None = None
    autoscaling: Autoscaling = Autoscaling()
    max_queued_requests: Count = 256
    max_wait_s: Positive = 900
    max_retries: Annotated[Count, Field(le=10)] = 1
    drain_timeout_s: Seconds = 600
    hang_timeout_s: Positive = 300

    advice_on_foreign_keys: ClassVar[str] = "If it is an option of `vllm serve`, move it under `engine`."

    @classmethod
    def advice_on_misplaced_key(cls, key: str) -> str | None:
        if key in COMMON_ENGINE_OPTIONS:
            return "It is an option of `vllm serve`, so move it under `engine`."
        if key in RESERVED_ENGINE_OPTIONS:
            return f"This option of `vllm serve` cannot be set: {RESERVED_ENGINE_OPTIONS[key]}."
        return "Move it to the `args` of the ingress." if key in IngressArgs.model_fields else None

    @property
    def workers(self) -> int:
        """The number of vLLM workers in one replica."""
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def has_adapters(self) -> bool:
        return bool(self.adapters or self.adapter_dir)

    @property
    def pools(self) -> list["ModelArgs"]:
        """The args of its replicas, and then those of its prefillers if it has any."""
        return [self, self.for_prefillers()] if self.prefill else [self]

    def for_prefillers(self) -> "ModelArgs":
        """The args of the second pool, as if it were a model of its own."""
        assert self.prefill is not None
        hardware = self.prefill.model_dump(exclude=_PREFILLS_OWN_KEYS, exclude_none=True)
        engine = self.engine | {"max_num_seqs": _PROMPTS_OF_A_PREFILLER} | self.prefill.engine
        return self.model_copy(
            update=hardware | {"engine": engine, "autoscaling": self.prefill.autoscaling, "prefill": None}
        )

    @field_validator("prefill", mode="before")
    @classmethod
    def _read_prefill_as_a_switch(cls, prefill: object) -> object:
        return ({} if prefill else None) if isinstance(prefill, bool) else prefill

    @field_validator("follow", mode="before")
    @classmethod
    def _read_follow_as_a_switch(cls, follow: object) -> object:
        if isinstance(follow, bool):
            return {} if follow else None
        if not isinstance(follow, dict | Follow):
            raise ValueError("it must be true, false, or a mapping such as {every_s: 30, keep: 3}")
        return follow

    @field_validator("adapters", mode="before")
    @classmethod
    def _require_valid_adapter_names(cls, adapters: object) -> object:
        if not isinstance(adapters, dict):
            return adapters
        # YAML reads a name such as `0` as a number.
        paths_by_name = {str(name) if type(name) is int else name: path for name, path in adapters.items()}
        for name in paths_by_name:
            if not isinstance(name, str) or not ADAPTER_NAME.fullmatch(name):
                raise ValueError(f"{name!r} is not a name for an adapter: {ADAPTER_NAME_RULE}")
        return paths_by_name

    @field_validator("engine")
    @classmethod
    def _normalize_engine_options(cls, written: JsonObject) -> JsonObject:
        options = _by_option_names(written)
        if reserved_keys := options.keys() & RESERVED_ENGINE_OPTIONS.keys():
            key = min(reserved_keys)
            raise ValueError(f"{key} cannot be set here: {RESERVED_ENGINE_OPTIONS[key]}")
        if our_keys := options.keys() & cls.model_fields.keys():
            key = min(our_keys)
            raise ValueError(f"{key} is no option of vLLM's: write `{key}` beside `checkpoint`")
        _require_valid_engine_numbers(options)
        return options

    @model_validator(mode="after")
    def _require_whole_gpus_if_parallel(self) -> Self:
        if self.gpu_fraction < 1 and self.workers > 1:
            raise ValueError("gpu_fraction is for a model with one worker; a parallel model takes whole GPUs")
        return self

    @model_validator(mode="after")
    def _require_a_model_that_can_follow(self) -> Self:
        if self.follow and self.weight_storage in ("memory", "file"):
            raise ValueError("follow keeps each version's weights in the cache, so leave weight_storage out")
        if self.follow and self.device == "neuron":
            raise ValueError("follow swaps weights in place, which vLLM cannot do on Neuron; name one checkpoint")
        return self

    @model_validator(mode="after")
    def _require_a_layout_that_can_be_split(self) -> Self:
        if not self.prefill:
            return self
        prefillers = self.for_prefillers()
        smaller, larger = sorted((self.tensor_parallel_size, prefillers.tensor_parallel_size))
        if self.pipeline_parallel_size > 1:
            raise ValueError("with prefill, vLLM allows no pipeline_parallel_size; use tensor_parallel_size")
        if larger % smaller:
            raise ValueError("prefill.tensor_parallel_size must be a multiple or a divisor of the model's")
        if prefillers.gpu_fraction < 1 and prefillers.workers > 1:
            raise ValueError("parallel prefillers take whole GPUs, so write `gpu_fraction: 1` under prefill")
        for key in ("kv_transfer_config", "speculative_config"):
            if key in self.engine:
                raise ValueError(f"prefill does not go with engine.{key}; remove one of them")
        return self

    @model_validator(mode="after")
    def _require_lora_uids_to_name_adapters(self) -> Self:
        for name in self.lora_uids:
            may_arrive_in_adapter_dir = bool(self.adapter_dir and ADAPTER_NAME.fullmatch(name))
            if name not in self.adapters and not may_arrive_in_adapter_dir:
                hint = did_you_mean(name, self.adapters).rstrip("?") or " Name it under `adapters`"
                raise ValueError(f"lora_uids lists {name!r}, which is not an adapter of this model.{hint}")
        return self


def _by_option_names(written: JsonObject) -> JsonObject:
    """An option may be written as its flag, so `--max-num-seqs` becomes `max_num_seqs`."""
    return {key.lstrip("-").replace("-", "_"): value for key, value in written.items() if value is not None}


def _require_valid_engine_numbers(options: JsonObject) -> None:
    """Check those of `CHECKED_ENGINE_OPTIONS` that are set."""
    for key in _ENGINE_COUNTS:
        count = options.get(key, 1)
        if type(count) is not int or count < 1:
            raise ValueError(f"{key} must be a whole number above 0")
    if options.get("max_lora_rank", 1) > max(LORA_RANKS):
        raise ValueError(f"max_lora_rank must be at most {max(LORA_RANKS)}, which is vLLM's limit")
    memory_share = options.get("gpu_memory_utilization", 1)
    if type(memory_share) not in (int, float) or not 0 < memory_share <= 1:
        raise ValueError("gpu_memory_utilization must be a number above 0 and at most 1")


class Limits(Section):
    """The most that one request may ask of the ingress."""

    max_body_bytes: Annotated[PositiveCount, Field(le=512 * _MIB)] = 32 * _MIB
    max_json_depth: Annotated[PositiveCount, Field(le=200)] = 64
    max_prompts: PositiveCount = 2048
    max_n: PositiveCount = 128


class IngressArgs(Section):
    """The `args` of the application that `nemoserve_ray:build_ingress` builds.

    They do not list the models, since the ingress finds those in Serve's status.
    """

    aliases: dict[str, dict[str, float]] = {}  # Each has its targets, with their weights.
    cors_origins: list[Origin] = []
    share_prefix_cache: bool = False  # Among named keys.
    limits: Limits = Limits()
    allow_anonymous: bool = False
    anonymous_triton_models: list[Text] = []
    autoscaling: Autoscaling = Autoscaling()
    on_head: bool = True

    @classmethod
    def advice_on_misplaced_key(cls, key: str) -> str | None:
        return "Move it to the `args` of a model." if key in ModelArgs.model_fields else None

    @field_validator("aliases", mode="before")
    @classmethod
    def _read_aliases(cls, aliases: object) -> object:
        return read_aliases(aliases) if isinstance(aliases, dict) else aliases

    @model_validator(mode="after")
    def _require_a_running_replica(self) -> Self:
        if not self.autoscaling.min_replicas:
            raise ValueError("autoscaling.min_replicas must be 1 or more, since the ingress answers the probes")
        return self


def cache_bucket(configured: str | None = None) -> str | None:
    """Return the address of the conversion cache, if that is in a bucket."""
    location = _cache_location(configured)
    return location.rstrip("/") if "://" in location else None


def cache_root(configured: str | None = None) -> Path:
    """Return the folder of the conversion cache. If the cache is in a bucket, that is this node's own folder."""
    return node_cache_root() if cache_bucket(configured) else Path(_cache_location(configured)).expanduser().absolute()


def node_cache_root() -> Path:
    """Return the folder in which a node keeps what it fetches from a bucket, and what it is about to upload."""
    return Path(os.environ.get(NODE_CACHE_DIR) or f"{_DEFAULT_CACHE}/node").expanduser().absolute()


def _cache_location(configured: str | None) -> str:
    return configured or os.environ.get("NEMOSERVE_CACHE_DIR") or _DEFAULT_CACHE
