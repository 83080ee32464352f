"""NeMo 1's models, from before Megatron Core and after."""

import pytest
import torch

from nemoserve import convert
from tests.support.references import ZARR, Reference, edit_config
from tests.support.refused_conversions import assert_refused

BEFORE_CORE = Reference("nemo1-premcore-gpt2b")


def test_a_config_from_before_megatron_core_is_refused_for_tensors_from_after(tmp_path):
    source = edit_config(ZARR.unpacked(tmp_path / "source"), mcore_gpt=False, transformer_engine=False)
    assert_refused(source, "names of Megatron Core", "mcore_gpt")


def test_a_config_of_megatron_core_is_refused_for_tensors_from_before(tmp_path):
    assert_refused(edit_config(BEFORE_CORE.unpacked(tmp_path / "source"), mcore_gpt=True), "pre-mcore")


@pytest.mark.parametrize("changes", [{"megatron_legacy": True}, {"normalize_attention_scores": False}], ids=str)
def test_a_setting_that_changed_only_the_older_model_is_refused_there(changes, tmp_path):
    assert_refused(edit_config(BEFORE_CORE.unpacked(tmp_path / "source"), **changes), *changes)


def test_the_older_model_whose_fusion_left_its_activation_out_is_refused(tmp_path):
    source = edit_config(BEFORE_CORE.unpacked(tmp_path / "source"), bias=True, bias_activation_fusion=True)
    assert_refused(source, "bias_activation_fusion")


def test_the_older_model_never_had_a_window(tmp_path):
    assert BEFORE_CORE.logit_error(BEFORE_CORE.converted_with(tmp_path, window_size=[4, 0])) < 1e-3


def test_the_older_model_may_keep_gate_and_up_apart(tmp_path):
    source = edit_config(BEFORE_CORE.unpacked(tmp_path / "source"), activation="swiglu")
    state = torch.load(source / "model_weights.ckpt")
    for key in [key for key in state if "dense_h_to_4h" in key]:
        state[key], state[key.replace("4h.", "4h_2.")] = (half.clone() for half in state[key].chunk(2))
    torch.save(state, source / "model_weights.ckpt")
    assert BEFORE_CORE.logit_error(convert(source, tmp_path / "out")) < 1e-3


def test_a_model_that_is_not_a_gpt_is_refused(tmp_path):
    t5 = "nemo.collections.nlp.models.language_modeling.megatron_t5_model.MegatronT5Model"
    source = edit_config(ZARR.unpacked(tmp_path / "source"), target=t5)
    assert_refused(source, "MegatronT5Model")
