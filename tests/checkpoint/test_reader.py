"""Reading a checkpoint's training config, from within it or from a file that the user gives."""

import codecs

import pytest
import yaml

from nemoserve import convert
from nemoserve.errors import CheckpointError, ConfigError
from tests.support.references import ZARR, Reference


def test_a_config_that_was_saved_on_windows_is_read(tmp_path, assert_converts_like):
    config = ZARR.unpacked(tmp_path / "source") / "model_config.yaml"
    edited = config.read_bytes().replace(b"\n", b"\r\n").replace(b"1.0e-05", b"1e-5")
    config.write_bytes(codecs.BOM_UTF8 + b"\r\n" + edited)
    assert_converts_like(ZARR, tmp_path / "source")


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16"])
@pytest.mark.parametrize("given_apart", [False, True])
def test_a_config_that_is_not_utf8_is_refused(encoding, given_apart, tmp_path):
    config = ZARR.unpacked(tmp_path / "source") / "model_config.yaml"
    config.write_bytes(f"note: café\n{config.read_text()}".encode(encoding))
    source = ZARR.path if given_apart else config.parent
    options = {"training_config": config} if given_apart else {}
    with pytest.raises(CheckpointError, match=r"model_config\.yaml is not UTF-8 text: line 1 "):
        convert(source, tmp_path / "out", **options)


@pytest.mark.parametrize("section", [None, "cfg", "model"])
@pytest.mark.parametrize(
    ("name", "weights"), [(ZARR.name, "model_weights"), ("nemo1-llama-ckpt", "model_weights.ckpt")]
)
def test_bare_weights_convert_only_with_a_training_config(name, weights, section, tmp_path, assert_converts_like):
    source = Reference(name).unpacked(tmp_path / "source")
    bare_weights = (source / weights).rename(tmp_path / f"megatron_gpt--step=9-{weights}")
    with pytest.raises(ConfigError, match="--training-config"):
        convert(bare_weights, tmp_path / "out")

    settings = yaml.safe_load((source / "model_config.yaml").read_text())
    config = tmp_path / "hparams.yaml"
    config.write_text(yaml.safe_dump({section: settings} if section else settings))
    assert_converts_like(Reference(name), bare_weights, training_config=config, tokenizer=next(source.glob("*.model")))
