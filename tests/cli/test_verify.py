"""`nemoserve verify`."""

import random

import pytest

from nemoserve import convert
from tests.support.references import LORA, LORA_TP2, TRAINED, ZARR, Reference, run_cli

NEEDS_A_TOKENIZER = Reference("nemo1-llama31-torchdist")


def flip_bit(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


def replace_text(path, old, new):
    path.write_text(path.read_text().replace(old, new))


@pytest.fixture
def converted_with_options(tmp_path):
    return convert(
        NEEDS_A_TOKENIZER.path,
        tmp_path / "out",
        tokenizer=NEEDS_A_TOKENIZER.tokenizer,
        dtype="fp32",
        overrides={"seq_length": 99},
    )


@pytest.fixture(scope="module")
def merged(tmp_path_factory):
    adapter = convert(LORA.path, tmp_path_factory.mktemp("adapter"), base=ZARR.path)
    return convert(ZARR.path, tmp_path_factory.mktemp("merged"), merge=adapter, dtype="bf16")


@pytest.mark.parametrize("flags", [[], ["--tokenizer", NEEDS_A_TOKENIZER.tokenizer]], ids=["no flag", "tokenizer"])
def test_it_uses_the_options_of_the_conversion(flags, converted_with_options, capsys):
    status, printed = run_cli(capsys, "verify", NEEDS_A_TOKENIZER.path, converted_with_options, *flags)
    assert status == 0, printed


def test_it_notices_a_change_to_a_supplied_tokenizer_without_its_source(converted_with_options, capsys):
    replace_text(converted_with_options / "tokenizer.json", '"use_regex":true', '"use_regex":false')
    status, printed = run_cli(capsys, "verify", NEEDS_A_TOKENIZER.path, converted_with_options)
    assert status == 1
    assert "tokenizer.json" in printed


def test_it_names_the_tensor_with_a_flipped_bit(tmp_path, capsys):
    out = convert(ZARR.path, tmp_path / "out")
    flip_bit(next(out.glob("*.safetensors")), -1)
    status, printed = run_cli(capsys, "verify", ZARR.path, out)
    assert status == 1
    assert "lm_head.weight" in printed


def test_it_notices_a_flipped_bit_in_the_source(tmp_path, capsys):
    source = ZARR.unpacked(tmp_path / "source")
    out = convert(source, tmp_path / "out")
    flip_bit(source / "model_weights/model.decoder.layers.mlp.linear_fc2.weight/1.0.1", 77)
    _, printed = run_cli(capsys, "verify", source, out)
    assert "model.layers.1.mlp.down_proj.weight" in printed


def test_it_notices_a_flipped_bit_in_any_file_that_a_loader_reads(tmp_path, capsys):
    out = convert(TRAINED.path, tmp_path / "out")
    generator = random.Random(0)
    for path in sorted(set(out.iterdir()) - {out / "nemoserve.json"}):
        early_positions = range(min(path.stat().st_size, 3000))
        for position in [0, *generator.sample(early_positions, 4)]:
            flip_bit(path, position)
            status, _ = run_cli(capsys, "verify", TRAINED.path, out)
            assert status == 1, f"a flipped bit in byte {position} of {path.name} went unnoticed"
            flip_bit(path, position)
    status, printed = run_cli(capsys, "verify", TRAINED.path, out)
    assert status == 0, printed


def test_it_names_the_setting_that_differs(tmp_path, capsys):
    out = convert(TRAINED.path, tmp_path / "out")
    replace_text(out / "config.json", '"factor": 8.0', '"factor": 2.0')
    _, printed = run_cli(capsys, "verify", TRAINED.path, out)
    assert "rope_scaling: factor is 2.0, but the checkpoint gives 8.0" in printed


def test_it_notices_a_stray_weights_file(tmp_path, capsys):
    out = convert(ZARR.path, tmp_path / "out")
    (out / "model.safetensors").touch()
    _, printed = run_cli(capsys, "verify", ZARR.path, out)
    assert "model.safetensors is not part" in printed


def test_it_asks_for_the_adapter_of_a_merged_model(merged, capsys):
    _, printed = run_cli(capsys, "verify", ZARR.path, merged)
    assert "--merge" in printed


def test_it_notices_that_another_adapter_was_merged(merged, capsys):
    _, printed = run_cli(capsys, "verify", ZARR.path, merged, "--merge", LORA_TP2.path)
    assert "differs" in printed
