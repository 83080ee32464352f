"""What counts as another model, when a stopped batch goes on."""

import pytest

from nemoserve.batch.models import prepare_batch_model
from nemoserve.config import ModelArgs
from tests.support.references import ATLAS, LORA, LORA_TP2, ZARR


def prepare(**changes):
    settings = {"checkpoint": str(ZARR.path), "adapters": {"a": str(LORA.path)}} | changes
    return prepare_batch_model("m", ModelArgs(**settings), ["a"])


@pytest.mark.parametrize("adapter", [None, "a"])
def test_tuning_does_not_make_another_model(adapter):
    original = prepare()
    tuned = prepare(engine={"max_num_seqs": 2}, weight_storage="file")
    assert tuned.fingerprint_of(adapter) == original.fingerprint_of(adapter)


def test_a_replaced_adapter_changes_only_its_own_fingerprint():
    original = prepare()
    replaced = prepare(adapters={"a": str(LORA_TP2.path)})
    assert replaced.fingerprint_of(None) == original.fingerprint_of(None)
    assert replaced.fingerprint_of("a") != original.fingerprint_of("a")


@pytest.mark.parametrize("change", [{"checkpoint": str(ATLAS.path)}, {"dtype": "float32"}, {"engine": {"seed": 3}}])
def test_what_changes_answers_makes_another_model(change):
    assert prepare(**change).fingerprint_of(None) != prepare().fingerprint_of(None)
