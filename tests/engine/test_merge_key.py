"""A model's `merge` key folds an adapter into what the cache holds for it."""

import pytest

from nemoserve.config import ModelArgs
from nemoserve.engine.model_folder import prepare_folder
from nemoserve.errors import ConfigError
from tests.support.references import BRIDGE, Reference

DORA = Reference("bridge-dora")
LORA = Reference("bridge-lora-tp2")


def prepare(adapter=None, **args):
    merge = str(adapter) if adapter else None
    return prepare_folder(ModelArgs(**{"checkpoint": str(BRIDGE.path), "merge": merge} | args))


def test_a_base_and_its_merges_share_a_cache_and_each_gives_its_own_logits():
    folders = {reference: prepare(reference.path).folder for reference in (DORA, LORA)} | {BRIDGE: prepare().folder}
    for reference, folder in folders.items():
        assert reference.logit_error(folder) < 1e-3, reference.name


def test_a_second_start_finds_the_merge():
    assert prepare(DORA.path).converted
    assert not prepare(DORA.path).converted


def test_another_adapter_under_the_same_path_is_merged_anew(tmp_path):
    path = DORA.unpacked(tmp_path / "adapter")
    prepare(path)
    path.rename(tmp_path / "earlier")
    assert LORA.logit_error(prepare(LORA.unpacked(path)).folder) < 1e-3


def test_a_hugging_face_model_takes_no_merge():
    with pytest.raises(ConfigError, match="`merge` cannot apply"):
        prepare(DORA.path, checkpoint=str(prepare().folder))
