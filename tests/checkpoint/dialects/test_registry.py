"""A config is recognised as its stack's, and a setting is found under that stack's key."""

import pytest
import yaml

from nemoserve.checkpoint.setting_types import count, flag
from nemoserve.checkpoint.training_config import TrainingConfig

NEMO_2 = {"_target_": "llm.LlamaModel", "config": {"_target_": "llm.LlamaConfig"}}
BRIDGE = {"model": {"_target_": "bridge.LlamaModelProvider"}}


def config_of(document):
    return TrainingConfig(yaml.safe_dump(document), "config.yaml", {})


@pytest.mark.parametrize(
    ("document", "dialect", "model_class"),
    [
        ({"target": "nlp.MegatronGPTModel"}, "NeMo 1", "nlp.MegatronGPTModel"),
        ({"cfg": {"target": "nlp.MegatronGPTModel"}}, "NeMo 1", "nlp.MegatronGPTModel"),
        ({"model": {"num_layers": 2}}, "NeMo 1", ""),
        (NEMO_2, "NeMo 2", "llm.LlamaModel"),
        (BRIDGE, "Megatron-Bridge", "bridge.LlamaModelProvider"),
    ],
    ids=["model_config.yaml", "hparams.yaml", "NeMo 1 recipe", "model.yaml", "run_config.yaml"],
)
def test_the_stack_and_the_model_class_are_recognised(document, dialect, model_class):
    config = config_of(document)
    assert config.dialect == dialect
    assert config.model_class == model_class


@pytest.mark.parametrize(
    "document",
    [
        {"peft": {"lora_tuning": {"adapter_dim": 8}}},
        NEMO_2 | {"model_transform": {"dim": 8}},
        BRIDGE | {"peft": {"dim": 8}},
    ],
    ids=["NeMo 1", "NeMo 2", "Megatron-Bridge"],
)
def test_a_setting_is_found_under_each_stacks_key(document):
    assert config_of(document).require(count, "lora_rank") == 8


def test_a_choice_is_recorded_under_the_key_that_the_config_has():
    config = config_of({"bias": False})
    config.get(flag, "add_bias_linear", default=True)
    assert list(config.choices) == ["bias"]


def test_nemo1s_key_for_biases_means_nothing_in_another_dialect():
    config = config_of({"model": BRIDGE["model"] | {"bias": False}})
    assert config.get(flag, "add_bias_linear", default=True) is True
