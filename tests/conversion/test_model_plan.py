"""Options and checkpoints that a model's conversion cannot be planned with are refused by name."""

import pytest

from tests.support.references import ATLAS, ZARR, Reference
from tests.support.refused_conversions import assert_refused


@pytest.mark.parametrize("name", ["nemo1-lora", "nemo2-lora-tp2"])
def test_an_adapter_without_its_base_is_refused(name):
    assert_refused(Reference(name).path, "adapter")


def test_an_unknown_dtype_is_refused():
    assert_refused(ZARR.path, "int8", flags=["--dtype", "int8"])


def test_a_tokenizer_that_does_not_exist_is_refused():
    assert_refused(ZARR.path, "does not exist", flags=["--tokenizer", "/no/such/folder"])


def test_another_models_tokenizer_is_refused(tmp_path):
    (atlas_tokenizer,) = ATLAS.unpacked(tmp_path / "atlas").glob("*.model")
    assert_refused(ZARR.path, "1,500 tokens", "512 rows", flags=["--tokenizer", atlas_tokenizer])
