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
from tests.support.references import (
    GENERATIVE,
    Reference,
    config_path,
    edit_config,
    editing_config,
    load_in_transformers,
    logits,
    set_in_model_section,
)
from tests.support.refused_conversions import assert_refused

RANK, ALPHA = 4, 6
ONE_OF_EACH_FAMILY = {reference.family: reference for reference in GENERATIVE}
SERVED_LIVE = r"decoder\.layers\.\d+\.(self_attention|mlp|mixer)\.(linear_\w+|out_proj)"
AMONG_EXPERTS = r"decoder\.layers\.\d+\.mlp\.(router|(experts\.\d+|shared_experts)\.linear_\w+)"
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


def save_adapter_and_sum(reference, folder, modules=SERVED_LIVE, scheme="LoRA"):
    """Save a NeMo adapter for these modules, and run the checkpoint that is Megatron's weights plus that adapter."""
    torch.manual_seed(0)
    tensors = stored_tensors(reference)
    adapter = {}
    for name, weight in tensors.items():
        module = name.removesuffix(".weight")
        if not re.fullmatch(modules, module):
            continue
        a, b = torch.randn(RANK, weight.shape[1]) / 10, torch.randn(weight.shape[0], RANK) / 10
        adapter |= {f"{module}.adapter.linear_in.weight": a, f"{module}.adapter.linear_out.weight": b}
        weight += ALPHA / RANK * b @ a
        if scheme == "DoRA":
            factors = 0.5 + torch.rand(len(weight))
            adapter[f"{module}.adapter.weight_magnitude"] = factors * weight.norm(dim=1)
            weight *= factors[:, None]
            if module.endswith("linear_qkv") and f"{module}.bias" in tensors:  # Megatron adds the others' later.
                tensors[f"{module}.bias"] *= factors
    with editing_config(with_weights(reference, folder / "adapter", adapter)) as document:
        set_in_model_section(document, {"tensor_model_parallel_size": 1})
        lora = {"_target_": f"peft.{scheme}", "dim": RANK, "alpha": ALPHA}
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
