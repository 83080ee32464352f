"""The reward references, and what transformers makes of a converted one."""

import torch
from safetensors.torch import load_file
from transformers import AutoModel

from tests.support.references import Reference

RANKER = Reference("nemo1-llama31-reward")  # One score.
STEERLM = Reference("nemo1-nemotron-reward-tp2")  # Nine scores.
# The first prompt of each is this chat, in that model's format.
CHAT = [{"role": "user", "content": "What is a class?"}, {"role": "assistant", "content": "An object."}]


def recorded_scores(reference):
    return load_file(reference.folder / "expected.safetensors")["scores"]


def scored(folder, reference):
    """The scores of the reference's prompts."""
    model = AutoModel.from_pretrained(folder, dtype=torch.float32)
    weights = load_file(next(folder.glob("*.safetensors")))
    with torch.no_grad():
        last = [
            model(torch.tensor([case["input_ids"]])).last_hidden_state[0, -1] for case in reference.expected["prompts"]
        ]
    return torch.stack(last) @ weights["score.weight"].T + weights["score.bias"]
