"""A model with a vision tower takes images only if the user names its image processor."""

import json

import pytest

from nemoserve import convert
from tests.support.references import ZARR, read_json, run_cli
from tests.support.refused_conversions import assert_refused
from tests.support.vision import QWEN_VL, write_image_processor


@pytest.fixture
def processor(tmp_path):
    return write_image_processor(tmp_path / "processor")


def test_without_a_processor_the_user_is_told_that_it_takes_text_only(tmp_path, capsys):
    status, printed = run_cli(capsys, "convert", QWEN_VL.path, tmp_path / "out")
    assert status == 0
    assert "text only" in printed
    assert read_json(tmp_path / "out/nemoserve.json")["takes_images"] is False


@pytest.mark.parametrize("name", ["", "preprocessor_config.json"], ids=["folder", "file"])
def test_the_processor_goes_into_the_folder(name, processor, tmp_path):
    out = convert(QWEN_VL.path, tmp_path / "out", image_processor=processor / name)
    assert read_json(out / "preprocessor_config.json") == read_json(processor / "preprocessor_config.json")
    assert read_json(out / "nemoserve.json")["notes"] == []


def test_verify_needs_no_second_look_at_the_processor(processor, tmp_path, capsys):
    out = convert(QWEN_VL.path, tmp_path / "out", image_processor=processor)
    status, printed = run_cli(capsys, "verify", QWEN_VL.path, out)
    assert status == 0, printed


def test_converting_again_without_a_processor_removes_it(processor, tmp_path):
    convert(QWEN_VL.path, tmp_path / "out", image_processor=processor)
    assert not (convert(QWEN_VL.path, tmp_path / "out") / "preprocessor_config.json").exists()


def test_a_processor_with_other_patches_is_refused(processor):
    path = processor / "preprocessor_config.json"
    path.write_text(json.dumps(read_json(path) | {"patch_size": 14}))
    assert_refused(QWEN_VL.path, "patch_size=14", flags=["--image-processor", processor])


def test_a_processor_that_leaves_its_normalisation_to_defaults_is_refused(processor):
    path = processor / "preprocessor_config.json"
    path.write_text(json.dumps({key: value for key, value in read_json(path).items() if key != "image_std"}))
    assert_refused(QWEN_VL.path, "image_std", flags=["--image-processor", processor])


def test_a_folder_without_a_processor_is_refused(tmp_path):
    assert_refused(QWEN_VL.path, "has no preprocessor_config.json", flags=["--image-processor", tmp_path])


def test_a_processor_for_a_text_model_is_refused(processor):
    assert_refused(ZARR.path, "takes no images", flags=["--image-processor", processor])
