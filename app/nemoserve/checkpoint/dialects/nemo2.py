"""NeMo 2's `context/model.yaml`: the model's class at the top, and its settings under `config`."""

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
from nemoserve.checkpoint.known_settings import nemo2
from nemoserve.json_types import JsonObject

if TYPE_CHECKING:
    from nemoserve.checkpoint.training_config import TrainingConfig

_STATE_SPACE_MODELS = "nemo.collections.llm.gpt.model.ssm."


class NeMo2(TrainingStack):
    """NeMo 2 uses Megatron Core's names, and describes an adapter under `model_transform`."""

    name = "NeMo 2"
    keys = MappingProxyType(
        {
            **NEMO_1_ONLY,
            "context_length": ("seq_length", "max_position_embeddings"),
            "learned_positions": ("seq_length",),
            "rope_scaling": (),
            "mamba_num_groups": ("mamba_ssm_ngroups", "mamba_num_groups"),  # The first is the name up to NeMo 2.2.
            "lora_rank": ("model_transform.dim",),
            "lora_alpha": ("model_transform.alpha",),
        }
    )
    known_settings = MEGATRON_CORE_SETTINGS.extended(nemo2.HARMLESS, nemo2.NEUTRAL)
    code_keys = ("_target_", "transformer_layer_spec", "mamba_stack_spec")

    def find_model(self, document: JsonObject) -> ModelSection | None:
        section = document.get("config")
        if isinstance(section, dict) and "_target_" in section:
            outer_sections = sections_of(document, "tokenizer", "model_transform")
            return ModelSection(section, document.get("_target_"), outer_sections, keys_of_class(section["_target_"]))
        return None

    def imply_settings(self, config: "TrainingConfig") -> None:
        if config.model_class.startswith(_STATE_SPACE_MODELS):  # They never hand this setting to Megatron.
            config.imply("share_embeddings_and_output_weights", False)

    def interleaves_qkv_adapters(self, config: "TrainingConfig") -> bool:
        return False
