"""`inspect`, `convert` and `verify`."""

import json
import random
import subprocess
import sys

import pytest

from nemoserve import convert
from nemoserve.checkpoint.weights.tensors import LazyTensor
from tests.support.references import TRAINED, ZARR, Reference, edit_config, run_cli

HEAVY = ("torch", "vllm", "transformers", "ray")


def imported_by(code, modules):
    probe = f"import sys\n{code}\nprint('IMPORTED', *(name for name in {modules!r} if name in sys.modules))"
    printed = subprocess.run([sys.executable, "-c", probe], capture_output=True, text=True, check=True).stdout
    return printed.rpartition("IMPORTED")[2].split()


def flip_bit(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


def test_conversion_imports_nothing_heavy(tmp_path):
    gemma = Reference("nemo1-gemma-zarr").path  # It needs arithmetic.
    code = f"from nemoserve.cli.main import main; assert not main(['convert', '{gemma}', '{tmp_path}/out'])"
    assert imported_by(code, HEAVY) == []
    code = f"from nemoserve.cli.main import main; assert not main(['inspect', '{gemma}'])"
    assert imported_by(code, (*HEAVY, "numpy", "fsspec", "pydantic")) == []


def test_the_builders_and_the_ingress_import_neither_torch_nor_vllm():
    assert imported_by("import nemoserve_ray.applications", HEAVY) == ["ray"]


@pytest.mark.parametrize("name", [TRAINED.name, "nemo1-mistral-zarr-gzip", "nemo1-llama-mprank-tp2"])
def test_inspect_reads_no_weight(name, capsys, monkeypatch):
    monkeypatch.setattr(LazyTensor, "read", lambda self: pytest.fail("read a weight"))
    status, printed = run_cli(capsys, "inspect", Reference(name).path, "--json")
    report = json.loads(printed)
    assert (status, report["converts"], report["family"]) == (0, True, Reference(name).expected["family"])


def test_inspect_shows_each_choice_and_fp8_training(tmp_path, capsys):
    source = edit_config(TRAINED.unpacked(tmp_path / "source"), fp8="hybrid")
    report = json.loads(run_cli(capsys, "inspect", source, "--json", "--set", "seq_length=8192")[1])
    assert report["trained_in_fp8"]
    assert report["choices"]["seq_length"] == {"value": 8192, "origin": "override"}
    assert report["choices"]["kv_channels"] == {"value": 32, "origin": "default"}
    assert report["choices"]["rotary_base"] == {"value": 500000, "origin": "recorded"}
    assert "FP8 training  yes" in run_cli(capsys, "inspect", source)[1]


def test_inspect_says_why_a_checkpoint_does_not_convert(capsys):
    status, printed = run_cli(capsys, "inspect", Reference("nemo2-mixtral-presoftmax").path, "--json")
    assert status == 1
    assert '"converts": false' in printed


@pytest.mark.parametrize("reference", [ZARR, TRAINED, Reference("nemo2-qwen3-tp2")], ids=lambda each: each.name)
def test_set_corrects_the_context_in_any_dialect_and_is_recorded(reference, tmp_path, capsys):
    status, printed = run_cli(capsys, "convert", reference.path, tmp_path / "out", "--set", "seq_length=8192")
    assert status == 0
    assert "100%" in printed
    assert json.loads((tmp_path / "out/config.json").read_text())["max_position_embeddings"] == 8192
    assert json.loads((tmp_path / "out/nemoserve.json").read_text())["options"]["overrides"] == {"seq_length": 8192}


def test_verify_uses_the_options_of_the_conversion(tmp_path, capsys):
    reference = Reference("nemo1-llama31-torchdist")
    out = convert(
        reference.path, tmp_path / "out", tokenizer=reference.tokenizer, dtype="fp32", overrides={"seq_length": 99}
    )
    assert run_cli(capsys, "verify", reference.path, out)[0] == 0
    assert run_cli(capsys, "verify", reference.path, out, "--tokenizer", reference.tokenizer)[0] == 0
    (out / "tokenizer.json").write_text(
        (out / "tokenizer.json").read_text().replace('"use_regex":true', '"use_regex":false')
    )
    status, printed = run_cli(capsys, "verify", reference.path, out)
    assert status == 1
    assert "tokenizer.json" in printed


def test_verify_names_the_tensor_with_a_flipped_bit(tmp_path, capsys):
    out = convert(ZARR.path, tmp_path / "out")
    flip_bit(next(out.glob("*.safetensors")), -1)
    status, printed = run_cli(capsys, "verify", ZARR.path, out)
    assert status == 1
    assert "lm_head.weight" in printed


def test_verify_notices_a_flipped_bit_in_the_source(tmp_path, capsys):
    source = ZARR.unpacked(tmp_path / "source")
    out = convert(source, tmp_path / "out")
    flip_bit(source / "model_weights/model.decoder.layers.mlp.linear_fc2.weight/1.0.1", 77)
    assert "model.layers.1.mlp.down_proj.weight" in run_cli(capsys, "verify", source, out)[1]


def test_verify_notices_a_flipped_bit_in_any_file_that_a_loader_reads(tmp_path, capsys):
    out, chance = convert(TRAINED.path, tmp_path / "out"), random.Random(0)
    for path in sorted(set(out.iterdir()) - {out / "nemoserve.json"}):
        for position in [0, *chance.sample(range(min(path.stat().st_size, 3000)), 4)]:
            flip_bit(path, position)
            assert run_cli(capsys, "verify", TRAINED.path, out)[0] == 1, (path, position)
            flip_bit(path, position)
    assert run_cli(capsys, "verify", TRAINED.path, out)[0] == 0


def test_verify_names_the_setting_that_differs(tmp_path, capsys):
    config = convert(TRAINED.path, tmp_path / "out") / "config.json"
    config.write_text(config.read_text().replace('"factor": 8.0', '"factor": 2.0'))
    assert (
        "rope_scaling: factor is 2.0, but the checkpoint gives 8.0"
        in run_cli(capsys, "verify", TRAINED.path, config.parent)[1]
    )


def test_verify_notices_a_stray_weights_file(tmp_path, capsys):
    (convert(ZARR.path, tmp_path / "out") / "model.safetensors").touch()
    assert "model.safetensors is not part" in run_cli(capsys, "verify", ZARR.path, tmp_path / "out")[1]
