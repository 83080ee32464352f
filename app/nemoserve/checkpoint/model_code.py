"""The classes and functions that a training config names as having built the model.

Code can change a model without any key saying so. So only code that is known to follow the keys is taken on trust.
"""

import re
import reprlib
from typing import NamedTuple

from nemoserve.checkpoint.training_config import TrainingConfig

NEMO = r"nemo\.collections\.llm\.gpt\.model\."
BRIDGE = r"megatron\.bridge\.models\."
_CORE = r"megatron\.core\."
# The kinds of class that NVIDIA has for a family, and the sizes in their names, as in `Qwen3Config30B_A3B`.
_CLASS_KIND = r"(Config|Model|ModelProvider|Provider)"
_SIZE = r"(\d+([P_]\d+)?[MB](_A\d+B)?|8x\d+B)?"

_USUAL_LAYER_SPECS = r"(default|transformer_engine|local|quantization|modelopt_transformer)_layer_spec"
_USUAL_CODE = re.compile(
    "|".join(
        (
            # NeMo 1's names for the usual layer, and Megatron-LM's.
            r"te_gpt|modelopt|decoder_block_gpt|megatron_gpt_full_te_layer_autocast|local",
            rf"{NEMO}base\.(GPT{_CLASS_KIND}{_SIZE}|{_USUAL_LAYER_SPECS})",
            rf"{BRIDGE}(gpt_provider|gpt\.gpt_builder)\.(GPT{_CLASS_KIND}{_SIZE}|{_USUAL_LAYER_SPECS})",
            rf"({BRIDGE}|megatron\.training\.models\.)[\w.]*\.(Bridge)?(GPT(MLA)?|Hybrid|Mamba)Model(Config|Builder)",
            rf"({BRIDGE}|{_CORE}transformer\.)transformer_config\.(MLA)?TransformerConfig",
            rf"{BRIDGE}mla_provider\.MLAModelProvider",
            rf"{BRIDGE}(mamba|hybrid)\.\w+\.(Mamba|Hybrid)ModelProvider(\.<lambda>)?",
            rf"{BRIDGE}(mamba|hybrid)\.\w+\.(get_default|transformer_engine|modelopt)_(mamba|hybrid)_stack_spec",
            r"megatron\.training\.models\.gpt\.default_layer_spec",
            rf"{_CORE}models\.gpt\.gpt_layer_specs\.get_gpt_(decoder_block|layer_local|layer_with_\w+)_spec",
            rf"{_CORE}models\.gpt\.\w+\.get_transformer_block_with_experimental_attention_variant_spec",
            rf"{_CORE}models\.(mamba|hybrid)\.\w+_layer_specs\.(mamba|hybrid)(_inference)?_stack_spec",
            rf"{_CORE}(post_training\.modelopt|inference\.modelopt_support)\.\w+\.model_specs\.get_\w*modelopt\w*_spec",
        )
    )
)
# NeMo 2 writes the default of `mamba_stack_spec` as this class with no contents.
_DEFAULT_STACK_SPEC = {"_call_": True, "_target_": "megatron.core.transformer.spec_utils.ModuleSpec"}
# The arguments of a layer spec that choose only kernels or the names of tensors.
_HARMLESS_ARGUMENTS = frozenset(
    """
    _call_ _partial_ _target_ fp8 local_core_attention moe_grouped_gemm moe_use_legacy_grouped_gemm pp_rank
    remap_te_layernorm use_arbitrary_attention_mask use_default_te_spec use_transformer_engine vp_stage
    """.split()
)


class Code(NamedTuple):
    """A class or function that built the model."""

    key: str  # Where the config names it.
    name: str

    @property
    def is_usual(self) -> bool:
        """Whether it is NVIDIA's own, and builds any model just as the keys say."""
        return _USUAL_CODE.fullmatch(self.name) is not None


def nvidia_classes(family: str) -> str:
    """Make a pattern for the classes of NeMo 2 and Megatron-Bridge whose names start with the pattern `family`."""
    return rf"({NEMO}|{BRIDGE})[\w.]+\.({family}){_CLASS_KIND}{_SIZE}"


def read_model_code(config: TrainingConfig) -> list[Code]:
    """List all that the config names, the model's own class first."""
    code = [Code("the model class", config.model_class)] if config.stack.has_a_class_per_family else []
    for key in config.stack.code_keys:
        value = config.peek(key).value
        if value and value != _DEFAULT_STACK_SPEC:
            code.append(Code(key, _name_of(value, config)))
    return code


def _name_of(value: object, config: TrainingConfig) -> str:
    """A function whose arguments may change the model gets them added to its name, which no pattern then matches."""
    if isinstance(value, list):  # Megatron-LM's `spec` is a module and a name.
        return ".".join(part if isinstance(part, str) else reprlib.repr(part) for part in value)
    if not isinstance(value, dict):
        return value if isinstance(value, str) else reprlib.repr(value)
    telling = [str(key) for key, argument in value.items() if _may_change_the_model(key, argument, config)]
    name = _name_of(value["_target_"], config) if isinstance(value.get("_target_"), str) else "a spec"
    return f"{name}({', '.join(telling)})" if telling else name


def _may_change_the_model(key: object, argument: object, config: TrainingConfig) -> bool:
    if key in _HARMLESS_ARGUMENTS or argument in (None, False, [], "None"):
        return False
    repeats_a_setting = key in ("normalization", "qk_layernorm", "multi_latent_attention")
    return not repeats_a_setting or argument != config.recorded_value(str(key))
