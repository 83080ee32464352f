"""The dense Qwen 3.5, for text: a Qwen3-Next with an MLP in each layer."""

from functools import partial

from nemoserve.checkpoint.model_code import BRIDGE
from nemoserve.families.family import Family
from nemoserve.families.kin import delta_net
from nemoserve.families.kin.delta_net import DeltaNet
from nemoserve.families.rules import Rule
from nemoserve.families.settings.architecture import Architecture
from nemoserve.families.shared_rules import mlp
from nemoserve.families.splits import split_rows


def _tensor_table(model: Architecture) -> list[Rule]:
    query, key, value, z, beta, alpha = model.own(DeltaNet).projected_rows.values()
    split_in_proj = partial(split_rows, sizes=(query + key + value, z, beta, alpha))
    return delta_net.decoder(model, ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"), split_in_proj) + mlp(model)


FAMILY = Family(
    name="qwen3_5_text",
    hf_class="Qwen3_5ForCausalLM",
    allowed_traits=delta_net.TRAITS,
    own_settings=(DeltaNet,),
    presets=rf"{BRIDGE}qwen\.modeling_qwen35\.\w+\.(Qwen35HybridModel(Config|Builder)|qwen35_hybrid_stack_spec)",
    tensor_table=_tensor_table,
    zero_centered_gain=True,
    own_config=delta_net.config,
)
