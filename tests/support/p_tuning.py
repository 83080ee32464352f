"""The p-tuning reference, and others like it."""

from dataclasses import dataclass

import torch

from tests.support.references import Reference, edit_adapter_weights

VIRTUAL_TOKENS = 10


@dataclass(frozen=True)
class PTuningReference(Reference):
    """Its recorded prompts begin with a placeholder for each virtual token, which a client does not send."""

    @property
    def expected(self):
        expected = super().expected
        for prompt in expected["prompts"]:
            prompt["input_ids"] = prompt["input_ids"][VIRTUAL_TOKENS:]
        return expected


P_TUNING = PTuningReference("nemo1-ptuning")  # For ZARR.


def with_other_tokens(folder, seed):
    """An adapter like the reference, but with other embeddings for its MLP to start from."""

    def redrawn(state):
        (name,) = (name for name in state if name.endswith("ptuning_adapter.embedding.weight"))
        return state | {name: torch.randn(state[name].shape, generator=torch.Generator().manual_seed(seed))}

    return edit_adapter_weights(P_TUNING.unpacked(folder), redrawn)
