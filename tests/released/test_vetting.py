"""Commit 95b29a7 passed over unknown settings. What it cached is looked at afresh, and kept if it is right."""

import json

import pytest
import torch
import yaml

from nemoserve.checkpoint.source import locate
from nemoserve.config import ModelArgs
from nemoserve.conversion.options import ConversionOptions
from nemoserve.conversion.source_records import source_key
from nemoserve.engine.model_folder import prepare_folder
from nemoserve.errors import UnsupportedError
from tests.released.stored import CHECKPOINT, unpack_stored
from tests.support.references import ATLAS, edit_config, read_json, run_cli

UNKNOWN = {"my_scale": 2}


class OldCache:
    """That commit's cache of atlas. It made the same folder whatever `mcore_customization_config` held."""

    def __init__(self, folder):
        self.stored = unpack_stored(folder / "stored")
        self.root = self.stored / "cache"
        (self.model,) = self.root.glob("v1/models/*")
        self._source = folder / "source"

    def checkpoint_with(self, customization, *, has_record=True):
        source = edit_config(ATLAS.unpacked(self._source), mcore_customization_config=customization)
        if has_record:
            record = self.root / "v1/sources" / source_key(locate(str(source)), ConversionOptions(), "auto")
            record.write_text(json.dumps({"model": self.model.name, "checkpoint": str(source)}))
        return ModelArgs(checkpoint=str(source), cache_dir=str(self.root))


@pytest.fixture
def cache(tmp_path):
    assert CHECKPOINT.read_bytes() == ATLAS.path.read_bytes()
    return OldCache(tmp_path)


@pytest.mark.parametrize("has_record", [True, False], ids=["the same files", "a copy of them"])
def test_a_model_with_unknown_keys_stays_served_with_a_warning_at_each_start(has_record, cache, caplog):
    args = cache.checkpoint_with(UNKNOWN, has_record=has_record)
    for _ in range(2):
        caplog.clear()
        assert prepare_folder(args).folder == cache.model
        assert "mcore_customization_config.my_scale=2" in caplog.text


def test_check_only_warns_of_them(cache, tmp_path, capsys):
    args = cache.checkpoint_with(UNKNOWN)
    config = tmp_path / "serve_config.yaml"
    model = {"name": "m", "import_path": "nemoserve_ray:build_model", "route_prefix": None}
    applications = [
        {"name": "nemoserve", "import_path": "nemoserve_ray:build_ingress"},
        model | {"args": args.model_dump(include={"checkpoint", "cache_dir"})},
    ]
    config.write_text(yaml.safe_dump({"http_options": {"host": "127.0.0.1"}, "applications": applications}))
    status, printed = run_cli(capsys, "check", config, "--for-cluster")
    assert status == 0, printed
    assert "warning: m: args.checkpoint: nemoserve does not know whether" in printed


def test_verify_only_warns_of_them(cache, capsys):
    status, printed = run_cli(capsys, "verify", cache.checkpoint_with(UNKNOWN).checkpoint, cache.stored / "converted")
    assert status == 0, printed
    assert "my_scale=2" in printed


def test_a_model_with_other_weights_gets_no_such_pardon(cache):
    args = cache.checkpoint_with(UNKNOWN, has_record=False)
    (chunk,) = cache.stored.parent.glob("source/model_weights/*final_layernorm.weight/0")
    chunk.write_bytes(torch.ones(128, dtype=torch.bfloat16).view(torch.uint8).numpy().tobytes())
    with pytest.raises(UnsupportedError, match="my_scale"):
        prepare_folder(args)


def test_a_model_that_was_converted_wrongly_is_converted_again(cache):
    prepared = prepare_folder(cache.checkpoint_with({"layernorm_zero_centered_gamma": True, **UNKNOWN}))
    assert prepared.converted
    assert prepared.folder != cache.model


def test_a_wrong_model_that_cannot_be_put_right_is_no_longer_served(cache):
    with pytest.raises(UnsupportedError, match="window"):
        prepare_folder(cache.checkpoint_with({"window_size": [4, 4]}))


def test_a_wrong_model_that_only_our_own_class_computes_is_converted_to_that(cache):
    prepared = prepare_folder(cache.checkpoint_with({"softmax_scale": 0.05}))
    assert read_json(prepared.folder / "config.json")["architectures"] == ["MegatronGPTForCausalLM"]
