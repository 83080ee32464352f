"""A family is complete in its own module: its traits, and the settings that only it has."""

from dataclasses import dataclass, replace

import yaml

from nemoserve.checkpoint.setting_types import number
from nemoserve.checkpoint.training_config import TrainingConfig
from nemoserve.families.llama import FAMILY as LLAMA
from nemoserve.families.registry import OWN_SETTINGS
from nemoserve.families.settings.architecture import OwnSettings, read_architecture
from nemoserve.families.traits import ALWAYS

LLAMA_SETTINGS = {
    "mcore_gpt": True,
    "num_layers": 2,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "seq_length": 128,
    "position_embedding_type": "rope",
    "normalization": "rmsnorm",
    "activation": "swiglu",
    "bias": False,
}


@dataclass(frozen=True)
class LogitScale(OwnSettings):
    factor: float | None

    @classmethod
    def read(cls, config, layers):
        return cls(config.get(number, "logit_scale", default=None))

    def traits(self):
        return {"logit_scale": self.factor is not None}


NEW_FAMILY = replace(
    LLAMA,
    name="scaled_llama",
    own_settings=(LogitScale,),
    allowed_traits={**LLAMA.allowed_traits, "logit_scale": ALWAYS},
    own_config=lambda model: {"logit_scale": model.own(LogitScale).factor},
)


def model_with(**settings):
    config = TrainingConfig(yaml.safe_dump(LLAMA_SETTINGS | settings), "model_config.yaml", {})
    return read_architecture(config, OWN_SETTINGS + NEW_FAMILY.own_settings)


def test_a_family_can_express_its_own_setting():
    assert NEW_FAMILY.cannot_express(model_with(logit_scale=0.5)) == []


def test_a_familys_own_setting_reaches_its_config():
    assert NEW_FAMILY.hf_config(model_with(logit_scale=0.5))["logit_scale"] == 0.5


def test_another_family_cannot_express_that_setting():
    assert LLAMA.cannot_express(model_with(logit_scale=0.5)) == ["logit_scale: true"]


def test_a_model_without_that_setting_keeps_its_family():
    assert LLAMA.cannot_express(model_with()) == []
