"""The first Gemma: a Llama with GELU, zero-centred norms and scaled embeddings."""

from nemoserve.checkpoint.model_code import BRIDGE, NEMO, nvidia_classes
from nemoserve.families.family import Family, OwnCode
from nemoserve.families.kin import gemma
from nemoserve.families.rules import Rule
from nemoserve.families.settings.architecture import Architecture
from nemoserve.families.shared_rules import llama_decoder, mlp
from nemoserve.json_types import JsonObject


def _tensor_table(model: Architecture) -> list[Rule]:
    return llama_decoder(model) + mlp(model)


def _config(model: Architecture) -> JsonObject:
    activation = model.mlp.activation
    return {
        "rms_norm_eps": model.norm.epsilon,
        # For Gemma, transformers reads "gelu" as the tanh form, and vLLM reads only the second key.
        "hidden_act": "gelu_python" if activation == "gelu" else activation,
        "hidden_activation": activation,
    }


FAMILY = Family(
    name="gemma",
    hf_class="GemmaForCausalLM",
    allowed_traits=gemma.TRAITS,
    own_settings=(gemma.EmbeddingScaling,),
    own_code=OwnCode(rf"({NEMO}|{BRIDGE})[\w.]+\.(Code)?GemmaModel(Provider\w*)?", gemma.imply_embedding_scaling),
    presets=nvidia_classes("(Code)?Gemma"),
    tensor_table=_tensor_table,
    zero_centered_gain=True,
    own_config=_config,
    adds_bos=True,
)
