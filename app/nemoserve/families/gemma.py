"""The first Gemma: a Llama with GELU, zero-centred norms and scaled embeddings."""

from dataclasses import dataclass
from typing import Self

from nemoserve.checkpoint.setting_types import flag
from nemoserve.checkpoint.training_config import TrainingConfig
from nemoserve.families.family import Family
from nemoserve.families.settings.architecture import Architecture, OwnSettings
from nemoserve.families.shared_rules import ATTENTION_AND_NORMS, GATED_MLP
from nemoserve.families.traits import ALWAYS, ANY_GELU, LLAMA_LIKE, NEVER
from nemoserve.json_types import JsonObject


@dataclass(frozen=True)
class EmbeddingScaling(OwnSettings):
    """Whether the embeddings are multiplied by the square root of the hidden size."""

    enabled: bool

    @classmethod
    def read(cls, config: TrainingConfig) -> Self:
        # In NeMo 2 and Megatron-Bridge, Gemma's class does this, and no key says so.
        is_gemma_class = ".Gemma" in config.model_class
        return cls(enabled=config.get(flag, "apply_embedding_scaling", default=is_gemma_class))

    def traits(self) -> dict[str, bool]:
        return {"apply_embedding_scaling": self.enabled}


def _config(model: Architecture) -> JsonObject:
    activation = model.mlp.activation
    return {
        "rms_norm_eps": model.norm.epsilon,
        # For Gemma, transformers reads "gelu" as the tanh form, and vLLM reads only the second key.
        "hidden_act": "gelu_python" if activation == "gelu" else activation,
        "hidden_activation": activation,
    }


GEMMA = Family(
    name="gemma",
    hf_class="GemmaForCausalLM",
    allowed_traits={**LLAMA_LIKE, "activation": ANY_GELU, "apply_embedding_scaling": ALWAYS, "rope scaling": NEVER},
    tensor_table=ATTENTION_AND_NORMS + GATED_MLP,
    own_config=_config,
    own_settings=(EmbeddingScaling,),
    other_class_names=("codegemma",),
    zero_centered_gain=True,
    adds_bos=True,
)
