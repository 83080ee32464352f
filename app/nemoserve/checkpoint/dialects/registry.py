"""The list of training stacks, and the choice of the one that wrote a config."""

from collections.abc import Mapping

from nemoserve.checkpoint.dialects.megatron_bridge import MegatronBridge
from nemoserve.checkpoint.dialects.megatron_lm import MegatronLmArgs, MegatronLmRunConfig
from nemoserve.checkpoint.dialects.nemo1 import NeMo1
from nemoserve.checkpoint.dialects.nemo1_before_core import NeMo1BeforeCore
from nemoserve.checkpoint.dialects.nemo2 import NeMo2
from nemoserve.checkpoint.dialects.stack import ModelSection, TrainingStack
from nemoserve.json_types import JsonObject

_NEMO_1 = NeMo1()
_NEMO_1_BEFORE_CORE = NeMo1BeforeCore()
_RECOGNISABLE_STACKS = (NeMo2(), MegatronLmRunConfig(), MegatronBridge(), MegatronLmArgs())


def recognise(document: JsonObject, overrides: Mapping[str, object]) -> tuple[TrainingStack, ModelSection]:
    """Find the stack that wrote a training config, and the section in which it describes the model."""
    for stack in _RECOGNISABLE_STACKS:
        if section := stack.find_model(document):
            return stack, section
    section = _NEMO_1.find_model(document)
    is_on_core = overrides.get("mcore_gpt", section.settings.get("mcore_gpt"))
    return (_NEMO_1 if is_on_core else _NEMO_1_BEFORE_CORE), section


def spellings_of(setting: str) -> list[str]:
    """List the keys by which the user may override a setting: its own name, and any stack's key for it."""
    keys = [key for stack in (_NEMO_1, *_RECOGNISABLE_STACKS) for key in stack.keys.get(setting, ())]
    return [setting, *keys]
