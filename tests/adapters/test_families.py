"""Adapters on every family: merged, and converted beside a base whose layers are fused, transposed or rescaled."""

import re

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file

from nemoserve import convert
from nemoserve.adapters.base import AdapterBase
from tests.support.megatron_weights import stored_tensors, with_weights
from tests.support.references import GENERATIVE, Reference, edit_config, editing_config, load_in_transformers, logits
from tests.support.refused_conversions import assert_refused

RANK, ALPHA = 4, 6
ONE_OF_EACH_FAMILY = {reference.family: reference for reference in GENERATIVE}
ADAPTED_IN_NEMO = re.compile(r"decoder\.layers\.\d+\.(self_attention|mlp)\.linear_\w+(?=\.weight$)")
IDS = torch.arange(3, 40)[None]


def assert_same_logits(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", ONE_OF_EACH_FAMILY)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_a_merged_peft_adapter_gives_what_peft_gives(family, tmp_path):
    torch.manual_seed(0)
    reference = ONE_OF_EACH_FAMILY[family]
    base = convert(reference.path, tmp_path / "base", tokenizer=reference.tokenizer)
    # PEFT takes no adapter for Mamba's own layers, and has its own way with the MLPs of a mixture of experts.
    has_experts = any("expert" in name for name in load_file(next(base.glob("*.safetensors"))))
    left_out = r"visual|mixer\.(in|out)_proj" + (r"|\.mlp\." if has_experts else "")
    modules = [name for name in AdapterBase.from_folder(base).modules if not re.search(left_out, name)]
    kinds = sorted({".".join(name.split(".")[-2:]) for name in modules})
    config = LoraConfig(
        r=RANK, lora_alpha=ALPHA, target_modules=kinds, exclude_modules=".*visual.*", init_lora_weights=False
    )
    adapted = get_peft_model(load_in_transformers(base), config).eval()
    adapted.save_pretrained(tmp_path / "adapter")

    merged = convert(reference.path, tmp_path / "merged", tokenizer=reference.tokenizer, merge=tmp_path / "adapter")

    with torch.no_grad():
        assert_same_logits(logits(merged, IDS), adapted(IDS).logits)


def save_adapter_and_sum(reference, folder):
    """Save a NeMo adapter for every linear layer, and the checkpoint that is Megatron's weights plus that adapter."""
    torch.manual_seed(0)
    tensors = stored_tensors(reference)
    adapter = {}
    for name, weight in tensors.items():
        if match := ADAPTED_IN_NEMO.match(name):
            a, b = torch.randn(RANK, weight.shape[1]) / 10, torch.randn(weight.shape[0], RANK) / 10
            adapter |= {f"{match[0]}.adapter.linear_in.weight": a, f"{match[0]}.adapter.linear_out.weight": b}
            weight += ALPHA / RANK * b @ a
    with editing_config(with_weights(reference, folder / "adapter", adapter)) as document:
        lora = {"_target_": "peft.LoRA", "dim": RANK, "alpha": ALPHA}
        if "config" in document:
            document["model_transform"] = lora
        elif "model" in document:
            document["peft"] = lora
        else:
            document["peft"] = {"peft_scheme": "lora", "lora_tuning": {"adapter_dim": RANK, "alpha": ALPHA}}
    summed = convert(with_weights(reference, folder / "sum", tensors), folder / "summed", tokenizer=reference.tokenizer)
    return folder / "adapter", logits(summed, IDS)


@pytest.mark.parametrize(
    "name",
    [
        *("nemo2-gpt", "nemo2-phi3", "nemo2-gemma2-two-eps", "nemo1-falcon-7b", "nemo1-chatglm"),
        *("bridge-deepseek-v3", "bridge-gpt-oss", "bridge-qwen35", "bridge-nemotron3-moe", "bridge-qwen25-vl"),
    ],
)
def test_a_merged_nemo_adapter_gives_what_the_sum_in_megatron_gives(name, tmp_path):
    reference = Reference(name)
    adapter, expected = save_adapter_and_sum(reference, tmp_path)
    merged = convert(reference.path, tmp_path / "merged", tokenizer=reference.tokenizer, merge=adapter)
    assert_same_logits(logits(merged, IDS), expected)


@pytest.mark.parametrize("name", ["nemo2-gpt", "nemo2-gemma2-two-eps"], ids=["transposed", "rescaled"])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_a_converted_nemo_adapter_gives_that_too(name, tmp_path):
    reference = Reference(name)
    adapter, expected = save_adapter_and_sum(reference, tmp_path)
    base = convert(reference.path, tmp_path / "base")
    assert_same_logits(logits(base, IDS, convert(adapter, tmp_path / "lora", base=base)), expected)


def test_an_adapter_fits_a_phi3_that_was_trained_on_longer_samples(tmp_path):
    reference = Reference("nemo2-phi3")
    adapter, expected = save_adapter_and_sum(reference, tmp_path)
    merged = convert(reference.path, tmp_path / "merged", merge=edit_config(adapter, seq_length=64))
    assert_same_logits(logits(merged, IDS), expected)


def test_a_setting_that_changed_only_the_adapters_run_is_refused_until_vouched_for(tmp_path):
    reference = Reference("nemo2-phi3")
    adapter, _ = save_adapter_and_sum(reference, tmp_path)
    base = convert(reference.path, tmp_path / "base")
    assert_refused(edit_config(adapter, qk_l2_norm=True), "qk_l2_norm", flags=["--base", base])
    lora = convert(adapter, tmp_path / "lora", base=base, harmless_settings=["qk_l2_norm"])
    assert (lora / "adapter_model.safetensors").is_file()
