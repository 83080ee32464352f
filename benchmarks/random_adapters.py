"""Make any number of LoRA adapters for the tiny model, and tell which of them gave an answer.

Neither goes through nemoserve's adapter code, so this is an independent check on it.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM

from nemoserve.engine.vector_math import initialize_vector_math
from nemoserve.local.conversion import convert
from tests.support.references import LORA, ZARR, edit_config, pack

RANK = 8
ALPHA = 16
LOGIT_TOLERANCE = 1e-3
# NeMo's unfused adapters, each of which belongs to one Hugging Face module.
NEMO_NAMES = {
    "self_attn.q_proj": "self_attention.adapter_layer.lora_unfused_kqv_adapter.q_adapter",
    "self_attn.k_proj": "self_attention.adapter_layer.lora_unfused_kqv_adapter.k_adapter",
    "self_attn.v_proj": "self_attention.adapter_layer.lora_unfused_kqv_adapter.v_adapter",
    "mlp.gate_proj": "mlp.adapter_layer.lora_unfused_hto4h_adapter.gate_adapter",
    "mlp.up_proj": "mlp.adapter_layer.lora_unfused_hto4h_adapter.up_adapter",
    "self_attn.o_proj": "self_attention.adapter_layer.lora_dense_attention_adapter",
    "mlp.down_proj": "mlp.adapter_layer.lora_4htoh_adapter",
}


class LoraMatrices(NamedTuple):
    base_key: str  # Hugging Face's name for the weight that they adapt.
    nemo_name: str
    a: torch.Tensor
    b: torch.Tensor


class RandomAdapters:
    """An adapter's number is the seed of its weights, so none has to be kept."""

    def __init__(self, scratch: Path) -> None:
        initialize_vector_math()
        self._model = AutoModelForCausalLM.from_pretrained(convert(ZARR.path, scratch / "base"), dtype=torch.float32)
        self._base_weights = self._model.requires_grad_(False).state_dict()
        tuning = {"variant": "canonical", "adapter_dim": RANK, "alpha": ALPHA}
        self._template = LORA.unpacked(scratch / "template")
        edit_config(self._template, peft={"peft_scheme": "lora", "lora_tuning": tuning})

    def write(self, adapter: int, folder: Path) -> None:
        state = {}
        for lora in self._matrices(adapter):
            state[f"{lora.nemo_name}.linear_in.weight"] = lora.a
            state[f"{lora.nemo_name}.linear_out.weight"] = lora.b
        torch.save(state, self._template / "model_weights.ckpt")
        pack(self._template, folder / f"{adapter}.nemo")

    def is_answer_of(self, adapter: int, prompt: Sequence[int], answer: Sequence[int]) -> bool:
        """Whether each token of the answer is the likeliest, or as good as, with this adapter merged in."""
        merged_weights = {
            lora.base_key: self._base_weights[lora.base_key] + ALPHA / RANK * lora.b @ lora.a
            for lora in self._matrices(adapter)
        }
        token_ids = torch.tensor([[*prompt, *answer]])
        output = torch.func.functional_call(self._model, merged_weights, (token_ids,))
        logits = output.logits[0, len(prompt) - 1 : -1]
        best = logits.max(1).values
        chosen = logits[range(len(answer)), list(answer)]
        return bool((best - chosen < LOGIT_TOLERANCE).all())

    def _matrices(self, adapter: int) -> Iterator[LoraMatrices]:
        torch.manual_seed(adapter)
        for layer in range(self._model.config.num_hidden_layers):
            for module, nemo_name in NEMO_NAMES.items():
                base_key = f"model.layers.{layer}.{module}.weight"
                rows, columns = self._base_weights[base_key].shape
                a = torch.randn(RANK, columns) * 0.1
                b = torch.randn(rows, RANK) * 0.1
                yield LoraMatrices(base_key, f"model.decoder.layers.{layer}.{nemo_name}", a, b)
