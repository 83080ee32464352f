"""The retrieval references, and what transformers makes of a converted one."""

import torch
from safetensors.torch import load_file
from transformers import AutoModel, AutoTokenizer

from tests.support.references import Reference

EMBEDDER = Reference("nemo2-llama-embedding")
RERANKER = Reference("nemo2-llama-reranker")
TEXTS = [prompt["prompt"] for prompt in EMBEDDER.expected["prompts"]]
IDS = [prompt["input_ids"] for prompt in EMBEDDER.expected["prompts"]]
VECTORS = load_file(EMBEDDER.folder / "expected.safetensors")["embeddings"]
SCORES = load_file(RERANKER.folder / "expected.safetensors")["scores"]
QUERY = "what is a class?"
PASSAGES = ["A class holds functions.", "Ünï 日本語", "The list is empty."]


def assert_near(found, expected):
    torch.testing.assert_close(torch.as_tensor(found), torch.as_tensor(expected), atol=1e-3, rtol=0)


def pooled(folder, texts, adapter=None):
    """For each text, the mean of its last hidden states."""
    model = AutoModel.from_pretrained(folder, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    if adapter:
        model.load_adapter(str(adapter))
    with torch.no_grad():
        return torch.cat([model(**tokenizer(text, return_tensors="pt")).last_hidden_state.mean(1) for text in texts])


def embedded(folder, texts, adapter=None):
    """The vectors that an embedding model should give for these texts."""
    return torch.nn.functional.normalize(pooled(folder, texts, adapter))


def scored(folder, texts):
    """The scores that a reranker should give for these texts, as one column."""
    weights = load_file(next(folder.glob("*.safetensors")))
    return pooled(folder, texts) @ weights["score.weight"].T


def random_adapter(base, folder):
    """Write a PEFT adapter with random weights for the converted model `base` into `folder`."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    config = LoraConfig(r=4, target_modules=["q_proj", "v_proj", "down_proj"], init_lora_weights=False)
    get_peft_model(AutoModel.from_pretrained(base, dtype=torch.float32), config).save_pretrained(folder)
    return folder
