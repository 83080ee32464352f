"""Models that need no conversion: what is copied out of a bucket, and which options they take."""

import json

import pytest

from nemoserve import convert
from nemoserve.checkpoint.source import locate, stamps
from nemoserve.config import ModelArgs
from nemoserve.conversion.cache import Cache
from nemoserve.conversion.manifest import digest_of
from nemoserve.conversion.model_plan import ConversionOptions
from nemoserve.engine.model_folder import prepare_folder
from nemoserve.errors import ConfigError
from tests.support.references import LORA, ZARR

MODEL = {"config.json": b"{}", "model.safetensors": b"weights"}
POOLING = {"1_Pooling/config.json": b'{"pooling_mode_mean_tokens": true}'}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return convert(ZARR.path, tmp_path_factory.mktemp("llama"))


def upload(s3, files):
    for name, content in files.items():
        s3.pipe(f"models/hf/{name}", content)


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def mirror_of_the_first_release(root):
    """It held the top level only."""
    files = locate("s3://models/hf", accept_hugging_face=True).content
    key = digest_of([1, [stamps(files), [], []], ConversionOptions().record()])
    (folder := root / "v1/models" / f"{key}-0").mkdir(parents=True)
    for name, content in MODEL.items():
        (folder / name).write_bytes(content)
    (root / "v1/sources").mkdir()
    (root / "v1/sources" / key).write_text(json.dumps({"model": folder.name, "checkpoint": "s3://models/hf"}))
    return folder


@pytest.mark.parametrize("storage", ["cache", "file"])
def test_a_mirror_has_the_pooling_even_where_an_earlier_one_lacks_it(storage, s3, tmp_path):
    upload(s3, MODEL | POOLING | {"onnx/model.onnx": b"of no use"})
    mirror_of_the_first_release(tmp_path)
    for _ in range(2):
        assert (
            files_in(Cache(tmp_path).prepare("s3://models/hf", ConversionOptions(), storage=storage).folder)
            == MODEL | POOLING
        )


def test_an_earlier_mirror_that_lacks_nothing_is_used(s3, tmp_path):
    upload(s3, MODEL)
    earlier = mirror_of_the_first_release(tmp_path)
    assert Cache(tmp_path).prepare("s3://models/hf", ConversionOptions()).folder == earlier


def test_a_model_in_a_bucket_cannot_be_left_there(s3):
    upload(s3, MODEL)
    with pytest.raises(ConfigError, match="`weight_storage: memory` cannot apply"):
        prepare_folder(ModelArgs(checkpoint="s3://models/hf", weight_storage="memory"))


@pytest.mark.parametrize("key", ["tokenizer", "overrides", "model_type", "training_config"])
def test_an_option_that_would_be_passed_over_is_refused(key, llama, tmp_path):
    values = {
        "tokenizer": str(llama),
        "overrides": {"seq_length": 64},
        "model_type": "gemma",
        "training_config": str(llama / "config.json"),
    }
    with pytest.raises(ConfigError, match=f"`{key}.*cannot apply. Leave it out"):
        prepare_folder(ModelArgs(checkpoint=str(llama), **{key: values[key]}))
    peft = convert(LORA.path, tmp_path / "peft", base=llama)
    with pytest.raises(ConfigError, match=f"`{key}.*Leave it out"):
        convert(peft, tmp_path / "out", base=llama, **{key: values[key]})


@pytest.mark.parametrize("storage", ["auto", "cache", "file", "memory"])
def test_the_model_type_that_it_has_is_accepted(storage, llama):
    assert prepare_folder(ModelArgs(checkpoint=str(llama), model_type="Llama", weight_storage=storage)).folder == llama


def test_corrections_apply_to_a_nemo_adapter_of_such_a_base_or_are_refused(llama, tmp_path):
    out = convert(LORA.path, tmp_path / "out", base=llama, overrides={"peft.lora_tuning.alpha": 5})
    assert json.loads((out / "adapter_config.json").read_text())["lora_alpha"] == 5
    with pytest.raises(ConfigError, match=r"Did you mean 'peft\.lora_tuning\.alpha'"):
        convert(LORA.path, out, base=llama, overrides={"peft.lora_tuning.alfa": 5})
