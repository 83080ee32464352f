"""Megatron-Bridge's `run_config.yaml`: the whole run, with the model's class and settings under `model`."""

from types import MappingProxyType

from nemoserve.checkpoint.dialects.stack import ModelSection, TrainingStack
from nemoserve.json_types import JsonObject


class MegatronBridge(TrainingStack):
    """Megatron-Bridge uses Megatron Core's names, and describes an adapter under `peft`."""

    name = "Megatron-Bridge"
    keys = MappingProxyType(
        {
            "context_length": ("seq_length",),
            "rope_scaling": ("rope_scaling",),
            "rope_scaling_factor": ("rope_scaling_factor",),
            "lora_rank": ("peft.dim",),
            "lora_alpha": ("peft.alpha",),
        }
    )
    outer_sections = ("tokenizer", "peft")

    def find_model(self, document: JsonObject) -> ModelSection | None:
        section = document.get("model")
        # A `model` section without a class is the recipe that a NeMo 1 run was started with.
        if isinstance(section, dict) and "_target_" in section:
            return ModelSection(section, section["_target_"])
        return None
