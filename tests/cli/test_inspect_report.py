"""What `nemoserve inspect` reports of a model or an adapter."""

import json

import pytest

from nemoserve.checkpoint.weights.tensors import LazyTensor
from tests.support.references import LORA, TRAINED, ZARR, Reference, edit_config, run_cli


def json_report(capsys, checkpoint, *flags):
    status, printed = run_cli(capsys, "inspect", checkpoint, "--json", *flags)
    assert status == 0, printed
    return json.loads(printed)


@pytest.mark.parametrize("name", [TRAINED.name, "nemo1-mistral-zarr-gzip", "nemo1-llama-mprank-tp2"])
def test_it_reads_no_weight(name, capsys, monkeypatch):
    reference = Reference(name)
    monkeypatch.setattr(LazyTensor, "read", lambda self: pytest.fail("read a weight"))
    report = json_report(capsys, reference.path)
    assert report["converts"] is True
    assert report["family"] == reference.expected["family"]


def test_it_shows_where_each_setting_came_from(capsys):
    choices = json_report(capsys, TRAINED.path, "--set", "seq_length=8192")["choices"]
    assert choices["seq_length"] == {"value": 8192, "origin": "override"}
    assert choices["kv_channels"] == {"value": 32, "origin": "default"}
    assert choices["rotary_base"] == {"value": 500000, "origin": "recorded"}


def test_it_shows_fp8_training(tmp_path, capsys):
    source = edit_config(TRAINED.unpacked(tmp_path / "source"), fp8="hybrid")
    assert json_report(capsys, source)["trained_in_fp8"]
    _, printed = run_cli(capsys, "inspect", source)
    assert "FP8 training  yes" in printed


def test_it_shows_the_rank_of_an_adapter(capsys):
    assert json_report(capsys, LORA.path, "--base", ZARR.path)["rank"] == 8


def test_it_says_that_a_checkpoint_does_not_convert(capsys):
    status, printed = run_cli(capsys, "inspect", ZARR.path, "--set", "activation=reglu", "--json")
    assert status == 1
    assert '"converts": false' in printed
