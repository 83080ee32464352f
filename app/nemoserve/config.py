"""The `args` of the two kinds of application in a serve config."""

import os
import re
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator, model_validator

from nemoserve.config_hints import COMMON_ENGINE_OPTIONS, likely_meant, our_name_for
from nemoserve.errors import ConfigError, did_you_mean


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it must be a number")
    return value


Device = Literal["cuda", "cpu", "neuron"]
WeightStorage = Literal["auto", "cache", "file", "memory"]
Count = Annotated[int, BeforeValidator(_not_a_flag), Field(ge=0)]
PositiveCount = Annotated[int, BeforeValidator(_not_a_flag), Field(ge=1)]
Seconds = Annotated[float, BeforeValidator(_not_a_flag), Field(ge=0, allow_inf_nan=False)]
Positive = Annotated[float, BeforeValidator(_not_a_flag), Field(gt=0, allow_inf_nan=False)]
Text = Annotated[str, Field(min_length=1)]

API_KEYS, ADMIN_KEYS = "NEMOSERVE_API_KEYS", "NEMOSERVE_ADMIN_KEYS"  # Environment variables.
ADAPTER_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")
ADAPTER_NAME_RULE = "use up to 128 letters, digits, `.`, `_` and `-`, and start with a letter or a digit"
LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # Those that vLLM can be built for.

# Placement and scaling go by these before vLLM sees them, so they are checked here.
_ENGINE_COUNTS = ("max_num_seqs", "max_loras", "max_cpu_loras", "max_lora_rank")
CHECKED_ENGINE_OPTIONS = (*_ENGINE_COUNTS, "gpu_memory_utilization")
_RESOURCES_OF_RAY = ("cpu", "gpu", "memory", "object_store_memory", "neuron_cores", "bundle")

# Options of `vllm serve` that nemoserve sets itself, and what to do instead.
_NOT_ENGINE_OPTIONS = {
    "model": "use `checkpoint`",
    **dict.fromkeys(("enable_lora", "lora_modules"), "use `adapters` or `adapter_dir`"),
    "lora_target_modules": "it would leave part of an adapter out in silence",
    "served_model_name": "clients send the application's `name`",
    **dict.fromkeys(("host", "port", "uds", "api_key", "root_path"), "replicas open no port; see `http_options`"),
    **dict.fromkeys(
        ("distributed_executor_backend", "worker_extension_cls"), "nemoserve places and guards the workers"
    ),
    **dict.fromkeys(("data_parallel_size", "api_server_count", "nnodes"), "use `autoscaling` for more replicas"),
    **{
        key: f"write `{key}` beside `checkpoint`"
        for key in "tensor_parallel_size pipeline_parallel_size dtype max_model_len quantization tokenizer".split()
    },
}


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _null_means_default(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {key: value for key, value in values.items() if value is not None or key not in cls.model_fields}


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
    aggregation_function: Annotated[Literal["mean", "max", "min"], BeforeValidator(_lower)] | None = None
    policy: dict[str, Any] | None = None

    @property
    def most_replicas(self) -> int:
        return self.max_replicas or max(1, self.min_replicas)

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min_replicas > self.most_replicas:
            raise ValueError(
                f"min_replicas ({self.min_replicas}) must not be above max_replicas ({self.most_replicas})"
            )
        if self.initial_replicas is not None and not self.min_replicas <= self.initial_replicas <= self.most_replicas:
            raise ValueError("initial_replicas must lie between min_replicas and max_replicas")
        return self


class TritonSettings(Section):
    version: PositiveCount = 1
    decoupled: bool = True  # Over gRPC. NeMo's streaming client insists on it, and its plain one on the opposite.


class InputPrefixes(Section):
    query: str | None = None
    passage: str | None = None


class ModelArgs(Section):
    checkpoint: Text
    cache_dir: Text | None = None
    model_type: Text | None = None
    tokenizer: Text | None = None
    training_config: Text | None = None
    overrides: dict[str, Any] = {}
    weight_storage: Annotated[WeightStorage, BeforeValidator(_lower)] = "auto"

    device: Annotated[Literal["auto", "cuda", "cpu", "neuron"], BeforeValidator(_lower)] = "auto"
    accelerator_type: Text | None = None
    node_resource: Text | None = None  # A custom resource of Ray's. Replicas go only to the nodes that have it.
    tensor_parallel_size: PositiveCount = 1
    pipeline_parallel_size: PositiveCount = 1
    devices_per_node: PositiveCount | None = None
    gpu_fraction: Annotated[Positive, Field(ge=0.01, le=1)] = 1.0
    cpus_per_worker: Annotated[Positive, Field(ge=0.01)] = 1

    dtype: Annotated[Literal["auto", "bfloat16", "float16", "float32", "half", "float"], BeforeValidator(_lower)] = (
        "auto"
    )
    max_model_len: PositiveCount | None = None
    quantization: Annotated[Literal["fp8"], BeforeValidator(_lower)] | None = None
    engine: dict[str, Any] = {}
    input_prefixes: InputPrefixes = InputPrefixes()

    adapters: dict[str, Text] = {}
    adapter_dir: Text | None = None
    max_adapter_bytes: PositiveCount = 2 * 2**30
    lora_uids: list[Annotated[str, Field(coerce_numbers_to_str=True)]] = []
    triton: TritonSettings = TritonSettings()

    autoscaling: Autoscaling = Autoscaling()
    max_queued_requests: Count = 256
    max_wait_s: Positive = 900
    max_retries: Annotated[Count, Field(le=10)] = 1
    drain_timeout_s: Seconds = 600
    hang_timeout_s: Positive = 300

    @property
    def workers(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def has_adapters(self) -> bool:
        return bool(self.adapters or self.adapter_dir)

    @field_validator("node_resource")
    @classmethod
    def _custom_resource(cls, name: str) -> str:
        if name.lower() in _RESOURCES_OF_RAY:
            raise ValueError("it must be a custom resource from `ray start --resources`, and none of Ray's own")
        if not re.fullmatch(r"\S+", name):
            raise ValueError("it must be the name of one resource, with no spaces")
        return name

    @field_validator("adapters", mode="before")
    @classmethod
    def _adapter_names(cls, adapters: Any) -> Any:
        if not isinstance(adapters, dict):
            return adapters
        named = {str(name) if type(name) is int else name: path for name, path in adapters.items()}
        for name in named:
            if not isinstance(name, str) or not ADAPTER_NAME.fullmatch(name):
                raise ValueError(f"{name!r} is not a name for an adapter: {ADAPTER_NAME_RULE}")
        return named

    @field_validator("engine")
    @classmethod
    def _engine_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        spelled = {key.lstrip("-").replace("-", "_"): value for key, value in options.items() if value is not None}
        if reserved := sorted(spelled.keys() & _NOT_ENGINE_OPTIONS.keys()):
            raise ValueError(f"{reserved[0]} cannot be set here: {_NOT_ENGINE_OPTIONS[reserved[0]]}")
        if ours := sorted(spelled.keys() & cls.model_fields.keys()):
            raise ValueError(f"{ours[0]} is no option of vLLM's: write `{ours[0]}` beside `checkpoint`")
        for key in _ENGINE_COUNTS:
            if type(count := spelled.get(key, 1)) is not int or count < 1:
                raise ValueError(f"{key} must be a whole number above 0")
        if spelled.get("max_lora_rank", 1) > LORA_RANKS[-1]:
            raise ValueError(f"max_lora_rank must be at most {LORA_RANKS[-1]}, which is vLLM's limit")
        if type(share := spelled.get("gpu_memory_utilization", 1)) not in (int, float) or not 0 < share <= 1:
            raise ValueError("gpu_memory_utilization must be a number above 0 and at most 1")
        return spelled

    @model_validator(mode="after")
    def _whole_gpus_for_groups(self) -> Self:
        if self.gpu_fraction < 1 and self.workers > 1:
            raise ValueError("gpu_fraction is for a model with one worker; a parallel model takes whole GPUs")
        return self

    @model_validator(mode="after")
    def _numbered_adapters_exist(self) -> Self:
        for name in self.lora_uids:
            if name not in self.adapters and not (self.adapter_dir and ADAPTER_NAME.fullmatch(name)):
                hint = did_you_mean(name, self.adapters).rstrip("?") or " Name it under `adapters`"
                raise ValueError(f"lora_uids lists {name!r}, which is not an adapter of this model.{hint}")
        return self


class Limits(Section):
    max_body_bytes: Annotated[PositiveCount, Field(le=2**29)] = 32 * 2**20
    max_json_depth: Annotated[PositiveCount, Field(le=200)] = 64
    max_prompts: PositiveCount = 2048
    max_n: PositiveCount = 128


class IngressArgs(Section):
    """It names no model: the ingress finds those in Serve's status."""

    limits: Limits = Limits()
    allow_anonymous: bool = False
    anonymous_triton_models: list[Text] = []
    autoscaling: Autoscaling = Autoscaling()
    on_head: bool = True

    @model_validator(mode="after")
    def _always_up(self) -> Self:
        if not self.autoscaling.min_replicas:
            raise ValueError("autoscaling.min_replicas must be 1 or more, since the ingress answers the probes")
        return self


S = TypeVar("S", bound=BaseModel)


def parse(schema: type[S], values: Any, path: str = "args") -> S:
    """Validate `values`, and report each mistake with its key's path and the nearest right spelling."""
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        problems = error.errors()
        # A misspelt required key is one mistake, not two.
        shown = [problem for problem in problems if problem["type"] == "extra_forbidden"] or problems
        raise ConfigError("\n".join(_describe(schema, problem, path) for problem in shown)) from None


def unknown_key(path: str, key: str, schema: type[BaseModel]) -> str:
    meant = our_name_for(key) if schema in (ModelArgs, IngressArgs) else key
    if advice := _right_place(meant, schema):
        return f"{path}: unknown key. {advice}"
    known = list(schema.model_fields)
    hint = likely_meant(key, known) or f" The keys here are: {', '.join(known) or 'none'}."
    if schema is ModelArgs and meant not in known:
        hint += " If it is an option of `vllm serve`, move it under `engine`."
    return f"{path}: unknown key.{hint}"


def _right_place(key: str, schema: type[BaseModel]) -> str | None:
    """For a key that is right, but not in this mapping."""
    if key in schema.model_fields:
        return None
    for name in schema.model_fields:
        if (section := section_of(schema, name)) and key in section.model_fields:
            return f"Move it under `{name}`."
    if schema is ModelArgs and key in COMMON_ENGINE_OPTIONS:
        return "It is an option of `vllm serve`, so move it under `engine`."
    if schema is ModelArgs and key in _NOT_ENGINE_OPTIONS:
        return f"This option of `vllm serve` cannot be set: {_NOT_ENGINE_OPTIONS[key]}."
    if schema is ModelArgs and key in IngressArgs.model_fields:
        return "Move it to the `args` of the ingress."
    if schema is IngressArgs and key in ModelArgs.model_fields:
        return "Move it to the `args` of a model."
    return None


def _describe(schema: type[BaseModel], problem: Mapping[str, Any], root: str) -> str:
    place = problem["loc"]
    path = "".join([root, *(f"[{part}]" if isinstance(part, int) else f".{part}" for part in place)]).lstrip(".")
    if problem["type"] == "extra_forbidden":
        return unknown_key(path, str(place[-1]), _section_at(schema, place[:-1]))
    if problem["type"] == "missing":
        return f"{path}: this key is required."
    cause = problem["msg"].removeprefix("Value error, ").replace("Input should", "it must").rstrip(".")
    if problem["type"] == "value_error" and isinstance(problem["input"], dict | list):
        return f"{path or 'config'}: {cause}."
    choices = problem["ctx"]["expected"].split("'")[1::2] if problem["type"] == "literal_error" else []
    return f"{path}: {cause}, not {reprlib.repr(problem['input'])}.{likely_meant(str(problem['input']), choices)}"


def section_of(schema: type[BaseModel], key: str) -> type[BaseModel] | None:
    """The schema of the mapping, or of the mappings in the list, under `key`."""
    annotation = schema.model_fields[key].annotation if key in schema.model_fields else None
    candidates = (annotation, *get_args(annotation))
    return next((each for each in candidates if isinstance(each, type) and issubclass(each, BaseModel)), None)


def _section_at(schema: type[BaseModel], place: tuple[int | str, ...]) -> type[BaseModel]:
    for part in place:
        schema = section_of(schema, str(part)) or schema
    return schema


def cache_root(configured: str | None = None) -> Path:
    return Path(configured or os.environ.get("NEMOSERVE_CACHE_DIR") or "~/.cache/nemoserve").expanduser().absolute()
