"""When a model gets nemoserve's own class, and what the user is told. `tests/engine/megatron_gpt` runs the class."""

import json

import pytest

from nemoserve import convert
from tests.support.references import WITHOUT_STANDARD_CLASS, ZARR, Reference, edit_config, read_json, run_cli
from tests.support.refused_conversions import assert_refused

SHAPES_KEY = "heterogeneous_layers_config_encoded_json"


@pytest.mark.parametrize("reference", WITHOUT_STANDARD_CLASS, ids=lambda reference: reference.name)
def test_convert_says_that_the_folder_needs_nemoserve(reference, tmp_path, capsys):
    status, printed = run_cli(capsys, "convert", reference.path, tmp_path)
    assert status == 0
    assert "No standard class computes this model" in printed
    assert "wherever nemoserve is installed beside vLLM" in printed
    assert not list(tmp_path.glob("*.py"))
    assert "auto_map" not in read_json(tmp_path / "config.json")
    assert run_cli(capsys, "verify", reference.path, tmp_path)[0] == 0


def test_transformers_does_not_take_the_folder_for_another_model(tmp_path):
    from transformers import AutoModelForCausalLM

    with pytest.raises(ValueError, match=r"megatron_gpt|MegatronGPTConfig"):
        AutoModelForCausalLM.from_pretrained(convert(WITHOUT_STANDARD_CLASS[0].path, tmp_path))


def test_an_imported_mixtral_is_told_how_to_get_the_original_back(tmp_path):
    notes = read_json(convert(Reference("nemo2-mixtral-presoftmax").path, tmp_path) / "nemoserve.json")["notes"]
    assert "--set moe_router_pre_softmax=false" in notes[0]


def test_prompts_start_as_those_of_the_nearest_family_do(tmp_path):
    def adds_bos(name):
        choices = read_json(convert(Reference(name).path, tmp_path) / "nemoserve.json")["choices"]
        return choices["prompts start with BOS"]["value"]

    assert adds_bos("nemo2-mixtral-presoftmax")
    assert not adds_bos("nemo2-gpt-mix-tp2")


def test_an_imported_model_with_alibi_converts_once_the_user_says_so(tmp_path):
    out = convert(ZARR.path, tmp_path, overrides={"position_embedding_type": "alibi"})
    layers = read_json(out / "config.json")["megatron"]["layers"]
    assert [(layer["rope"], layer["alibi_scale"]) for layer in layers] == [("absent", 1.0)] * 2


@pytest.mark.parametrize(
    ("encoded", "expected"),
    [
        ("{", "block_configs"),
        (json.dumps({"block_configs": []}), "0 blocks for 3 layers"),
        (json.dumps({"block_configs": [{"attention": {"n_heads_in_group": 3}, "ffn": {"ffn_mult": 1}}] * 3}), "divide"),
    ],
    ids=["no JSON", "too few", "odd groups"],
)
def test_unsound_layer_shapes_are_refused(encoded, expected, tmp_path):
    source = edit_config(Reference("nemo2-llama-nemotron-nas").unpacked(tmp_path / "source"), **{SHAPES_KEY: encoded})
    assert_refused(source, SHAPES_KEY, expected)
