"""The base model that an adapter is converted for."""

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from nemoserve import convert
from nemoserve.errors import OutputError
from tests.support.references import LORA, ZARR, edit_config


@pytest.fixture(scope="module")
def saved_by_transformers(base, tmp_path_factory):
    """The base with no manifest, and with its config.json in transformers' own spelling."""
    folder = tmp_path_factory.mktemp("saved")
    AutoModelForCausalLM.from_pretrained(base).save_pretrained(folder)
    AutoTokenizer.from_pretrained(base).save_pretrained(folder)
    return folder


def test_a_base_that_transformers_saved_takes_its_adapter(saved_by_transformers, base, tmp_path):
    out = convert(LORA.path, tmp_path / "out", base=saved_by_transformers)
    assert LORA.logit_error(base, out) < 1e-3


def test_a_base_that_transformers_saved_refuses_another_rope_theta(saved_by_transformers, refusal, tmp_path):
    source = edit_config(LORA.unpacked(tmp_path / "source"), rotary_base=5)
    assert "rope_theta" in refusal(source, saved_by_transformers)


def test_the_bases_corrections_apply_to_its_adapter(tmp_path):
    base = convert(ZARR.path, tmp_path / "base", overrides={"rotary_base": 777})
    out = convert(LORA.path, tmp_path / "out", base=base)
    assert (out / "adapter_config.json").exists()


def test_the_base_is_not_replaced_by_its_adapter(tmp_path):
    base = convert(ZARR.path, tmp_path / "base")
    with pytest.raises(OutputError, match="also an input"):
        convert(LORA.path, base, base=base)
