"""Each family on real vLLM, through the exporter and with its weights read straight from the checkpoint."""

import pytest
import torch

from nemoserve import vLLMExporter
from tests.support.megatron_weights import stored_tensors, with_weights
from tests.support.references import Reference, edit_config

pytestmark = pytest.mark.slow

# On a CPU, vLLM runs a delta net only in bfloat16, and Nemotron 3's experts not at all.
IN_BFLOAT16 = ("bridge-qwen3-next", "bridge-qwen35")
IN_FLOAT32 = (
    *("nemo2-deepseek-v2-lite", "bridge-deepseek-v3", "bridge-glm45-moe", "bridge-gpt-oss", "bridge-olmoe"),
    *("bridge-qwen3-moe-ep2", "bridge-nemotron-h-tp2", "nemo2-gemma2-two-eps", "bridge-gemma3", "nemo2-phi3"),
    *("nemo1-chatglm", "nemo1-premcore-gpt2b", "mlm-gpt-legacy-tp2pp2", "bridge-qwen25-vl"),
)


def assert_greedy(reference, checkpoint, folder, dtype):
    # These two prompts begin with BOS only as a matter of form, so that is asked for.
    overrides = {"add_bos": True} if reference.name == "nemo1-premcore-gpt2b" else {}
    prompts = reference.expected["prompts"]
    with vLLMExporter() as exporter:
        settings = {"tokenizer": reference.tokenizer, "overrides": overrides, "weight_storage": "memory"}
        exporter.export(checkpoint, folder, None, dtype=dtype, max_model_len=256, **settings)
        answers = exporter.forward([prompt["prompt"] for prompt in prompts], 16)
    assert answers == [[prompt["greedy_text"]] for prompt in prompts]


@pytest.mark.parametrize("name", IN_FLOAT32 + IN_BFLOAT16)
def test_a_reference_gives_its_greedy_tokens(name, tmp_path):
    reference = Reference(name)
    assert_greedy(reference, reference.path, tmp_path, "bfloat16" if name in IN_BFLOAT16 else "float32")


@pytest.mark.parametrize("name", ["nemo1-falcon-7b", "nemo1-falcon-40b-tp2"])
def test_a_falcon_with_an_mlp_as_wide_as_the_real_ones_gives_its_greedy_tokens(name, tmp_path):
    """Zeros widen the reference's MLP to the four times the hidden size that vLLM takes, and change nothing else."""
    reference = Reference(name)
    tensors = stored_tensors(reference)
    for key, tensor in tensors.items():
        if "linear_fc" in key:
            tensors[key] = torch.cat([tensor, torch.zeros_like(tensor)], dim=int("fc2" in key))
    source = edit_config(with_weights(reference, tmp_path / "source", tensors), ffn_hidden_size=512)
    assert_greedy(reference, source, tmp_path / "exported", "float32")
