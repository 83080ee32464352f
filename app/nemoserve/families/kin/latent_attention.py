"""Multi-head latent attention, which DeepSeek's families have."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from nemoserve.checkpoint.setting_types import count, flag, number, number_or_zero, text
from nemoserve.checkpoint.training_config import TrainingConfig
from nemoserve.families.settings.architecture import OwnSettings, Traits
from nemoserve.families.settings.layers import Layer
from nemoserve.families.settings.positions import yarn_magnitude
from nemoserve.families.settings.unsupported import inexpressible
from nemoserve.json_types import JsonObject

_YARN_SETTINGS = ("original_max_position_embeddings", "beta_fast", "beta_slow", "mscale", "mscale_all_dim")
_SETTINGS = (
    *_YARN_SETTINGS,
    *("q_lora_rank", "kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim"),
    *("rope_type", "rotary_scaling_factor"),
)
_EPSILON_IN_TRANSFORMERS = 1e-6


@dataclass(frozen=True)
class LatentAttention(OwnSettings):
    """Keys and values, and perhaps queries, pass through a narrow latent. Only a part of each head is rotated."""

    query_rank: int | None  # None if the queries have no latent.
    kv_rank: int
    plain_head_size: int  # The part of a query or key head that is not rotated.
    rotary_head_size: int
    value_head_size: int
    yarn: JsonObject | None  # As `rope_scaling` in a Hugging Face config.

    @classmethod
    def read(cls, config: TrainingConfig, layers: Sequence[Layer]) -> Self | None:
        config.pass_over("attention_latent_norm_epsilon", because="only DeepSeek V4's attention reads it")
        if not config.get(flag, "multi_latent_attention", default=None):
            config.pass_over(*_SETTINGS, because="the model has no latent attention")
            return None
        config.pass_over("kv_channels", "num_query_groups", because="latent attention has sizes of its own")
        if (scale := config.peek("softmax_scale").value) is not None:  # Releases differ in whether they apply it.
            raise inexpressible("softmax_scale", scale)
        if (epsilon := config.get(number, "layernorm_epsilon", default=1e-5)) != _EPSILON_IN_TRANSFORMERS:
            config.note(
                f"The norms of the latents have the epsilon {epsilon}. vLLM goes by that, but transformers always uses "
                f"{_EPSILON_IN_TRANSFORMERS}, so its logits differ slightly."
            )
        return cls(
            query_rank=config.get(count, "q_lora_rank", default=None),
            kv_rank=config.require(count, "kv_lora_rank"),
            plain_head_size=config.require(count, "qk_head_dim"),
            rotary_head_size=config.require(count, "qk_pos_emb_head_dim"),
            value_head_size=config.require(count, "v_head_dim"),
            yarn=_read_yarn(config),
        )

    def traits(self) -> Traits:
        return {"multi_latent_attention": True}


def _read_yarn(config: TrainingConfig) -> JsonObject | None:
    factor = config.require(number, "rotary_scaling_factor")
    rope_type = config.get(text, "rope_type", default="yarn")
    if factor == 1:
        config.pass_over("rope_type", *_YARN_SETTINGS, because="YaRN stretches the context by a factor of 1")
        return None
    mscale, mscale_all_dim = _read_mscales(config)
    if rope_type == "rope" and yarn_magnitude(factor, mscale_all_dim) == 1:
        config.pass_over("rotary_scaling_factor", *_YARN_SETTINGS, because="the model does not use YaRN")
        return None
    if rope_type != "yarn":  # Megatron would still scale the attention as for YaRN.
        raise inexpressible("rope_type", rope_type)
    # Up to Megatron Core 0.13, max_position_embeddings is the length before stretching.
    is_named_outright = config.peek("original_max_position_embeddings").value is not None
    length_key = "original_max_position_embeddings" if is_named_outright else "max_position_embeddings"
    return {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": config.require(count, length_key),
        "beta_fast": config.get(number, "beta_fast", default=32.0),
        "beta_slow": config.get(number, "beta_slow", default=1.0),
        "mscale": mscale,
        "mscale_all_dim": mscale_all_dim,
    }


def _read_mscales(config: TrainingConfig) -> tuple[float, float]:
    mscale = config.require(number, "mscale")
    mscale_all_dim = config.require(number_or_zero, "mscale_all_dim")
    # Megatron Core 0.13 scales the attention by the first, and later releases by the second, as Hugging Face does.
    is_later_release = config.records("experimental_attention_variant")
    transformers_would_ignore_mscale = mscale_all_dim == 0 and mscale != 1
    if (mscale != mscale_all_dim and not is_later_release) or transformers_would_ignore_mscale:
        raise inexpressible("mscale_all_dim", mscale_all_dim)
    return mscale, mscale_all_dim
