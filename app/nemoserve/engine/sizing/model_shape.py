"""A model's sizes as its `config.json` gives them, and whether they suit the way it is to be served."""

import json
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nemoserve.checkpoint.source import hugging_face_weights
from nemoserve.config import Device, ModelArgs
from nemoserve.conversion.manifest import read_manifest
from nemoserve.engine.sizing.kv_cache import SPARE_TOKENS, KvCache
from nemoserve.engine.sizing.layer_memory import Keeps, LayerMemory, first_size
from nemoserve.errors import CheckpointError, ConfigError

_BYTES = {"float32": 4, "float": 4}
_SMALLEST_DEFAULT_STEP_TOKENS = 2048  # vLLM's `max_num_batched_tokens`, which it raises on a large GPU.


@dataclass(frozen=True)
class ModelShape:
    """A size is 0 where a Hugging Face config spells it in a way of its own. vLLM then has the only word on it."""

    layers: int
    heads: int
    kv_groups: int
    head_size: int
    ffn_size: int
    context_length: int
    window: int | None
    dtype: str
    weight_bytes: int
    hidden_size: int = 0
    memory: LayerMemory | None = None  # Without it, every layer attends to all tokens.

    @classmethod
    def from_config(cls, config: dict[str, Any], weight_bytes: int) -> "ModelShape":
        config = config | (config.get("text_config") or {})

        def size(*names: str) -> int:
            return first_size(config, *names)

        heads = size("num_attention_heads", "n_head")
        memory = LayerMemory.from_config(config, size("num_hidden_layers", "n_layer"))
        head_size = size("qk_nope_head_dim") + size("qk_rope_head_dim") if size("kv_lora_rank") else 0
        head_size = (
            head_size or size("head_dim", "attention_head_dim") or size("hidden_size", "n_embd") // max(heads, 1)
        )
        scaling = config.get("rope_scaling") or config.get("rope_parameters") or {}
        stretch = (
            scaling.get("factor", 1) if scaling.get("rope_type", scaling.get("type")) in ("linear", "dynamic") else 1
        )
        return cls(
            layers=size("num_hidden_layers", "n_layer") or len(memory.layers),
            heads=heads,
            kv_groups=size("num_key_value_heads") or heads,
            head_size=head_size,
            ffn_size=size("intermediate_size"),
            context_length=int(size("max_position_embeddings", "n_positions") * stretch),
            window=(size("sliding_window") or None) if config.get("use_sliding_window", True) else None,
            dtype=config.get("dtype") or config.get("torch_dtype") or "float32",
            weight_bytes=weight_bytes,
            hidden_size=size("hidden_size", "n_embd"),
            memory=memory,
        )

    @classmethod
    def from_folder(cls, folder: Path) -> "ModelShape":
        try:
            weights = [folder / name for name in hugging_face_weights(os.listdir(folder))]
            config = json.loads((folder / "config.json").read_bytes())
            return cls.from_config(config, sum(file.stat().st_size for file in weights) or _listed_bytes(folder))
        except (OSError, ValueError, TypeError, AttributeError) as error:
            raise CheckpointError(f"Cannot read the model in {folder}: {error}. Copy or download it again.") from None

    def served_length(self, args: ModelArgs) -> int:
        return args.max_model_len or self.context_length

    def worker_weight_bytes(self, args: ModelArgs) -> int:
        width = 1 if args.quantization == "fp8" else _served_width(args)
        return self.weight_bytes * width // _BYTES.get(self.dtype, 2) // args.workers

    def worker_kv_bytes(self, args: ModelArgs) -> int:
        """What one sequence of the greatest length holds."""
        return self._kv_cache(args).sequence_bytes(self.served_length(args))

    def worker_kv_bytes_per_token(self, args: ModelArgs) -> int:
        """For sizing a CPU's cache: the room that vLLM asks for, spread over a full sequence and the spare tokens."""
        length = self.served_length(args)
        return math.ceil(self._kv_cache(args).room_to_start(length) / (length + SPARE_TOKENS))

    def worker_adapter_bytes(self, args: ModelArgs, rank: int) -> int:
        """At most, for an adapter on every linear layer. Tensor parallelism splits only half of each pair."""
        attention = 4 * self.hidden_size + 2 * (self.heads + self.kv_groups) * self.head_size
        layers = -(-self.layers // args.pipeline_parallel_size)
        return layers * rank * (attention + 3 * (self.hidden_size + self.ffn_size)) * _served_width(args)

    def check(self, args: ModelArgs, device: Device) -> None:
        tp, pp = args.tensor_parallel_size, args.pipeline_parallel_size
        problems = []
        if not self._splits_by(tp):
            sizes = ", ".join(str(size) for size in range(1, self.heads + 1) if self._splits_by(size))
            problems.append(
                f"args.tensor_parallel_size: {tp} does not split the model's {self.heads} attention heads, "
                f"{self.kv_groups} KV groups and FFN of {self.ffn_size} evenly. Use one of {sizes}."
            )
        if 0 < self.layers < pp:
            problems.append(
                f"args.pipeline_parallel_size: {pp} stages are more than the model's {self.layers} layers. "
                f"Use at most {self.layers}."
            )
        if 0 < self.context_length < self.served_length(args) and "hf_overrides" not in args.engine:
            problems.append(
                f"args.max_model_len: {args.max_model_len} is above the model's context of {self.context_length}. "
                "Lower it, or if that is only the training length, add "
                f"`overrides: {{seq_length: {args.max_model_len}}}`."
            )
        if device == "neuron" and self.window and self.window < self.served_length(args):
            problems.append(
                f"args.device: the model has a sliding window of {self.window} tokens, and the Neuron plugin is not "
                f"known to apply one to this family. Set max_model_len to {self.window} or less, or use cuda."
            )
        if problems:
            raise ConfigError("\n".join(problems))

    def _kv_cache(self, args: ModelArgs) -> KvCache:
        memory = self.memory or LayerMemory((Keeps.ALL_TOKENS,) * self.layers)
        workers = args.tensor_parallel_size
        # Every worker keeps the whole of a latent, and otherwise the keys and values of its own groups.
        token_numbers = memory.latent_size or 2 * max(1, self.kv_groups // workers) * self.head_size
        width = 1 if str(args.engine.get("kv_cache_dtype")).startswith("fp8") else _served_width(args)
        # At most: several families keep the recurrent state in float32, and some copy the convolution to each worker.
        state_bytes = 4 * math.ceil(memory.state.recurrent / workers) + _served_width(args) * memory.state.convolution
        step_tokens = first_size(args.engine, "max_num_batched_tokens") or _SMALLEST_DEFAULT_STEP_TOKENS
        return KvCache(
            layers=memory.layers,
            stages=args.pipeline_parallel_size,
            token_bytes=token_numbers * width,
            state_bytes=state_bytes,
            window_tokens=memory.window + step_tokens,
        )

    def _splits_by(self, workers: int) -> bool:
        # Where there are more workers than KV groups, each group is copied to several.
        groups_fit = self.kv_groups % workers == 0 or workers % self.kv_groups == 0
        return groups_fit and self.heads % workers == 0 and self.ffn_size % workers == 0


def _listed_bytes(folder: Path) -> int:
    """For a folder whose weights stay in the checkpoint."""
    tensors = (read_manifest(folder) or {}).get("tensors", {}).values()
    return sum(math.prod(tensor["shape"]) * _BYTES.get(tensor["dtype"], 2) for tensor in tensors)


def _served_width(args: ModelArgs) -> int:
    return _BYTES.get(args.dtype, 2)  # vLLM's `auto` serves even float32 weights in 16 bits.
