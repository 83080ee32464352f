"""The base model of an adapter: as much of it as is needed to check that the adapter fits."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import cast

from nemoserve.checkpoint.file_layouts import hugging_face_weights
from nemoserve.checkpoint.tokenizers.hugging_face import read_hugging_face
from nemoserve.checkpoint.tokenizers.pipeline import Tokenizer
from nemoserve.checkpoint.weights.tensors import Shape
from nemoserve.conversion.manifest import MANIFEST_FILE, Manifest, Provenance, digest_of
from nemoserve.conversion.model_plan import ModelPlan
from nemoserve.conversion.shards import read_shard
from nemoserve.errors import UnsupportedError
from nemoserve.json_types import JsonObject
from nemoserve.storage.blobs import Tree
from nemoserve.storage.damage import reporting_damage
from nemoserve.storage.disk import LocalStore

# The linear layers inside the blocks. Engines differ over LoRA on embeddings and routers, and few take it on experts.
_ADAPTABLE_WEIGHT = re.compile(r"(?!.*(expert|moe|\.gate\.|router))(?P<module>.*\.\d+\..*)\.weight")
_EXPERT_WEIGHT = re.compile(r"(?P<module>.*\.(experts\.\d+|shared_experts?)\.\w+)\.weight")
# These keys of config.json do not change what a model computes.
_INCIDENTAL_KEYS = (
    "architectures",
    "model_type",
    "max_position_embeddings",
    "torch_dtype",
    "dtype",
    "transformers_version",
)
# What a config.json means when it leaves these out.
_CONFIG_DEFAULTS = {"rope_scaling": None, "sliding_window": None, "is_causal": True}
_TOKENIZER_NAME_KEYS = ("tokenizer.type", "tokenizer.pretrained_model_name", "tokenizer.tokenizer_model")
# An adapter has a prompt format of its own, so corrections to its base's do not carry over.
_PROMPT_SETTING_PREFIXES = ("data.", "add_bos")


@dataclass(frozen=True)
class AdapterBase:
    """A model's architecture, layer shapes and tokenizer, without its weights."""

    config: JsonObject  # Its config.json.
    modules: dict[str, Shape]  # The shape of each layer that may have an adapter, by name.
    tokenizer: Tokenizer
    tokenizer_name: str | None  # As its training config has it.
    overrides: JsonObject  # The user's corrections. An adapter repeats its base's training config, mistakes included.
    harmless_settings: tuple[str, ...] = ()  # The keys that the user vouched for.
    divisors: Mapping[str, float] = field(default_factory=dict)  # The layers whose weights the conversion divided.
    expert_modules: dict[str, Shape] = field(default_factory=dict)  # They are in `modules` only `with_experts`.
    dialect: str | None = None  # The stack that trained it. None for a model that nemoserve did not convert.
    generates: bool = True  # False if it is known to give embeddings or scores.
    refusals: Mapping[str, str] = field(default_factory=dict)  # Why its engine does not take a kind of adapter.

    @classmethod
    def from_plan(cls, plan: ModelPlan) -> "AdapterBase":
        """Describe a model that need not have been converted yet."""
        shapes = {target.name: target.shape for target in plan.weights.targets}
        return cls._from_parts(plan.config, shapes, plan.tokenizer, plan.provenance())

    @classmethod
    def from_folder(cls, folder: Path) -> "AdapterBase":
        """Describe the Hugging Face model in a local folder."""
        return cls.from_files(str(folder), LocalStore().tree(str(folder), 1))

    @classmethod
    def from_files(cls, name: str, files: Tree) -> "AdapterBase":
        """Describe a Hugging Face model, whether or not nemoserve wrote it. `name` is for messages."""
        shards = [files[path] for path in hugging_face_weights(files) if path.endswith(".safetensors")]
        if MANIFEST_FILE in files and files[MANIFEST_FILE].remote:  # It has the shapes too, for one request.
            shards = []
        has_shapes = bool(shards) or MANIFEST_FILE in files
        if not has_shapes or "tokenizer.json" not in files:
            raise UnsupportedError(
                f"Adapters cannot be checked against {name}, which lacks safetensors weights or a tokenizer.json. "
                "Save it again with a recent transformers."
            )
        with reporting_damage(name):
            shapes = {key: tensor.shape for shard in shards for key, tensor in read_shard(shard).items()}
            manifest = cast(Manifest, files[MANIFEST_FILE].json() if MANIFEST_FILE in files else {})
            if not shapes:  # The folder leaves its weights in the checkpoint.
                shapes = {key: tuple(tensor["shape"]) for key, tensor in manifest["tensors"].items()}
            base = cls._from_parts(files["config.json"].json(), shapes, read_hugging_face(files), manifest)
        # sentence-transformers marks an embedder by this file, whatever its architecture is called.
        return replace(base, generates=False) if "modules.json" in files else base

    @classmethod
    def _from_parts(
        cls, config: JsonObject, shapes: dict[str, Shape], tokenizer: Tokenizer, provenance: Provenance
    ) -> "AdapterBase":
        """`provenance` is empty for a model that nemoserve did not convert."""
        return cls(
            config=config,
            modules=_matching_modules(_ADAPTABLE_WEIGHT, shapes, config),
            expert_modules=_matching_modules(_EXPERT_WEIGHT, shapes, config),
            tokenizer=tokenizer,
            tokenizer_name=_tokenizer_name(provenance),
            overrides=_model_overrides(provenance),
            harmless_settings=tuple(provenance.get("vouched_for", ())),
            divisors=provenance.get("divisors", {}),
            dialect=provenance.get("source", {}).get("dialect"),
            generates=provenance.get("task", "generate") == "generate",
        )

    def with_experts(self) -> "AdapterBase":
        """The base in an engine that applies LoRA to experts too. It has another fingerprint."""
        return replace(self, modules=self.modules | self.expert_modules)

    @cached_property
    def fingerprint(self) -> str:
        """A digest that is equal for bases that take the same adapters, whatever their weights."""
        config = {key: value for key, value in self.config.items() if key not in _INCIDENTAL_KEYS}
        parts = [config, self.modules, self.tokenizer.ids, self.tokenizer_name, self.overrides]
        return digest_of([*parts, self.divisors] if self.divisors else parts)

    def differences(self, config: JsonObject) -> list[str]:
        """Describe each setting in which `config`, of the model that an adapter was trained on, differs from ours."""
        base_config = _normalized_config(self.config)
        compared_keys = [key for key in config if key in base_config and key not in _INCIDENTAL_KEYS]
        return [
            f"{key} is {json.dumps(config[key])} in the adapter and {json.dumps(base_config[key])} in the base"
            for key in compared_keys
            if not _is_same_setting(config[key], base_config[key])
        ]


def is_transposed(config: JsonObject) -> bool:
    """Whether a model stores the weights of its linear layers as (inputs, outputs)."""
    return config.get("model_type") == "gpt2"


def _matching_modules(pattern: re.Pattern[str], shapes: dict[str, Shape], config: JsonObject) -> dict[str, Shape]:
    """Give each layer's shape as (outputs, inputs)."""
    modules: dict[str, Shape] = {}
    for name, shape in shapes.items():
        match = pattern.fullmatch(name)
        if match and len(shape) == 2:
            modules[match["module"]] = shape[::-1] if is_transposed(config) else shape
    return modules


def _tokenizer_name(provenance: Provenance) -> str | None:
    choices = provenance.get("choices", {})
    for key in _TOKENIZER_NAME_KEYS:
        if key in choices:
            return cast(str | None, choices[key]["value"])
    return None


def _model_overrides(provenance: Provenance) -> JsonObject:
    overrides: JsonObject = provenance.get("options", {}).get("overrides", {})
    return {key: value for key, value in overrides.items() if not key.startswith(_PROMPT_SETTING_PREFIXES)}


def _normalized_config(config: JsonObject) -> JsonObject:
    """Spell a config.json as nemoserve would have written it, whichever version of transformers did."""
    normalized: JsonObject = _CONFIG_DEFAULTS | {key: value for key, value in config.items() if value is not None}
    rope = dict(normalized.get("rope_parameters") or {})  # The spelling of transformers 5.
    if rope:
        for key in ("rope_theta", "partial_rotary_factor"):
            if key in rope:
                normalized[key] = rope.pop(key)
        is_scaled = rope.get("rope_type", "default") != "default"
        normalized["rope_scaling"] = rope if is_scaled else None
    if normalized["model_type"] == "gemma":  # Its first configs say "gelu" and mean the tanh form.
        normalized.pop("hidden_act", None)
    return normalized


def _is_same_setting(in_adapter: object, in_base: object) -> bool:
    if isinstance(in_adapter, dict) and isinstance(in_base, dict):
        base_values = {"rope_type": in_base.get("type")} | in_base  # Older configs call it "type".
        return all(_is_same_setting(value, base_values.get(key)) for key, value in in_adapter.items())
    if isinstance(in_adapter, float) and isinstance(in_base, int | float):
        return math.isclose(in_adapter, in_base, rel_tol=1e-6)
    return in_adapter == in_base
