"""Adapters that PEFT saved, against what PEFT computes with them."""

import json

import pytest
import torch
from peft import IA3Config, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from nemoserve import convert
from tests.support.references import ATLAS, ZARR, Reference, contents, logits

INPUT_IDS = torch.arange(3, 403, 10)[None]


def save_with_peft(base, folder, config):
    torch.manual_seed(0)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), config)
    model.save_pretrained(folder)
    return folder


def all_but_the_manifest(folder):
    return {name: content for name, content in contents(folder).items() if name != "nemoserve.json"}


@pytest.fixture(
    scope="module",
    params=[{"target_modules": "all-linear"}, {"use_rslora": True, "layers_to_transform": [1]}],
    ids=["all linear layers", "rsLoRA on one layer"],
)
def adapter(request, base, tmp_path_factory):
    config = LoraConfig(r=4, lora_alpha=7, init_lora_weights=False, **request.param)
    return save_with_peft(base, tmp_path_factory.mktemp("peft"), config)


@pytest.fixture(scope="module")
def expected_logits(base, adapter):
    return logits(base, INPUT_IDS, adapter)


def test_a_peft_folder_is_taken_as_it_is(adapter, expected_logits, base, tmp_path):
    out = convert(adapter, tmp_path / "out", base=base)
    torch.testing.assert_close(logits(base, INPUT_IDS, out), expected_logits, atol=1e-5, rtol=0)


def test_a_peft_folder_gives_its_logits_when_merged(adapter, expected_logits, tmp_path):
    merged = convert(ZARR.path, tmp_path / "merged", merge=adapter)
    torch.testing.assert_close(logits(merged, INPUT_IDS), expected_logits, atol=1e-3, rtol=0)


def test_a_converted_adapter_keeps_its_prompt_format_when_converted_again(tmp_path):
    once = convert(Reference("atlas-json").path, tmp_path / "once", base=ATLAS.path)
    twice = convert(once, tmp_path / "twice", base=ATLAS.path)
    assert all_but_the_manifest(twice) == all_but_the_manifest(once)
    prompt_format = json.loads((twice / "prompt_format.json").read_text())
    assert prompt_format["stops"][0] == "\n<extra_id_1>"


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (IA3Config(), "IA3"),
        (LoraConfig(use_dora=True), "use_dora"),
        (LoraConfig(alpha_pattern={"q_proj": 1}), "alpha_pattern"),
        (LoraConfig(modules_to_save=["lm_head"]), "modules_to_save"),
        (LoraConfig(target_modules=["embed_tokens"]), "embed_tokens"),
    ],
)
def test_what_is_not_plain_lora_is_refused(config, expected, base, refusal, tmp_path):
    source = save_with_peft(base, tmp_path / "source", config)
    assert expected in refusal(source, base)
