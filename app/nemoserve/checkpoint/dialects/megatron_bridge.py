"""Megatron-Bridge's `run_config.yaml`: the whole run, with the model's class and settings under `model`.

In the flat form all settings stand directly there. In the nested form, Megatron Core's stand under `model.transformer`.
"""

from types import MappingProxyType
from typing import TYPE_CHECKING

from nemoserve.checkpoint.dialects.stack import (
    MEGATRON_CORE_SETTINGS,
    NEMO_1_ONLY,
    ModelSection,
    TrainingStack,
    keys_of_class,
    sections_of,
)
from nemoserve.checkpoint.known_settings import megatron_bridge
from nemoserve.checkpoint.setting_types import flag
from nemoserve.errors import CheckpointError, UnsupportedError
from nemoserve.json_types import JsonObject

if TYPE_CHECKING:
    from nemoserve.checkpoint.training_config import TrainingConfig

# No checkpoint has this key. It is for the user, where a checkpoint does not show which release trained it.
INTERLEAVES_QKV = "peft.interleaves_qkv"
# A config does not name its release. But it lists every field, so a field that a release added marks it and later ones.
_FIRST_FIELDS = {
    (0, 3): ("experimental_attention_variant",),
    (0, 4): ("yarn_rotary_scaling_factor",),
    (0, 6): ("hf_model_revision", "extra_checkpoint_metadata"),  # In the flat form, and in the nested one.
    (0, 8): ("mtp_layer_spec_transform", "hf_model_text_only"),
}


class MegatronBridge(TrainingStack):
    """Megatron-Bridge uses Megatron Core's names, and describes an adapter under `peft`."""

    name = "Megatron-Bridge"
    keys = MappingProxyType(
        {
            **NEMO_1_ONLY,
            "context_length": ("seq_length", "max_position_embeddings"),
            "learned_positions": ("seq_length",),
            "lora_rank": ("peft.dim",),
            "lora_alpha": ("peft.alpha",),
        }
    )
    known_settings = MEGATRON_CORE_SETTINGS.extended(megatron_bridge.HARMLESS, megatron_bridge.NEUTRAL)
    code_keys = ("_builder_", "transformer._target_", "transformer_layer_spec", "hybrid_stack_spec", "mamba_stack_spec")

    def find_model(self, document: JsonObject) -> ModelSection | None:
        section = document.get("model")
        # A `model` section without a class is the recipe that a NeMo 1 run was started with.
        if isinstance(section, dict) and "_target_" in section:
            outer_sections = sections_of(document, "tokenizer", "peft")
            return ModelSection(
                _flattened(section), section["_target_"], outer_sections, keys_of_class(section["_target_"])
            )
        return None

    def imply_settings(self, config: "TrainingConfig") -> None:
        config.pass_over("_target_", "transformer", because="the name of a class, which is checked")
        if is_at_least(config, (0, 8)):
            interleaving = ("moe_mlp_glu_interleave_size", "moe_shared_expert_glu_interleave_size")
            config.pass_over(*interleaving, because="an order of rows that saving undoes")

    def interleaves_qkv_adapters(self, config: "TrainingConfig") -> bool:
        """Bridge 0.2 adds them as NeMo 2 does, and 0.3 interleaves them. Both have the same classes for each family."""
        is_generic_class = config.model_class.endswith(".GPTModelProvider")
        is_shown = is_at_least(config, (0, 4)) or (is_at_least(config, (0, 3)) and is_generic_class)
        interleaves = config.get(flag, INTERLEAVES_QKV, default=True if is_shown else None)
        if interleaves is None:
            raise UnsupportedError(
                "This CanonicalLoRA adapter does not show which release of Megatron-Bridge trained it, and those up to "
                "0.2 apply its Q, K and V to other rows than later ones. Convert it with `nemoserve convert --base`, "
                f"and `--set {INTERLEAVES_QKV}=false` for 0.2 or `--set {INTERLEAVES_QKV}=true` for a later one."
            )
        return interleaves


def is_at_least(config: "TrainingConfig", release: tuple[int, int]) -> bool:
    """Say whether this release of Megatron-Bridge or a later one wrote the config."""
    return isinstance(config.stack, MegatronBridge) and any(map(config.records, _FIRST_FIELDS[release]))


def _flattened(section: JsonObject) -> JsonObject:
    """Bring the settings of the nested form up to where the flat form has them. `transformer` keeps only its class."""
    transformer = section.get("transformer")
    if not isinstance(transformer, dict):
        return section
    inner = {key: value for key, value in transformer.items() if key != "_target_"}
    for key, value in inner.items():
        if value is not None and section.get(key) not in (None, value):
            raise CheckpointError(
                f"The training config has one {key} under `model` and another under `model.transformer`. "
                "Give a corrected copy by `--training-config`."
            )
    stated_outside = {key: value for key, value in section.items() if value is not None}
    return section | inner | stated_outside | {"transformer": {"_target_": transformer.get("_target_")}}
