"""In the references many sizes happen to be equal. With others, transformers must still take each tensor."""

import pytest
import torch

from nemoserve import convert
from nemoserve.checkpoint.reader import open_checkpoint
from nemoserve.checkpoint.source import locate
from nemoserve.conversion.model_plan import read_training_config
from nemoserve.conversion.options import ConversionOptions
from nemoserve.families.detection import choose_family, read_model
from nemoserve.families.rules import EXPERT, layer_by_layer
from tests.support.megatron_weights import with_weights
from tests.support.references import Reference, edit_config, logits

DENSE = {"hidden_size": 48, "num_attention_heads": 6, "num_query_groups": 3, "ffn_hidden_size": 56, "kv_channels": 16}
EVEN_HEADS = DENSE | {"kv_channels": 8}
EXPERTS = {"num_moe_experts": 6, "moe_ffn_hidden_size": 20, "moe_router_topk": 3}
SHARED = {"moe_shared_expert_intermediate_size": 60, "num_layers": 3, "moe_layer_freq": [0, 0, 1]}
LATENT = {"q_lora_rank": 22, "kv_lora_rank": 26, "qk_head_dim": 10, "qk_pos_emb_head_dim": 4, "v_head_dim": 14}
MAMBA = {"mamba_num_heads": 10, "mamba_head_dim": 12, "mamba_num_groups": 5, "mamba_state_dim": 14}
DELTA_NET = {
    "linear_num_key_heads": 5,
    "linear_key_head_dim": 12,
    "linear_num_value_heads": 15,
    "linear_value_head_dim": 14,
    "linear_conv_kernel_dim": 3,
}
SIZES = {
    "bridge-qwen3-moe-ep2": DENSE | EXPERTS | {"num_layers": 4, "moe_layer_freq": 2},
    "nemo2-deepseek-v2-lite": DENSE | EXPERTS | SHARED | LATENT | {"q_lora_rank": None},
    "bridge-deepseek-v3": DENSE
    | EXPERTS
    | SHARED
    | LATENT
    | {"moe_router_num_groups": 2, "moe_router_group_topk": 1, "moe_router_topk": 2},
    "bridge-glm45-moe": DENSE | EXPERTS | SHARED | {"qk_layernorm": False},
    "bridge-gpt-oss": DENSE | EXPERTS | {"num_layers": 3},
    "bridge-olmoe": EVEN_HEADS | EXPERTS | {"num_query_groups": 6},
    "bridge-nemotron3-moe": DENSE | EXPERTS | MAMBA | {"hybrid_layer_pattern": "M-|E*M/*E", "num_layers": 5},
    "bridge-qwen3-next": DENSE | EXPERTS | SHARED | DELTA_NET | {"linear_attention_freq": 3},
    "bridge-qwen35": DENSE | DELTA_NET | {"hybrid_layer_pattern": "G-G-|*-", "num_layers": 6},
    "nemo2-gemma2-two-eps": DENSE,
    "bridge-gemma3": DENSE | {"num_layers": 4, "interleaved_attn_pattern": [2, 1]},
    "nemo2-phi3": DENSE,
    "nemo1-chatglm": DENSE,
    "nemo1-falcon-7b": EVEN_HEADS,
    "nemo1-falcon-40b-tp2": EVEN_HEADS,
    "nemo2-gpt": EVEN_HEADS | {"num_query_groups": 6, "seq_length": 100, "share_embeddings_and_output_weights": False},
}


def random_tensors(source):
    """Tensors with the shapes that the family's table expects of this config."""
    config = read_training_config(open_checkpoint(locate(str(source))), ConversionOptions())
    model = read_model(config, None)
    shapes = {"embedding.word_embeddings.weight": (512, model.hidden_size)}
    if not model.tied_embeddings:
        shapes["output_layer.weight"] = (512, model.hidden_size)
    for rule in layer_by_layer(choose_family(model, config, None).tensor_table(model), model):
        for expert in range(model.routed.total if EXPERT in rule.source else 1):
            name = rule.for_expert(expert).source
            shapes[f"{name}.weight" if rule.is_module else name] = rule.shape
            if rule.has_bias:
                shapes[f"{name}.bias"] = rule.shape[:1]
    return {name: torch.randn(shape) / 10 for name, shape in shapes.items()}


@pytest.mark.parametrize("name", SIZES)
def test_a_model_of_other_sizes_loads_and_runs(name, tmp_path):
    reference = Reference(name)
    tensors = random_tensors(edit_config(reference.unpacked(tmp_path / "config"), **SIZES[name]))
    source = edit_config(with_weights(reference, tmp_path / "source", tensors), **SIZES[name])
    out = convert(source, tmp_path / "out", tokenizer=reference.tokenizer)
    assert logits(out, torch.arange(12)[None]).isfinite().all()
