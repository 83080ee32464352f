"""SmolLM2 as NeMo 1 would have saved it."""

import shutil
from pathlib import Path

import torch
import yaml
from safetensors.torch import load_file
from transformers import AutoConfig

from benchmarks.megatron_writer import write_torch_dist
from benchmarks.workloads import SMOL
from nemoserve.checkpoint.source import locate

# Each of Megatron's tensors in a layer, and the tensors of transformers that it joins.
_LAYER_TENSORS = {
    "self_attention.linear_qkv.layer_norm_weight": ["input_layernorm"],
    "self_attention.linear_qkv.weight": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "self_attention.linear_proj.weight": ["self_attn.o_proj"],
    "mlp.linear_fc1.layer_norm_weight": ["post_attention_layernorm"],
    "mlp.linear_fc1.weight": ["mlp.gate_proj", "mlp.up_proj"],
    "mlp.linear_fc2.weight": ["mlp.down_proj"],
}


def save(folder: Path, step: int) -> None:
    """The weights differ a little from one step to the next."""
    source = Path(locate(SMOL["checkpoint"], accept_hugging_face=True).name)
    config = AutoConfig.from_pretrained(source)
    weights = load_file(source / "model.safetensors")

    def joined(layer: int, names: list[str]) -> torch.Tensor:
        parts = [weights[f"model.layers.{layer}.{name}.weight"] for name in names]
        groups = config.num_key_value_heads if "q_proj" in names[0] else 1
        return torch.cat([part.unflatten(0, (groups, -1)) for part in parts], dim=1).flatten(0, 1)

    tensors = {
        f"model.decoder.layers.{key}": torch.stack([joined(layer, names) for layer in range(config.num_hidden_layers)])
        for key, names in _LAYER_TENSORS.items()
    }
    tensors["model.embedding.word_embeddings.weight"] = weights["model.embed_tokens.weight"]
    tensors["model.decoder.final_layernorm.weight"] = weights["model.norm.weight"] * (1 + step / 50)
    write_torch_dist(folder / "model_weights", tensors.items(), tp=1)
    settings = {
        "mcore_gpt": True,
        "num_layers": config.num_hidden_layers,
        "hidden_size": config.hidden_size,
        "ffn_hidden_size": config.intermediate_size,
        "num_attention_heads": config.num_attention_heads,
        "num_query_groups": config.num_key_value_heads,
        "encoder_seq_length": config.max_position_embeddings,
        "position_embedding_type": "rope",
        "rotary_base": config.rope_parameters["rope_theta"],
        "normalization": "rmsnorm",
        "activation": "swiglu",
        "bias": False,
        "share_embeddings_and_output_weights": True,
        "tokenizer": {"library": "huggingface", "type": SMOL["checkpoint"]},
    }
    (folder / "model_config.yaml").write_text(yaml.safe_dump(settings))
    (folder / "tokenizer").mkdir()
    for file in source.glob("tokenizer*.json"):
        shutil.copy(file, folder / "tokenizer")
