"""NeMo 1's `model_config.yaml`: free-form settings, with one model class for every family."""

import re
from types import MappingProxyType
from typing import TYPE_CHECKING

from nemoserve.checkpoint.dialects.stack import MEGATRON_CORE_SETTINGS, ModelSection, TrainingStack
from nemoserve.checkpoint.known_settings import nemo1
from nemoserve.checkpoint.setting_types import flag, text
from nemoserve.errors import UnsupportedError
from nemoserve.json_types import JsonObject

if TYPE_CHECKING:
    from nemoserve.checkpoint.training_config import TrainingConfig

_GPT_CLASS = re.compile(r"\.(Megatron)?GPT\w*Model$")
_CORE_SECTION = "mcore_customization_config"
# NeMo hands these to the model itself, and not to the config of Megatron Core that the section changes.
_BEYOND_THE_CORE_SECTION = frozenset(
    """
    add_bos apply_embedding_scaling context_length encoder_seq_length high_freq_factor learned_positions lora_alpha
    lora_rank lora_weight_tying low_freq_factor make_vocab_size_divisible_by max_position_embeddings name
    old_context_len openai_gelu position_embedding_type rope_scaling rope_scaling_factor rotary_base rotary_percent
    seq_len_interpolation_factor seq_length share_embeddings_and_output_weights
    """.split()
)


class NeMo1(TrainingStack):
    """NeMo 1 has names of its own for many of Megatron Core's settings."""

    name = "NeMo 1"
    keys = MappingProxyType(
        {
            "activation_func": ("activation",),
            "add_bias_linear": ("bias", "add_bias_linear"),
            "add_qkv_bias": ("add_qkv_bias", "qkv_bias"),
            "gated_linear_unit": (),
            "context_length": ("seq_length", "max_position_embeddings", "encoder_seq_length"),
            "learned_positions": ("encoder_seq_length",),
            "rotary_percent": ("rotary_percentage",),
            "rope_scaling": ("scale_positional_embedding",),
            "rope_scaling_factor": ("scale_factor",),
            "lora_rank": ("peft.lora_tuning.adapter_dim",),
            "lora_alpha": ("peft.lora_tuning.alpha",),
            "lora_weight_tying": ("peft.lora_tuning.weight_tying",),
        }
    )
    known_settings = MEGATRON_CORE_SETTINGS.extended(nemo1.HARMLESS, nemo1.NEUTRAL)
    code_keys: tuple[str, ...] = ("name",)  # It picks the layer.
    has_a_class_per_family = False
    is_free_form = True
    core_section: str | None = _CORE_SECTION
    fuses_activation_by_default = True

    def find_model(self, document: JsonObject) -> ModelSection:
        """Nothing marks a config as NeMo 1's, so it takes any config that no other stack has recognised."""
        # The recipe that starts a run has the settings under `model`, and Lightning's hparams.yaml under `cfg`.
        for key in ("model", "cfg"):
            section = document.get(key)
            if isinstance(section, dict):
                return ModelSection(section, section.get("target"))
        return ModelSection(document, document.get("target"))

    def keys_for(self, setting: str) -> tuple[str, ...]:
        own_keys = super().keys_for(setting)
        if "." in setting or setting in _BEYOND_THE_CORE_SECTION:
            return own_keys
        return (f"{_CORE_SECTION}.{setting}", *own_keys)

    def imply_settings(self, config: "TrainingConfig") -> None:
        config.pass_over("target", because="the name of a class, which is checked")
        config.peek("mcore_gpt")

    def refuse_other_models(self, config: "TrainingConfig") -> None:
        if config.model_class.endswith(".MegatronGPTCriticModel"):
            raise UnsupportedError(
                "This is a critic from PPO, which gives a value for each token. Serve the reward model that it "
                "started from."
            )
        if config.model_class and not _GPT_CLASS.search(config.model_class):
            raise UnsupportedError(
                f"{config.model_class} is not supported. Of NeMo 1's models, only MegatronGPTModel's kin are."
            )

    def is_gated(self, config: "TrainingConfig", activation: str) -> bool:
        stated = config.get(flag, "gated_linear_unit", default=None)
        return activation.endswith("glu") if stated is None else stated

    def scales_rope_as_llama3(self, config: "TrainingConfig") -> bool:
        return config.get(flag, "rope_scaling", default=False)

    def adapter_scheme(self, config: "TrainingConfig") -> str:
        return config.get(text, "peft.peft_scheme", default="none")
