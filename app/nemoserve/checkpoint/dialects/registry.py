"""The list of training stacks, and the choice of the one that wrote a config."""

from nemoserve.checkpoint.dialects.megatron_bridge import MegatronBridge
from nemoserve.checkpoint.dialects.nemo1 import NeMo1
from nemoserve.checkpoint.dialects.nemo2 import NeMo2
from nemoserve.checkpoint.dialects.stack import ModelSection, TrainingStack
from nemoserve.json_types import JsonObject

_NEMO_1 = NeMo1()
_RECOGNISABLE_STACKS = (NeMo2(), MegatronBridge())
STACKS = (_NEMO_1, *_RECOGNISABLE_STACKS)

# These settings are looked for under the keys of every stack, in the order of `STACKS`, whichever wrote the config.
_READ_IN_EVERY_DIALECT = (
    "add_qkv_bias",
    "context_length",
    "rotary_percent",
    "rope_scaling",
    "rope_scaling_factor",
    "lora_rank",
    "lora_alpha",
    "lora_weight_tying",
)


def recognise(document: JsonObject) -> tuple[TrainingStack, ModelSection]:
    """Find the stack that wrote a training config, and the section in which it describes the model."""
    for stack in _RECOGNISABLE_STACKS:
        if section := stack.find_model(document):
            return stack, section
    return _NEMO_1, _NEMO_1.find_model(document)


def outer_sections(document: JsonObject) -> JsonObject:
    """Collect the sections that any stack puts beside the model's own, such as the tokenizer's."""
    return {name: document.get(name) for stack in STACKS for name in stack.outer_sections}


def keys_for(setting: str, stack: TrainingStack) -> list[str]:
    """List the keys under which a config of this stack may hold a setting, the preferred one first."""
    if setting not in _READ_IN_EVERY_DIALECT:
        return list(stack.keys.get(setting, [setting]))
    keys = [key for any_stack in STACKS for key in any_stack.keys.get(setting, [])]
    return list(dict.fromkeys(keys))
