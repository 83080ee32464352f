"""The model that an adapter is checked against."""

import json
import math
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from nemoserve.checkpoint.source import hugging_face_weights
from nemoserve.checkpoint.tokenizers.hugging_face import read_hugging_face
from nemoserve.checkpoint.tokenizers.pipeline import Tokenizer
from nemoserve.checkpoint.weights.tensors import Shape
from nemoserve.conversion.manifest import MANIFEST_FILE, digest_of
from nemoserve.conversion.model_plan import ModelPlan
from nemoserve.conversion.shards import read_shard
from nemoserve.errors import UnsupportedError
from nemoserve.storage.blobs import Tree
from nemoserve.storage.damage import reporting_damage
from nemoserve.storage.disk import LocalStore

# The linear layers inside the blocks. Engines differ over LoRA on embeddings, routers and experts.
_ADAPTABLE = re.compile(r"(?!.*(expert|moe|\.gate\.|router))(.*\.\d+\..*)\.weight")
# These do not change what a model computes.
_INCIDENTAL_KEYS = (
    "architectures",
    "model_type",
    "max_position_embeddings",
    "torch_dtype",
    "dtype",
    "transformers_version",
)
_TOKENIZER_NAME_KEYS = ("tokenizer.type", "tokenizer.pretrained_model_name", "tokenizer.tokenizer_model")


@dataclass(frozen=True)
class AdapterBase:
    config: dict[str, Any]
    modules: dict[str, Shape]  # Those that may have an adapter, by name.
    tokenizer: Tokenizer
    tokenizer_name: str | None  # As its training config has it.
    overrides: dict[str, Any]  # An adapter repeats its base's config, mistakes included.

    @classmethod
    def from_plan(cls, plan: ModelPlan) -> "AdapterBase":
        shapes = {target.name: target.shape for target in plan.weights.targets}
        return cls._of(plan.config, shapes, plan.tokenizer, plan.provenance())

    @classmethod
    def from_folder(cls, folder: Path) -> "AdapterBase":
        return cls.from_files(str(folder), LocalStore().tree(str(folder), 1))

    @classmethod
    def from_files(cls, name: str, files: Tree) -> "AdapterBase":
        """Of a Hugging Face model, converted or not."""
        shards = [files[path] for path in hugging_face_weights(files) if path.endswith(".safetensors")]
        if not (shards or MANIFEST_FILE in files) or "tokenizer.json" not in files:
            raise UnsupportedError(
                f"Adapters cannot be checked against {name}, which lacks safetensors weights or a tokenizer.json. "
                "Save it again with a recent transformers."
            )
        with reporting_damage(name):
            shapes = {key: shape for shard in shards for key, (_, shape, _) in read_shard(shard).items()}
            manifest = files[MANIFEST_FILE].json() if MANIFEST_FILE in files else {}
            shapes = shapes or {key: tuple(tensor["shape"]) for key, tensor in manifest["tensors"].items()}
            return cls._of(files["config.json"].json(), shapes, read_hugging_face(files), manifest)

    @classmethod
    def _of(
        cls, config: dict[str, Any], shapes: dict[str, Shape], tokenizer: Tokenizer, manifest: dict[str, Any]
    ) -> "AdapterBase":
        modules: dict[str, Shape] = {
            match[2]: shape for key, shape in shapes.items() if len(shape) == 2 and (match := _ADAPTABLE.fullmatch(key))
        }
        choices = manifest.get("choices", {})
        name = next((choices[key]["value"] for key in _TOKENIZER_NAME_KEYS if key in choices), None)
        overrides = manifest.get("options", {}).get("overrides", {})
        of_the_model = {key: value for key, value in overrides.items() if not key.startswith(("data.", "add_bos"))}
        return cls(config, modules, tokenizer, name, of_the_model)

    @cached_property
    def fingerprint(self) -> str:
        """Equal for bases that take the same adapters, whatever their weights."""
        config = {key: value for key, value in self.config.items() if key not in _INCIDENTAL_KEYS}
        return digest_of([config, self.modules, self.tokenizer.ids, self.tokenizer_name, self.overrides])

    def differences(self, config: dict[str, Any]) -> list[str]:
        """Where the `config.json` of the model that an adapter recorded says otherwise than this one."""
        own: dict[str, Any] = {"rope_scaling": None, "sliding_window": None, "is_causal": True}
        own |= {key: value for key, value in self.config.items() if value is not None}
        if rope := dict(own.get("rope_parameters") or {}):  # The spelling of transformers 5.
            own |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
            own["rope_scaling"] = None if rope.get("rope_type", "default") == "default" else rope
        if own["model_type"] == "gemma":  # Its first configs say "gelu" and mean the tanh form.
            own.pop("hidden_act", None)
        return [
            f"{key} is {json.dumps(value)} in the adapter and {json.dumps(own[key])} in the base"
            for key, value in config.items()
            if key in own and key not in _INCIDENTAL_KEYS and not _same(value, own[key])
        ]


def _same(recorded: Any, own: Any) -> bool:
    if isinstance(recorded, dict) and isinstance(own, dict):
        own = {"rope_type": own.get("type")} | own
        return all(_same(value, own.get(key)) for key, value in recorded.items())
    if isinstance(recorded, float) and isinstance(own, int | float):
        return math.isclose(recorded, own, rel_tol=1e-6)
    return bool(recorded == own)
