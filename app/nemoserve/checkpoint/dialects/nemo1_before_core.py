"""NeMo 1's older GPT, from before it built on Megatron Core. Its config has `mcore_gpt` false or absent."""

from typing import TYPE_CHECKING

from nemoserve.checkpoint.dialects.nemo1 import NeMo1
from nemoserve.checkpoint.dialects.stack import MEGATRON_CORE_SETTINGS
from nemoserve.checkpoint.known_settings import nemo1
from nemoserve.checkpoint.known_settings.lists import KnownSettings
from nemoserve.errors import UnsupportedError

if TYPE_CHECKING:
    from nemoserve.checkpoint.training_config import TrainingConfig

# The older model has only these settings. A key for any other, such as `window_size`, did nothing in training.
_SETTINGS = frozenset(
    """
    activation_func add_bias_linear add_bos apply_embedding_scaling bias_activation_fusion context_length
    encoder_seq_length ffn_hidden_size fp8 hidden_size kv_channels layernorm_epsilon lora_alpha lora_rank
    lora_weight_tying make_vocab_size_divisible_by max_position_embeddings mcore_gpt normalization num_attention_heads
    num_layers num_query_groups openai_gelu pipeline_model_parallel_size position_embedding_type preprocessor
    rotary_base rotary_percent seq_len_interpolation_factor seq_length
    share_embeddings_and_output_weights tensor_model_parallel_size apply_query_key_layer_scaling use_flash_attention
    """.split()
)
_KEYS = {
    "learned_positions": ("max_position_embeddings",),
    "bias_activation_fusion": ("bias_activation_fusion", "bias_gelu_fusion"),  # The second is its name in early 2022.
}


class NeMo1BeforeCore(NeMo1):
    """It has NeMo 1's keys, but fewer settings, and other names for its tensors."""

    known_settings = (
        KnownSettings(harmless=MEGATRON_CORE_SETTINGS.harmless)
        .extended(nemo1.HARMLESS, nemo1.NEUTRAL)
        .extended({}, nemo1.NEUTRAL_BEFORE_MCORE)
    )
    code_keys = ()
    core_section = None
    predates_megatron_core = True

    def keys_for(self, setting: str) -> tuple[str, ...]:
        if setting in _KEYS:
            return _KEYS[setting]
        if "." in setting or setting in _SETTINGS:
            return self.keys.get(setting, (setting,))
        return ()

    def refuse_other_models(self, config: "TrainingConfig") -> None:
        super().refuse_other_models(config)
        has_gelu = config.peek("activation_func").value in (None, "gelu", "geglu", "fast-geglu")
        has_biases = config.peek("add_bias_linear").value is not False  # Without them NeMo refuses the fusion.
        if has_biases and not has_gelu and config.peek("bias_activation_fusion").value is not False:
            raise UnsupportedError(
                "With bias_activation_fusion, NeMo's older GPT leaves out any activation but GELU, which no family can "
                "express. If the record is wrong, correct it with `--set bias_activation_fusion=false`."
            )
