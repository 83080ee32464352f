"""LoRA beside each family's base in vLLM. vLLM passes over a layer that it cannot adapt, so each has to be tried."""

import pytest
import torch
from safetensors.torch import load_file

from nemoserve import convert
from nemoserve.config import ModelArgs
from nemoserve.engine.model_folder import AdapterConverter
from nemoserve.engine.options import engine_spec
from nemoserve.engine.sizing.model_shape import ModelShape
from nemoserve.errors import ConfigError, UnsupportedError
from tests.support import plain_vllm
from tests.support.nemo_adapters import IDS, SERVED_LIVE, save_adapter_and_sum
from tests.support.references import Reference, logits

IN_FLOAT32 = (
    *("nemo2-qwen2", "nemo2-qwen3-tp2", "nemo2-gemma", "nemo2-gemma2-two-eps", "bridge-gemma3", "nemo2-phi3"),
    *("nemo1-chatglm", "nemo2-starcoder2-tp2", "nemo2-nemotron", "bridge-qwen25-vl", "bridge-nemotron-h-tp2"),
    *("nemo2-mixtral-ep2", "bridge-qwen3-moe-ep2", "bridge-glm45-moe", "bridge-olmoe", "bridge-gpt-oss"),
    *("nemo2-deepseek-v2-lite", "bridge-deepseek-v3"),
)
IN_BFLOAT16 = ("bridge-qwen3-next", "bridge-qwen35")  # On a CPU, vLLM runs a delta net only so.
WITHOUT_LORA_IN_VLLM = ("nemo2-gpt", "nemo1-falcon-7b")
ON_EXPERTS = Reference("bridge-lora-moe-ep2")
_ADAPTER_OPTIONS = ("enable_lora", "lora_target_modules", "worker_extension_cls", "limit_mm_per_prompt", "dtype")


@pytest.fixture(scope="module")
def in_vllm():
    with plain_vllm.vllm_process() as run:
        yield run


def options_and_adapter(base, adapter, device="cpu", **settings):
    """vLLM's options and the converted adapter, as a replica would have them."""
    args = ModelArgs(checkpoint=str(base), adapters={"tuned": str(adapter)}, **{"dtype": "float32"} | settings)
    shape = ModelShape.from_folder(base)
    shape.check(args, device)
    spec = engine_spec(args, device, base, shape, stage_bundles=None)
    converted, _ = AdapterConverter(args, base, max_rank=16).convert("tuned")
    return {key: spec.options[key] for key in _ADAPTER_OPTIONS if key in spec.options}, converted.folder


def served_and_summed_logits(in_vllm, name, folder, model_type=None, dtype="float32"):
    """Both cover a prompt and the steps of an answer, for which an attention may have another kernel."""
    reference = Reference(name)
    adapter, _ = save_adapter_and_sum(reference, folder, rf"(?!.*kv_up_proj){SERVED_LIVE}")
    base = convert(reference.path, folder / "base", model_type=model_type, tokenizer=reference.tokenizer)
    options, converted = options_and_adapter(base, adapter, dtype=dtype)
    token_ids, served = in_vllm(plain_vllm.adapted_logits, base, options, converted, IDS[0].tolist())
    return torch.tensor(served), logits(folder / "summed", torch.tensor([token_ids]))[0, :-1]


@pytest.mark.slow
@pytest.mark.parametrize("name", IN_FLOAT32)
def test_an_adapter_gives_what_the_sum_in_megatron_gives(name, in_vllm, tmp_path):
    torch.testing.assert_close(*served_and_summed_logits(in_vllm, name, tmp_path), atol=1e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", IN_BFLOAT16)
def test_in_16_bits_it_comes_far_nearer_to_that_than_the_base_does(name, in_vllm, tmp_path):
    served, summed = served_and_summed_logits(in_vllm, name, tmp_path, dtype="bfloat16")
    effect = (logits(tmp_path / "base", IDS) - logits(tmp_path / "summed", IDS)).abs().median()
    assert (served - summed).abs().median() < effect / 20


@pytest.mark.slow
@pytest.mark.parametrize("name", [*WITHOUT_LORA_IN_VLLM, "nemo2-mixtral-ep2"])
def test_nemoserves_own_class_takes_adapters(name, in_vllm, tmp_path):
    torch.testing.assert_close(*served_and_summed_logits(in_vllm, name, tmp_path, "megatron_gpt"), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("name", "remedy"),
    [
        *((name, "model_type: megatron_gpt") for name in WITHOUT_LORA_IN_VLLM),
        ("bridge-deepseek-v3", "kv_up_proj.*merge"),
    ],
)
def test_what_vllm_would_not_apply_is_refused(name, remedy, tmp_path):
    reference = Reference(name)
    adapter, _ = save_adapter_and_sum(reference, tmp_path)
    base = convert(reference.path, tmp_path / "base", tokenizer=reference.tokenizer)
    with pytest.raises(UnsupportedError, match=remedy):
        options_and_adapter(base, adapter)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["qwen3_moe", "megatron_gpt"])
def test_vllm_loads_lora_on_experts_for_its_gpu_kernel(model_type, in_vllm, tmp_path):
    """That kernel cannot run here. So what it is given is compared with the merge, which gives the reference."""
    base = convert(ON_EXPERTS.base.path, tmp_path / "base", model_type=model_type)
    merged = convert(ON_EXPERTS.base.path, tmp_path / "merged", merge=ON_EXPERTS.path)
    before, after = (load_file(next(folder.glob("*.safetensors"))) for folder in (base, merged))
    options, converted = options_and_adapter(base, ON_EXPERTS.path, "cuda", adapt_experts=True)
    layers = in_vllm(plain_vllm.experts_updates, base, options, converted)
    assert len(layers) == 2
    for layer, matrices in enumerate(layers):
        for matrix, experts in zip(("gate_proj", "up_proj", "down_proj"), matrices, strict=True):
            for expert, update in enumerate(experts):
                name = f"model.layers.{layer}.mlp.experts.{expert}.{matrix}.weight"
                assert (after[name] != before[name]).any()
                torch.testing.assert_close(torch.tensor(update), after[name] - before[name], atol=1e-5, rtol=0)


def test_lora_on_experts_needs_the_option_and_a_gpu(tmp_path):
    base = convert(ON_EXPERTS.base.path, tmp_path)
    with pytest.raises(UnsupportedError, match="adapt_experts"):
        options_and_adapter(base, ON_EXPERTS.path, "cuda")
    with pytest.raises(ConfigError, match="only on a GPU"):
        options_and_adapter(base, ON_EXPERTS.path, "cpu", adapt_experts=True)
