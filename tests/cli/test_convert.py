"""`nemoserve convert`."""

import json

import pytest
import torch
from safetensors.torch import load_file

from tests.support.references import LORA, TRAINED, ZARR, Reference, run_cli


@pytest.mark.parametrize(
    "reference", [ZARR, TRAINED, Reference("nemo2-qwen3-tp2")], ids=lambda reference: reference.name
)
def test_set_corrects_the_context_in_any_dialect_and_is_recorded(reference, tmp_path, capsys):
    out = tmp_path / "out"
    status, printed = run_cli(capsys, "convert", reference.path, out, "--set", "seq_length=8192")
    assert status == 0, printed
    assert "100%" in printed
    config = json.loads((out / "config.json").read_text())
    assert config["max_position_embeddings"] == 8192
    manifest = json.loads((out / "nemoserve.json").read_text())
    assert manifest["options"]["overrides"] == {"seq_length": 8192}


def test_a_converted_adapter_is_merged_in_the_dtype_that_is_asked_for(tmp_path, capsys):
    adapter = tmp_path / "adapter"
    status, printed = run_cli(capsys, "convert", LORA.path, adapter, "--base", ZARR.path)
    assert status == 0, printed

    merged = tmp_path / "merged"
    status, printed = run_cli(capsys, "convert", ZARR.path, merged, "--merge", adapter, "--dtype", "bf16")
    assert status == 0, printed
    tensors = load_file(next(merged.glob("*.safetensors")))
    assert {tensor.dtype for tensor in tensors.values()} == {torch.bfloat16}
