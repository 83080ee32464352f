"""Qwen2.5-VL: a Qwen2 whose RoPE has three axes, and a vision tower that training keeps under Hugging Face's names."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from nemoserve.checkpoint.model_code import BRIDGE
from nemoserve.checkpoint.setting_types import count, counts, text
from nemoserve.checkpoint.training_config import TrainingConfig
from nemoserve.families.family import Family
from nemoserve.families.rules import Rule
from nemoserve.families.settings.architecture import Architecture, OwnSettings, Traits
from nemoserve.families.settings.layers import Layer
from nemoserve.families.settings.unsupported import inexpressible
from nemoserve.families.shared_rules import llama_decoder, mlp
from nemoserve.families.traits import (
    ALWAYS,
    LLAMA_LIKE,
    NEVER,
)
from nemoserve.json_types import JsonObject

_TOKEN_SETTINGS = ("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id")
_VISION_SIZES = (
    *("depth", "hidden_size", "intermediate_size", "num_heads", "out_hidden_size", "in_channels"),
    *("patch_size", "temporal_patch_size", "spatial_merge_size", "window_size"),
)
_VISION_ROPE_BASE = 10000.0  # vLLM has it built in.
_MAX_DEPTH = 1000


@dataclass(frozen=True)
class Vision(OwnSettings):
    """The vision tower, and how its output enters the text."""

    tower: JsonObject  # As `vision_config` in a Hugging Face config.
    token_ids: dict[str, int]
    rope_sections: list[int]  # How many frequencies go to time, height and width.

    @classmethod
    def read(cls, config: TrainingConfig, layers: Sequence[Layer]) -> Self | None:
        if config.peek("vision_config").value is None:
            config.pass_over("mrope_section", *_TOKEN_SETTINGS, because="the model takes no images")
            return None
        if (base := config.peek("vision_config.rope_parameters.rope_theta").value) not in (None, _VISION_ROPE_BASE):
            raise inexpressible("vision_config.rope_parameters.rope_theta", base)
        tower: JsonObject = {name: config.require(count, f"vision_config.{name}") for name in _VISION_SIZES}
        if tower["depth"] > _MAX_DEPTH:
            raise inexpressible("vision_config.depth", tower["depth"])
        tower |= {
            "hidden_act": config.require(text, "vision_config.hidden_act"),
            "fullatt_block_indexes": config.require(counts, "vision_config.fullatt_block_indexes"),
            "tokens_per_second": config.require(count, "vision_config.tokens_per_second"),
        }
        token_ids = {name: config.require(count, name) for name in _TOKEN_SETTINGS}
        return cls(tower, token_ids, config.require(counts, "mrope_section"))

    def traits(self) -> Traits:
        return {"vision_config": True}


def _tensor_table(model: Architecture) -> list[Rule]:
    return llama_decoder(model) + mlp(model) + _vision_tower(model.own(Vision).tower)


def _vision_tower(tower: JsonObject) -> list[Rule]:
    def kept(name: str, *shape: int) -> Rule:
        is_linear_layer = len(shape) == 2
        return Rule(f"visual.{name}", (f"visual.{name}",), shape, has_bias=is_linear_layer)

    width, mlp_width, patch = tower["hidden_size"], tower["intermediate_size"], tower["patch_size"]
    rules = [kept("patch_embed.proj", width, tower["in_channels"], tower["temporal_patch_size"], patch, patch)]
    for block in range(tower["depth"]):
        rules += [
            kept(f"blocks.{block}.norm1", width),
            kept(f"blocks.{block}.attn.qkv", 3 * width, width),
            kept(f"blocks.{block}.attn.proj", width, width),
            kept(f"blocks.{block}.norm2", width),
            kept(f"blocks.{block}.mlp.gate_proj", mlp_width, width),
            kept(f"blocks.{block}.mlp.up_proj", mlp_width, width),
            kept(f"blocks.{block}.mlp.down_proj", width, mlp_width),
        ]
    merged_width = width * tower["spatial_merge_size"] ** 2
    return [
        *rules,
        kept("merger.ln_q", width),
        kept("merger.mlp.0", merged_width, merged_width),
        kept("merger.mlp.2", tower["out_hidden_size"], merged_width),
    ]


def _config(model: Architecture) -> JsonObject:
    vision = model.own(Vision)
    return {
        "rms_norm_eps": model.norm.epsilon,
        "use_sliding_window": False,
        "rope_scaling": {"rope_type": "default", "mrope_section": vision.rope_sections},
        **vision.token_ids,
        "vision_config": vision.tower,
    }


FAMILY = Family(
    name="qwen2_5_vl",
    hf_class="Qwen2_5_VLForConditionalGeneration",
    allowed_traits={
        **LLAMA_LIKE,
        "add_qkv_bias alone": ALWAYS,
        "kv_channels other than hidden_size / heads": NEVER,
        "position_embedding_type": ("mrope",),
        "rope scaling": NEVER,
        "vision_config": ALWAYS,
    },
    own_settings=(Vision,),
    presets=rf"{BRIDGE}qwen_vl\.\w+\.Qwen25VLModelProvider",
    tensor_table=_tensor_table,
    own_config=_config,
)
