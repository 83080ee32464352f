"""The kinds of model and the settings that no family can express, and the refusals that name them."""

import re
import reprlib
from collections.abc import Mapping

from nemoserve.checkpoint.retrieval import is_retrieval_class
from nemoserve.checkpoint.training_config import TrainingConfig
from nemoserve.errors import UnsupportedError

# For each setting, the values besides null at which it changes nothing.
HarmlessValues = Mapping[str, tuple[object, ...]]

INEXPRESSIBLE_SETTINGS: HarmlessValues = {
    "activation_func_clamp_value": (),
    "apply_residual_connection_post_layernorm": (False,),
    "attention_output_gate": (False,),
    "attn_logit_softcapping": (0,),
    "experimental_attention_variant": (),
    "final_logit_softcapping": (0,),
    "glu_linear_offset": (0,),
    "headscale": (False,),
    "heterogeneous_block_specs": (False,),
    "is_hybrid_model": (False,),
    "mrope_section": (),
    "mtp_num_layers": (0,),
    "multi_latent_attention": (False,),
    "no_rope_freq": (),
    "qk_l2_norm": (False,),
    "query_pre_attn_scalar": (),
    "rotary_interleaved": (False,),
    "rotary_scaling_factor": (1,),
    "softmax_scale": (),
    "softmax_type": ("vanilla",),
    "transformer_block_type": ("pre_ln",),
    "use_mup": (False,),
    "window_attn_skip_freq": (),
}
_SPEECH_CLASS = re.compile(r"\.(asr|tts|audio|speechlm\d?)\.")
_EMBEDDER_OR_RERANKER_CLASS = re.compile(r"Embedding|Re[Rr]anker")


def refuse_other_models(config: TrainingConfig) -> None:
    """Refuse a speech model, for instance, by saying what it is, before its settings are found wanting one by one."""
    model_class = config.model_class
    if _SPEECH_CLASS.search(model_class) or config.peek("preprocessor").value:
        raise UnsupportedError(
            f"This is a speech model ({model_class or 'it has an audio preprocessor'}). "
            "nemoserve serves language models only; run it with NeMo or Riva."
        )
    if _EMBEDDER_OR_RERANKER_CLASS.search(model_class) and not is_retrieval_class(model_class):
        raise UnsupportedError(
            f"This embedding or reranking model ({model_class}) is not supported. Of those, NeMo 2's "
            "LlamaEmbeddingModel and ReRankerModel are. Serve it with NeMo."
        )
    config.stack.refuse_other_models(config)


def require_harmless(config: TrainingConfig, settings: HarmlessValues) -> None:
    """Refuse the first of these settings that has a value at which it changes the model."""
    for name, harmless_values in settings.items():
        value = config.peek(name).value
        if value is not None and value not in harmless_values:
            raise inexpressible(name, value)


def inexpressible(key: str, value: object) -> UnsupportedError:
    """Make the error for a setting that would be lost in conversion."""
    return UnsupportedError(
        f"The model was trained with {key}={reprlib.repr(value)}, which no supported family can express, so its "
        f"answers would change. If the record is wrong, correct it with `--set {key}=VALUE` or `overrides`."
    )
