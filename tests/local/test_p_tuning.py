"""P-tuning on real vLLM, through the exporter."""

import pytest
import torch
from safetensors.torch import load_file

from nemoserve import convert, vLLMExporter
from tests.support.megatron_weights import with_weights
from tests.support.p_tuning import P_TUNING, VIRTUAL_TOKENS
from tests.support.references import ZARR, Reference, edit_config, load_in_transformers


def test_it_gives_the_reference_text_and_logits(tmp_path):
    prompts = P_TUNING.expected["prompts"]
    texts = [prompt["prompt"] for prompt in prompts]
    with vLLMExporter() as exporter:
        exporter.export(ZARR.path, tmp_path, "llama", dtype="float32", lora_checkpoints=[P_TUNING.path])
        answers = exporter.forward(texts, 16, lora_uids=["0"] * len(texts))
        _, found = exporter.forward(texts[:1], 1, lora_uids=["0"], output_context_logits=True)
    assert answers == [[prompt["greedy_text"]] for prompt in prompts]
    assert torch.as_tensor(found[0]).argmax(-1).flatten()[-1] == prompts[0]["greedy_ids"][0]


@pytest.mark.slow
def test_on_a_model_with_learned_positions_it_takes_their_place_too(tmp_path):
    """NeMo's older GPT converts to GPT-2, whose class takes no LoRA."""
    gpt = Reference("nemo1-premcore-gpt-tp2")
    state = torch.load(P_TUNING.unpacked(tmp_path / "template") / "model_weights.ckpt")
    renamed = {name.replace(".embedding.adapter_layer", ".language_model.adapter_layer"): state[name] for name in state}
    source = with_weights(gpt, tmp_path / "source", renamed)
    for rank_file in source.glob("mp_rank_*/*"):
        rank_file.unlink()
    sizes = {"virtual_tokens": VIRTUAL_TOKENS, "bottleneck_dim": 64, "embedding_dim": 32}
    edit_config(source, tensor_model_parallel_size=1, peft={"peft_scheme": "ptuning", "p_tuning": sizes})

    base = convert(gpt.path, tmp_path / "base")
    table = load_file(convert(source, tmp_path / "out", base=base) / "adapter_model.safetensors")["prompt_embeddings"]
    model = load_in_transformers(base)
    # As in NeMo, the first rows of the sum of tokens and positions are replaced.
    model.transformer.drop.register_forward_hook(lambda _, __, sums: torch.cat([table[None], sums[:, len(table) :]], 1))
    prompt = gpt.expected["prompts"][0]
    with torch.no_grad():
        expected = model(torch.tensor([[0] * len(table) + prompt["input_ids"]])).logits[0, len(table) :]

    with vLLMExporter() as exporter:
        exporter.export(gpt.path, tmp_path / "served", None, dtype="float32", lora_checkpoints=[source])
        _, found = exporter.forward([prompt["prompt"]], 1, lora_uids=["0"], output_context_logits=True)
    torch.testing.assert_close(torch.as_tensor(found[0]).reshape(expected.shape), expected, atol=1e-3, rtol=0)
