"""The NeMo 1 models that cannot be converted are refused by name."""

from tests.support.references import ZARR, edit_config
from tests.support.refused_conversions import assert_refused


def test_the_layout_from_before_megatron_core_is_refused(tmp_path):
    source = edit_config(ZARR.unpacked(tmp_path / "source"), mcore_gpt=False)
    assert_refused(source, "pre-mcore")


def test_a_model_that_is_not_a_gpt_is_refused(tmp_path):
    t5 = "nemo.collections.nlp.models.language_modeling.megatron_t5_model.MegatronT5Model"
    source = edit_config(ZARR.unpacked(tmp_path / "source"), target=t5)
    assert_refused(source, "MegatronT5Model")
