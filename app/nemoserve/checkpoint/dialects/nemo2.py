"""NeMo 2's `context/model.yaml`: the model's class at the top, and its settings under `config`."""

from types import MappingProxyType

from nemoserve.checkpoint.dialects.stack import ModelSection, TrainingStack
from nemoserve.json_types import JsonObject


class NeMo2(TrainingStack):
    """NeMo 2 uses Megatron Core's names, and describes an adapter under `model_transform`."""

    name = "NeMo 2"
    keys = MappingProxyType(
        {
            "context_length": ("seq_length",),
            "rope_scaling_factor": ("scale_factor",),
            "lora_rank": ("model_transform.dim",),
            "lora_alpha": ("model_transform.alpha",),
        }
    )
    outer_sections = ("tokenizer", "model_transform")
    interleaves_qkv_adapters = False

    def find_model(self, document: JsonObject) -> ModelSection | None:
        section = document.get("config")
        if isinstance(section, dict) and "_target_" in section:
            return ModelSection(section, document.get("_target_"))
        return None
