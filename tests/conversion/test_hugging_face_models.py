"""Models that need no conversion: what is copied out of a bucket, and which options they take."""

import json

import pytest

from nemoserve import convert
from nemoserve.checkpoint.source import locate
from nemoserve.config import ModelArgs
from nemoserve.conversion.cache import Cache
from nemoserve.conversion.manifest import digest_of
from nemoserve.conversion.options import ConversionOptions
from nemoserve.engine.model_folder import prepare_folder
from nemoserve.errors import ConfigError
from nemoserve.storage.blobs import stamps
from tests.support.references import LORA, ZARR

IN_THE_BUCKET = "s3://models/hf"
MODEL_FILES = {"config.json": b"{}", "model.safetensors": b"weights"}
POOLING_FILES = {"1_Pooling/config.json": b'{"pooling_mode_mean_tokens": true}'}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return convert(ZARR.path, tmp_path_factory.mktemp("llama"))


@pytest.fixture(params=["tokenizer", "overrides", "model_type", "training_config"])
def conversion_option(request, llama):
    """The name and a value of an option that only a conversion applies."""
    values = {
        "tokenizer": str(llama),
        "overrides": {"seq_length": 64},
        "model_type": "gemma",
        "training_config": str(llama / "config.json"),
    }
    return request.param, values[request.param]


def upload(s3, files):
    for name, content in files.items():
        s3.pipe(f"models/hf/{name}", content)


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def mirror_as_the_first_release(cache_root):
    """Put the model into the cache without its subfolders, and return its folder there."""
    files = locate(IN_THE_BUCKET, accept_hugging_face=True).content
    key = digest_of([1, [stamps(files), [], []], ConversionOptions().record()])
    folder = cache_root / "v1/models" / f"{key}-0"
    folder.mkdir(parents=True)
    for name, content in MODEL_FILES.items():
        (folder / name).write_bytes(content)
    (cache_root / "v1/sources").mkdir()
    (cache_root / "v1/sources" / key).write_text(json.dumps({"model": folder.name, "checkpoint": IN_THE_BUCKET}))
    return folder


@pytest.mark.parametrize("storage", ["cache", "file"])
def test_a_mirror_has_the_pooling_even_where_an_earlier_one_lacks_it(storage, s3, tmp_path):
    upload(s3, MODEL_FILES | POOLING_FILES | {"onnx/model.onnx": b"of no use"})
    mirror_as_the_first_release(tmp_path)
    for start in ("first start", "second start"):
        prepared = Cache(tmp_path).prepare(IN_THE_BUCKET, ConversionOptions(), storage=storage)
        assert files_in(prepared.folder) == MODEL_FILES | POOLING_FILES, start


def test_an_earlier_mirror_that_lacks_nothing_is_used(s3, tmp_path):
    upload(s3, MODEL_FILES)
    earlier = mirror_as_the_first_release(tmp_path)
    assert Cache(tmp_path).prepare(IN_THE_BUCKET, ConversionOptions()).folder == earlier


def test_a_model_in_a_bucket_cannot_be_left_there(s3):
    upload(s3, MODEL_FILES)
    with pytest.raises(ConfigError, match="`weight_storage: memory` cannot apply"):
        prepare_folder(ModelArgs(checkpoint=IN_THE_BUCKET, weight_storage="memory"))


def test_an_option_that_would_be_passed_over_is_refused(conversion_option, llama):
    name, value = conversion_option
    with pytest.raises(ConfigError, match=f"`{name}.*cannot apply. Leave it out"):
        prepare_folder(ModelArgs(checkpoint=str(llama), **{name: value}))


def test_such_an_option_is_refused_for_a_peft_adapter_of_such_a_base(conversion_option, llama, tmp_path):
    name, value = conversion_option
    peft = convert(LORA.path, tmp_path / "peft", base=llama)
    with pytest.raises(ConfigError, match=f"`{name}.*Leave it out"):
        convert(peft, tmp_path / "out", base=llama, **{name: value})


@pytest.mark.parametrize("storage", ["auto", "cache", "file", "memory"])
def test_the_model_type_that_it_has_is_accepted(storage, llama):
    args = ModelArgs(checkpoint=str(llama), model_type="Llama", weight_storage=storage)
    assert prepare_folder(args).folder == llama


def test_a_correction_applies_to_a_nemo_adapter_of_such_a_base(llama, tmp_path):
    out = convert(LORA.path, tmp_path / "out", base=llama, overrides={"peft.lora_tuning.alpha": 5})
    assert json.loads((out / "adapter_config.json").read_text())["lora_alpha"] == 5


def test_a_misspelt_correction_to_such_an_adapter_is_refused(llama, tmp_path):
    with pytest.raises(ConfigError, match=r"Did you mean 'peft\.lora_tuning\.alpha'"):
        convert(LORA.path, tmp_path / "out", base=llama, overrides={"peft.lora_tuning.alfa": 5})
