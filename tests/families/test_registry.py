"""The choice of a family for a checkpoint."""

import pytest

from nemoserve import convert
from tests.support.references import TRAINED, ZARR, edit_config
from tests.support.refused_conversions import assert_refused


@pytest.fixture
def llama_of_an_unknown_class(tmp_path):
    source = TRAINED.unpacked(tmp_path / "source")
    config = source / "context/model.yaml"
    config.write_text(config.read_text().replace("llama.LlamaModel", "baichuan.Baichuan2Model"))
    return source


def test_a_mix_of_traits_that_no_family_has_is_refused(tmp_path):
    source = edit_config(ZARR.unpacked(tmp_path / "source"), rotary_percentage=0.5)
    assert_refused(source, "no supported family", "rotary_percent")


def test_a_misspelt_model_type_is_refused_with_the_right_spelling():
    assert_refused(ZARR.path, "Did you mean 'llama'", flags=["--model-type", "lama"])


def test_a_model_type_that_cannot_express_the_model_is_refused():
    assert_refused(ZARR.path, "qk_layernorm", flags=["--model-type", "qwen3"])


def test_an_unknown_model_class_is_refused(llama_of_an_unknown_class):
    assert_refused(llama_of_an_unknown_class, "Baichuan2Model", "--model-type")


def test_an_unknown_model_class_converts_once_its_family_is_named(llama_of_an_unknown_class, tmp_path):
    out = convert(llama_of_an_unknown_class, tmp_path / "out", model_type="Llama")
    assert TRAINED.logit_error(out) < 1e-3
