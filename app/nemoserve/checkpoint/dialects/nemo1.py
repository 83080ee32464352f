"""NeMo 1's `model_config.yaml`: free-form settings, with one model class for every family."""

import re
from types import MappingProxyType
from typing import TYPE_CHECKING

from nemoserve.checkpoint.dialects.stack import ModelSection, TrainingStack
from nemoserve.checkpoint.setting_types import count, flag, text
from nemoserve.checkpoint.weights.inventory import pre_mcore_error
from nemoserve.errors import UnsupportedError
from nemoserve.json_types import JsonObject

if TYPE_CHECKING:
    from nemoserve.checkpoint.training_config import TrainingConfig

_GPT_CLASS = re.compile(r"\.(Megatron)?GPT\w*Model$")


class NeMo1(TrainingStack):
    """NeMo 1 has names of its own for many of Megatron Core's settings."""

    name = "NeMo 1"
    keys = MappingProxyType(
        {
            "activation_func": ("activation",),
            "add_bias_linear": ("bias", "add_bias_linear"),
            "add_qkv_bias": ("add_qkv_bias", "qkv_bias"),
            "context_length": ("seq_length", "max_position_embeddings", "encoder_seq_length"),
            "rotary_percent": ("rotary_percent", "rotary_percentage"),
            "rope_scaling": ("scale_positional_embedding",),
            "rope_scaling_factor": ("scale_factor",),
            "lora_rank": ("peft.lora_tuning.adapter_dim",),
            "lora_alpha": ("peft.lora_tuning.alpha",),
            "lora_weight_tying": ("peft.lora_tuning.weight_tying",),
        }
    )
    has_a_class_per_family = False
    fuses_activation_by_default = True

    def find_model(self, document: JsonObject) -> ModelSection:
        """Nothing marks a config as NeMo 1's, so it takes any config that no other stack has recognised."""
        # The recipe that starts a run has the settings under `model`, and Lightning's hparams.yaml under `cfg`.
        for key in ("model", "cfg"):
            section = document.get(key)
            if isinstance(section, dict):
                return ModelSection(section, section.get("target"))
        return ModelSection(document, document.get("target"))

    def refuse_other_models(self, config: "TrainingConfig") -> None:
        if config.model_class and not _GPT_CLASS.search(config.model_class):
            raise UnsupportedError(
                f"{config.model_class} is not supported. Of NeMo 1's models, only MegatronGPTModel's kin are."
            )
        config.require(count, "num_layers")  # So that a file that describes no model is not called pre-mcore.
        if not config.get(flag, "mcore_gpt", default=False):
            raise pre_mcore_error()

    def is_gated(self, config: "TrainingConfig", activation: str) -> bool:
        return activation.endswith("glu")

    def scales_rope_as_llama3(self, config: "TrainingConfig") -> bool:
        return config.get(flag, "rope_scaling", default=False)

    def adapter_scheme(self, config: "TrainingConfig") -> str:
        return config.get(text, "peft.peft_scheme", default="none")
