"""The layers, the decoder and the class that vLLM loads.

As in vLLM's own models, a layer hands on its last `update` apart from the `residual`. The next norm adds the two, which
RMSNorm does in the same kernel.
"""

from collections.abc import Iterable
from itertools import islice
from typing import ClassVar

import torch
from torch import Tensor, nn
from vllm.compilation.decorators import support_torch_compile
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.model_executor.models.interfaces import SupportsLoRA, SupportsPP, SupportsQuant
from vllm.model_executor.models.utils import (
    AutoWeightsLoader,
    PPMissingLayer,
    WeightsMapper,
    extract_layer_index,
    make_empty_intermediate_tensors_factory,
    make_layers,
    maybe_prefix,
)
from vllm.sequence import IntermediateTensors

from nemoserve.engine.vllm_internals.megatron_gpt.attention import SelfAttention
from nemoserve.engine.vllm_internals.megatron_gpt.config import MegatronGPTConfig
from nemoserve.engine.vllm_internals.megatron_gpt.feed_forward import LinearReplacement, MixtureOfExperts, Mlp
from nemoserve.engine.vllm_internals.megatron_gpt.norms import make_norm
from nemoserve.families.megatron_gpt.config import LayerConfig

# Which piece of which of vLLM's fused layers each stored matrix is.
_FUSED_LAYERS = WeightsMapper(
    orig_to_new_stacked={
        ".q_proj": (".qkv_proj", "q"),
        ".k_proj": (".qkv_proj", "k"),
        ".v_proj": (".qkv_proj", "v"),
        ".mlp.gate_proj": (".mlp.gate_up_proj", 0),
        ".mlp.up_proj": (".mlp.gate_up_proj", 1),
        ".shared_experts.gate_proj": (".shared_experts.gate_up_proj", 0),
        ".shared_experts.up_proj": (".shared_experts.gate_up_proj", 1),
    }
)


class Layer(nn.Module):
    """An attention and an MLP, either of which may be absent."""

    def __init__(self, vllm_config: VllmConfig, prefix: str) -> None:
        super().__init__()
        config: MegatronGPTConfig = vllm_config.model_config.hf_config
        settings = config.settings
        layer = settings["layers"][extract_layer_index(prefix)]
        self._block = settings["block"]
        self.self_attn = _make_attention(vllm_config, layer, f"{prefix}.self_attn")
        self.mlp = _make_mlp(vllm_config, layer, f"{prefix}.mlp")

        def post_norm() -> nn.Module:
            epsilon = settings["post_norm_epsilon"]
            return make_norm(settings, config.hidden_size, epsilon) if epsilon else nn.Identity()

        if self.self_attn is not None:
            self.input_layernorm = make_norm(settings, config.hidden_size)
            self.post_attention_layernorm = post_norm()
        if self.mlp is not None and self._block != "parallel with one norm":
            self.pre_mlp_layernorm = make_norm(settings, config.hidden_size)
            self.post_mlp_layernorm = post_norm()

    def forward(self, positions: Tensor, update: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        if self._block != "sequential":
            return self._side_by_side(positions, update, residual)
        if self.self_attn is not None:
            states, residual = self.input_layernorm(update, residual)
            update = self.post_attention_layernorm(self.self_attn(states, positions))
        if self.mlp is not None:
            states, residual = self.pre_mlp_layernorm(update, residual)
            update = self.post_mlp_layernorm(self.mlp(states))
        return update, residual

    def _side_by_side(self, positions: Tensor, update: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        assert self.self_attn is not None
        assert self.mlp is not None
        states, residual = self.input_layernorm(update, residual)
        mlp_states = self.pre_mlp_layernorm(residual) if self._block == "parallel" else states
        return self.self_attn(states, positions) + self.mlp(mlp_states), residual


def _make_attention(vllm_config: VllmConfig, layer: LayerConfig, prefix: str) -> nn.Module | None:
    if layer["attention"] == "usual":
        return SelfAttention(vllm_config, layer, prefix)
    return LinearReplacement(vllm_config, prefix) if layer["attention"] == "linear" else None


def _make_mlp(vllm_config: VllmConfig, layer: LayerConfig, prefix: str) -> nn.Module | None:
    if layer["mlp"] == "usual":
        return Mlp(vllm_config, layer["mlp_size"], prefix)
    if layer["mlp"] == "experts":
        return MixtureOfExperts(vllm_config, vllm_config.model_config.hf_config.settings["experts"], prefix)
    return LinearReplacement(vllm_config, prefix) if layer["mlp"] == "linear" else None


@support_torch_compile
class Decoder(nn.Module):
    """One pipeline stage's share of the embeddings, the layers and the final norm."""

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        config: MegatronGPTConfig = vllm_config.model_config.hf_config
        settings, stage = config.settings, get_pp_group()
        self._embedding_scale = settings["embedding_scale"]

        self.embed_tokens: nn.Module = PPMissingLayer()
        if stage.is_first_rank or (stage.is_last_rank and config.tie_word_embeddings):
            self.embed_tokens = VocabParallelEmbedding(
                config.vocab_size,
                config.hidden_size,
                quant_config=vllm_config.quant_config,
                prefix=f"{prefix}.embed_tokens",
            )
        self.embed_positions: nn.Module | None = None
        if rows := settings["learned_positions"]:
            self.embed_positions = nn.Embedding(rows, config.hidden_size) if stage.is_first_rank else PPMissingLayer()
        self.start_layer, self.end_layer, self.layers = make_layers(
            config.num_hidden_layers, lambda prefix: Layer(vllm_config, prefix), prefix=f"{prefix}.layers"
        )
        self.norm = make_norm(settings, config.hidden_size) if stage.is_last_rank else PPMissingLayer()

    def embed_input_ids(self, input_ids: Tensor | None) -> Tensor:
        embeddings: Tensor = self.embed_tokens(input_ids)
        return embeddings

    def forward(
        self,
        input_ids: Tensor | None,
        positions: Tensor,
        intermediate_tensors: IntermediateTensors | None,
        inputs_embeds: Tensor | None = None,
    ) -> Tensor | IntermediateTensors:
        if get_pp_group().is_first_rank:
            update = self._placed(
                self.embed_input_ids(input_ids) if inputs_embeds is None else inputs_embeds, positions
            )
            residual = torch.zeros_like(update)
        else:
            assert intermediate_tensors is not None
            update, residual = intermediate_tensors["hidden_states"], intermediate_tensors["residual"]
        for layer in islice(self.layers, self.start_layer, self.end_layer):
            update, residual = layer(positions, update, residual)
        if not get_pp_group().is_last_rank:
            return IntermediateTensors({"hidden_states": update, "residual": residual})
        return self.norm(update, residual)[0]

    def _placed(self, embeddings: Tensor, positions: Tensor) -> Tensor:
        """Add learned positions to the embeddings and scale the sum, if the model does either."""
        if self.embed_positions is not None:
            embeddings = embeddings + self.embed_positions(positions)
        return embeddings if self._embedding_scale is None else embeddings * self._embedding_scale

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        loaded: set[str] = AutoWeightsLoader(self).load_weights(weights, mapper=_FUSED_LAYERS)
        return loaded


class MegatronGPTForCausalLM(nn.Module, SupportsLoRA, SupportsPP, SupportsQuant):
    """The decoder and its output layer."""

    hf_to_vllm_mapper = _FUSED_LAYERS
    packed_modules_mapping: ClassVar[dict[str, list[str]]] = {
        "qkv_proj": ["q_proj", "k_proj", "v_proj"],
        "gate_up_proj": ["gate_proj", "up_proj"],
    }

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        config: MegatronGPTConfig = vllm_config.model_config.hf_config
        self.config = config
        self.model = Decoder(vllm_config=vllm_config, prefix=maybe_prefix(prefix, "model"))
        self.lm_head = PPMissingLayer()
        if get_pp_group().is_last_rank:
            self.lm_head = ParallelLMHead(
                config.vocab_size,
                config.hidden_size,
                quant_config=vllm_config.quant_config,
                prefix=maybe_prefix(prefix, "lm_head"),
            )
            if config.tie_word_embeddings:
                self.lm_head = self.lm_head.tie_weights(self.model.embed_tokens)
            self.logits_processor = LogitsProcessor(config.vocab_size, soft_cap=config.settings["logits_cap"])
        self.make_empty_intermediate_tensors = make_empty_intermediate_tensors_factory(
            ["hidden_states", "residual"], config.hidden_size
        )

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        embeddings: Tensor = self.model.embed_input_ids(input_ids)
        return embeddings

    def forward(
        self,
        input_ids: Tensor | None,
        positions: Tensor,
        intermediate_tensors: IntermediateTensors | None = None,
        inputs_embeds: Tensor | None = None,
    ) -> Tensor | IntermediateTensors:
        return self.model(input_ids, positions, intermediate_tensors, inputs_embeds)

    def compute_logits(self, hidden_states: Tensor) -> Tensor | None:
        logits: Tensor | None = self.logits_processor(self.lm_head, hidden_states)
        return logits

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        loaded: set[str] = AutoWeightsLoader(self).load_weights(weights)
        return loaded
