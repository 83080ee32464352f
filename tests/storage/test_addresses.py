"""A mistyped address is never taken for a local path."""

import shutil
from pathlib import Path

import pytest

from nemoserve import convert
from nemoserve.checkpoint.source import locate
from nemoserve.config import ModelArgs
from nemoserve.engine.model_folder import prepare_folder
from nemoserve.errors import ConfigError
from tests.support.references import ZARR


@pytest.mark.parametrize(
    ("typed", "well_formed"),
    [
        ("s3:/bucket/x", "s3://bucket/x"),
        (Path("s3://bucket/x"), "s3://bucket/x"),
        ("s3:bucket/x", "s3://bucket/x"),
        ("s3//bucket/x", "s3://bucket/x"),
        ("s3:///bucket/x", "s3://bucket/x"),
        ("S3://bucket/x", "s3://bucket/x"),
        ("hf:/org/name", "hf://org/name"),
    ],
)
def test_a_malformed_address_is_refused_with_the_right_spelling(typed, well_formed, tmp_path):
    with pytest.raises(ConfigError, match=f"is malformed. Write {well_formed},"):
        convert(typed, tmp_path / "out")


@pytest.mark.parametrize("key", ["tokenizer", "training_config", "adapter_dir", "cache_dir"])
def test_a_malformed_address_is_refused_in_any_setting(key, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match=r"s3:/bucket/x is malformed"):
        prepare_folder(ModelArgs(checkpoint=str(ZARR.path), **{key: "s3:/bucket/x"}))


def test_an_address_is_not_made_into_a_local_output_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match="pass it as text"):
        convert(ZARR.path, Path("s3://bucket/x"))


def test_a_local_file_whose_name_looks_like_an_address_is_found(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(ZARR.path, "hf:old.nemo")
    assert locate("hf:old.nemo").name == str(tmp_path / "hf:old.nemo")
