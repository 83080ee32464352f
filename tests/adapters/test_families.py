"""Adapters on every family: merged, and converted beside a base whose layers are fused, transposed or rescaled."""

import re

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file

from benchmarks.megatron_writer import write_torch_dist
from nemoserve import convert
from nemoserve.adapters.base import AdapterBase
from tests.support.megatron_weights import stored_tensors, with_weights
from tests.support.nemo_adapters import ALPHA, AMONG_EXPERTS, IDS, RANK, SERVED_LIVE, save_adapter_and_sum
from tests.support.references import (
    GENERATIVE,
    Reference,
    config_path,
    edit_config,
    load_in_transformers,
    logits,
)
from tests.support.refused_conversions import assert_refused

ONE_OF_EACH_FAMILY = {reference.family: reference for reference in GENERATIVE}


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


@pytest.mark.parametrize(
    "name", ["nemo2-mixtral-ep2", "bridge-deepseek-v3", "bridge-gpt-oss", "bridge-qwen3-next", "bridge-nemotron3-moe"]
)
def test_an_adapter_on_experts_and_their_router_merges(name, tmp_path):
    reference = Reference(name)
    adapter, expected = save_adapter_and_sum(reference, tmp_path, f"{SERVED_LIVE}|{AMONG_EXPERTS}")
    assert_same_logits(logits(convert(reference.path, tmp_path / "merged", merge=adapter), IDS), expected)


@pytest.mark.parametrize(
    "name", ["nemo2-qwen2", "nemo2-gpt", "nemo2-gemma2-two-eps"], ids=["bias", "transposed", "rescaled"]
)
def test_dora_merges(name, tmp_path):
    reference = Reference(name)
    adapter, expected = save_adapter_and_sum(reference, tmp_path, scheme="DoRA")
    assert_same_logits(logits(convert(reference.path, tmp_path / "merged", merge=adapter), IDS), expected)


def test_dora_on_a_layer_whose_columns_were_split_over_ranks_is_refused(tmp_path):
    dora = Reference("bridge-dora")
    source = edit_config(dora.unpacked(tmp_path / "source"), tensor_model_parallel_size=2)
    assert_refused(dora.base.path, "no merged weight reproduces", flags=["--merge", source])


def test_doras_row_lengths_of_gate_and_up_are_saved_rank_by_rank(tmp_path):
    reference = Reference("nemo2-qwen2")
    adapter, expected = save_adapter_and_sum(reference, tmp_path, r".*\.linear_fc1", scheme="DoRA")
    tensors = torch.load(adapter / "model_weights.ckpt")
    for name in [name for name in tensors if name.endswith("magnitude")]:
        gate_0, gate_1, up_0, up_1 = tensors[name].chunk(4)
        tensors[name] = torch.cat([gate_0, up_0, gate_1, up_1])
    write_torch_dist(adapter / "weights", tensors.items(), gated=False)
    merged = convert(reference.path, tmp_path / "merged", merge=edit_config(adapter, tensor_model_parallel_size=2))
    assert_same_logits(logits(merged, IDS), expected)


def test_an_adapter_on_mambas_input_projection_is_saved_in_its_pieces(tmp_path):
    reference = Reference("bridge-nemotron-h-tp2")
    adapter, _ = save_adapter_and_sum(reference, tmp_path, modules="none")
    tensors = stored_tensors(reference)
    module = "decoder.layers.0.mixer.in_proj"
    a = torch.randn(RANK, 128) / 10
    saved = {f"{module}.adapter.linear_in.weight": a}
    for piece in ("z", "x", "B", "C", "dt"):
        weight = tensors[f"{module}.weight.{piece}"]
        saved[f"{module}.adapter.linear_out.weight.{piece}"] = b = torch.randn(len(weight), RANK) / 10
        weight += ALPHA / RANK * b @ a
    write_torch_dist(config_path(adapter).parent / "weights", saved.items())
    summed = convert(with_weights(reference, tmp_path / "pieces", tensors), tmp_path / "summed-pieces")
    merged = convert(reference.path, tmp_path / "merged", merge=adapter)
    assert_same_logits(logits(merged, IDS), logits(summed, IDS))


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
