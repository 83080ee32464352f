"""Plain Megatron-LM, which records a run as its pickled command line, `args`. From 0.20 it adds a `run_config.yaml`."""

from types import MappingProxyType
from typing import TYPE_CHECKING

from nemoserve.checkpoint.dialects.megatron_bridge import MegatronBridge
from nemoserve.checkpoint.dialects.stack import MEGATRON_CORE_SETTINGS, NEMO_1_ONLY, ModelSection, TrainingStack
from nemoserve.checkpoint.known_settings import megatron_lm
from nemoserve.checkpoint.setting_types import count, flag, number
from nemoserve.errors import UnsupportedError
from nemoserve.json_types import JsonObject

if TYPE_CHECKING:
    from nemoserve.checkpoint.training_config import TrainingConfig

_NAME = "Megatron-LM"
_TOKENIZER_ARGS = ("tokenizer_", "tiktoken_", "vocab_file", "merge_file")
_DEFAULT_YARN_LENGTH = 4096


class MegatronLmRunConfig(MegatronBridge):
    """The `run_config.yaml` has the nested form of Megatron-Bridge, whose configs build on Megatron-LM's."""

    name = _NAME

    def find_model(self, document: JsonObject) -> ModelSection | None:
        is_megatron_lm_run = str(document.get("_target_")).startswith("megatron.training.")
        return super().find_model(document) if is_megatron_lm_run else None

    def imply_settings(self, config: "TrainingConfig") -> None:
        # Unlike Bridge, it saves interleaved rows as they are.
        config.pass_over("_target_", "transformer", because="the name of a class, which is checked")


class MegatronLmArgs(TrainingStack):
    """Most of `args` has Megatron Core's names. The rest are switches from which those settings follow."""

    name = _NAME
    keys = MappingProxyType(
        {
            **NEMO_1_ONLY,
            "context_length": ("max_position_embeddings", "seq_length"),
            "learned_positions": ("max_position_embeddings",),
            "layernorm_epsilon": ("layernorm_epsilon", "norm_epsilon"),
            "layernorm_zero_centered_gamma": ("apply_layernorm_1p", "layernorm_zero_centered_gamma"),
            "num_moe_experts": ("num_experts",),
            "rope_scaling": ("use_rope_scaling",),
            "seq_len_interpolation_factor": ("rotary_seq_len_interpolation_factor",),
        }
    )
    known_settings = MEGATRON_CORE_SETTINGS.extended(megatron_lm.HARMLESS, megatron_lm.NEUTRAL)
    code_keys = ("spec",)
    has_a_class_per_family = False

    def find_model(self, document: JsonObject) -> ModelSection | None:
        args = document.get("args")
        if not isinstance(args, dict):
            return None
        tokenizer = {key: value for key, value in args.items() if str(key).startswith(_TOKENIZER_ARGS)}
        return ModelSection(args, None, {"tokenizer": tokenizer})

    def refuse_other_models(self, config: "TrainingConfig") -> None:
        is_on_core = config.get(flag, "use_mcore_models", default=True)  # The older of the two switches.
        if config.get(flag, "use_legacy_models", default=not is_on_core):
            raise UnsupportedError(
                "This is one of Megatron-LM's legacy models (use_legacy_models), which are not supported. "
                "Convert it to Megatron Core with Megatron-LM's tools/checkpoint/convert.py first."
            )

    def imply_settings(self, config: "TrainingConfig") -> None:
        _imply_activation(config)
        is_untied = config.get(flag, "untie_embeddings_and_output_weights", default=False)
        config.imply("share_embeddings_and_output_weights", not is_untied)
        heads = config.require(count, "num_attention_heads")
        if config.peek("num_query_groups").value == heads:
            config.pass_over("group_query_attention", because="there are as many groups as heads")
        elif not config.get(flag, "group_query_attention", default=False):
            config.imply("num_query_groups", heads)
        # The parser folds these two into position_embedding_type.
        config.pass_over("use_rotary_position_embeddings", "add_position_embedding", because="a copy of another key")
        _imply_latent_yarn_length(config)


def _imply_activation(config: "TrainingConfig") -> None:
    switches = [name for name in ("squared_relu", "quick_geglu", "swiglu") if config.get(flag, name, default=False)]
    if len(switches) > 1:
        raise UnsupportedError(f"The run sets both {' and '.join(switches)}. Turn one off with `--set KEY=false`.")
    switch = switches[0] if switches else "gelu"
    config.imply("activation_func", "quick_gelu" if switch == "quick_geglu" else switch)
    config.imply("gated_linear_unit", switch.endswith("glu"))
    config.pass_over("openai_gelu", because="a flag that models on Megatron Core do not read")
    if switch == "gelu":
        config.imply("bias_activation_fusion", config.get(flag, "bias_gelu_fusion", default=True))
    else:
        config.pass_over("bias_gelu_fusion", because="the activation is not GELU")


def _imply_latent_yarn_length(config: "TrainingConfig") -> None:
    """Megatron Core 0.14 stopped taking YaRN's original length from `max_position_embeddings`, and fixed it at 4096."""
    is_scaled = (
        config.peek("multi_latent_attention").value and config.get(number, "rotary_scaling_factor", default=1) > 1
    )
    if not is_scaled or config.records("original_max_position_embeddings"):
        return
    if config.records("experimental_attention_variant"):  # This key came with 0.16.
        config.imply("original_max_position_embeddings", _DEFAULT_YARN_LENGTH)
    elif config.peek("max_position_embeddings").value != _DEFAULT_YARN_LENGTH:
        config.require(count, "original_max_position_embeddings")
