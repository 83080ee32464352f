"""A model's sizes as its `config.json` gives them, and whether they suit the way it is to be served."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

from nemoserve.checkpoint.file_layouts import hugging_face_weights
from nemoserve.config import Device, ModelArgs
from nemoserve.conversion.caches import model_files
from nemoserve.conversion.manifest import manifest_in
from nemoserve.engine.sizing.kv_cache import SPARE_TOKENS, KvCache
from nemoserve.engine.sizing.layer_memory import CacheKind, LayerMemory, first_size
from nemoserve.errors import CheckpointError, ConfigError
from nemoserve.families.megatron_gpt.config import MODEL_TYPE as OWN_MODEL_TYPE
from nemoserve.json_types import JsonObject
from nemoserve.storage.blobs import Tree

_FP8_BYTES = 1
_FLOAT16_BYTES = 2
_FLOAT32_BYTES = 4
_SMALLEST_DEFAULT_STEP_TOKENS = 2048  # vLLM's `max_num_batched_tokens`, which it raises on a large GPU.


@dataclass(frozen=True)
class ModelShape:
    """The sizes from which memory is estimated and parallelism is checked, before any engine starts.

    A size is 0 where a Hugging Face config has its own key for it. Checking that size is then left to vLLM.
    """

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
    expert_features: int = 0  # The inputs and outputs of all the linear layers of one layer's experts.
    model_type: str = ""
    memory: LayerMemory | None = None  # Without it, every layer attends to all tokens.

    @classmethod
    def from_config(cls, config: JsonObject, weight_bytes: int) -> "ModelShape":
        config = config | (config.get("text_config") or {})  # A multimodal model nests its language model's sizes.
        layer_count = first_size(config, "num_hidden_layers", "n_layer")
        heads = first_size(config, "num_attention_heads", "n_head")
        hidden_size = first_size(config, "hidden_size", "n_embd")
        memory = LayerMemory.from_config(config, layer_count)
        return cls(
            layers=layer_count or len(memory.layers),
            heads=heads,
            kv_groups=first_size(config, "num_key_value_heads") or heads,
            head_size=_stated_head_size(config) or hidden_size // max(heads, 1),
            ffn_size=first_size(config, "intermediate_size"),
            context_length=_context_length(config),
            window=_sliding_window(config),
            dtype=config.get("dtype") or config.get("torch_dtype") or "float32",
            weight_bytes=weight_bytes,
            hidden_size=hidden_size,
            expert_features=_expert_features(config, hidden_size),
            model_type=str(config.get("model_type")),
            memory=memory,
        )

    @classmethod
    def from_folder(cls, folder: Path, url: str | None = None) -> "ModelShape":
        """`url` is set for a model that lies in a bucket, and need not be in `folder` yet."""
        files = model_files(folder, url)
        try:
            stored_bytes = sum(files[name].size for name in hugging_face_weights(files))
            config = json.loads(files["config.json"].read())
            return cls.from_config(config, stored_bytes or _weight_bytes_in_manifest(files))
        except (KeyError, ValueError, TypeError, AttributeError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise CheckpointError(
                f"Cannot read the model in {url or folder}: {cause}. Copy or download it again."
            ) from None

    def served_length(self, args: ModelArgs) -> int:
        """Returns the most tokens that one sequence may have."""
        return args.max_model_len or self.context_length

    def worker_weight_bytes(self, args: ModelArgs) -> int:
        """Returns the size of one worker's share of the weights, in the dtype in which they are served."""
        served_bytes = _FP8_BYTES if args.quantization == "fp8" else _bytes_per_number(args.dtype)
        return self.weight_bytes * served_bytes // _bytes_per_number(self.dtype) // args.workers

    def worker_kv_bytes(self, args: ModelArgs) -> int:
        """Returns the KV cache that one sequence of the greatest length takes on one worker."""
        return self._kv_cache(args).sequence_bytes(self.served_length(args))

    def worker_kv_bytes_per_token(self, args: ModelArgs) -> int:
        """For sizing a CPU's cache: what vLLM demands to start, spread over a full sequence and the spare tokens."""
        length = self.served_length(args)
        return math.ceil(self._kv_cache(args).bytes_needed_to_start(length) / (length + SPARE_TOKENS))

    def worker_adapter_bytes(self, args: ModelArgs, rank: int) -> int:
        """Returns the most that one adapter takes on one worker, which is when it adapts every linear layer.

        This is not divided by the tensor parallel size, since only one of each pair of LoRA matrices is split.
        """
        # A linear layer's pair of matrices has rank * (inputs + outputs) numbers.
        attention_features = 4 * self.hidden_size + 2 * (self.heads + self.kv_groups) * self.head_size  # Q, K, V, O.
        mlp_features = 3 * (self.hidden_size + self.ffn_size)  # Gate, up and down.
        if args.adapt_experts:
            mlp_features += self.expert_features
        stage_layers = math.ceil(self.layers / args.pipeline_parallel_size)
        return stage_layers * rank * (attention_features + mlp_features) * _bytes_per_number(args.dtype)

    def check(self, args: ModelArgs, device: Device) -> None:
        """Raises one ConfigError that names every setting with which this model cannot be served."""
        problems = []
        if problem := self.why_not_split_among(args.tensor_parallel_size):
            problems.append(f"args.tensor_parallel_size: {problem}")
        if 0 < self.layers < args.pipeline_parallel_size:
            problems.append(
                f"args.pipeline_parallel_size: {args.pipeline_parallel_size} stages are more than the model's "
                f"{self.layers} layers. Use at most {self.layers}."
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
        if device == "neuron" and self.model_type == OWN_MODEL_TYPE:
            problems.append("args.device: the Neuron plugin runs only its own model classes. Use cuda or cpu.")
        if device != "cuda" and args.adapt_experts:
            problems.append(
                "args.adapt_experts: only on a GPU does vLLM apply LoRA to experts. Leave it out, and "
                "give such an adapter as the model's `merge`."
            )
        if problems:
            raise ConfigError("\n".join(problems))

    def why_not_split_among(self, workers: int) -> str | None:
        """Returns None if `workers` is a tensor parallel size that suits this model."""
        if self._splits_evenly(workers):
            return None
        sizes = ", ".join(str(size) for size in range(1, self.heads + 1) if self._splits_evenly(size))
        return (
            f"{workers} does not split the model's {self.heads} attention heads, {self.kv_groups} KV groups and "
            f"FFN of {self.ffn_size} evenly. Use one of {sizes}."
        )

    def _kv_cache(self, args: ModelArgs) -> KvCache:
        memory = self.memory or LayerMemory((CacheKind.FULL_ATTENTION,) * self.layers)
        workers = args.tensor_parallel_size
        served_bytes = _bytes_per_number(args.dtype)

        # Every worker keeps the whole of a latent, and otherwise the keys and values of its own groups.
        worker_groups = max(1, self.kv_groups // workers)
        numbers_per_token = memory.latent_size or 2 * worker_groups * self.head_size
        is_fp8_cache = str(args.engine.get("kv_cache_dtype")).startswith("fp8")
        cached_bytes = _FP8_BYTES if is_fp8_cache else served_bytes

        # At most: several families keep the recurrent state in float32, and some copy the convolution to each worker.
        recurrent_bytes = _FLOAT32_BYTES * math.ceil(memory.state.recurrent / workers)
        convolution_bytes = served_bytes * memory.state.convolution

        step_tokens = first_size(args.engine, "max_num_batched_tokens") or _SMALLEST_DEFAULT_STEP_TOKENS
        return KvCache(
            layers=memory.layers,
            stage_count=args.pipeline_parallel_size,
            token_bytes=numbers_per_token * cached_bytes,
            state_bytes=recurrent_bytes + convolution_bytes,
            window_tokens=memory.window + step_tokens,
        )

    def _splits_evenly(self, workers: int) -> bool:
        # Where there are more workers than KV groups, each group is copied to several.
        groups_fit = self.kv_groups % workers == 0 or workers % self.kv_groups == 0
        return groups_fit and self.heads % workers == 0 and self.ffn_size % workers == 0


def _expert_features(config: JsonObject, hidden_size: int) -> int:
    experts = first_size(config, "num_local_experts", "n_routed_experts", "num_experts")
    return experts * 3 * (hidden_size + first_size(config, "moe_intermediate_size", "intermediate_size"))


def _stated_head_size(config: JsonObject) -> int:
    if first_size(config, "kv_lora_rank"):  # With latent attention, a head has a part with RoPE and a part without.
        head_size = first_size(config, "qk_nope_head_dim") + first_size(config, "qk_rope_head_dim")
        if head_size:
            return head_size
    return first_size(config, "head_dim", "attention_head_dim")


def _context_length(config: JsonObject) -> int:
    length = first_size(config, "max_position_embeddings", "n_positions")
    scaling = config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope_type = scaling.get("rope_type", scaling.get("type"))
    # With these, the config gives the length before scaling, except in Gemma 3.
    if rope_type in ("linear", "dynamic") and "gemma3" not in str(config.get("model_type")):
        return int(length * scaling.get("factor", 1))
    return length


def _sliding_window(config: JsonObject) -> int | None:
    if not config.get("use_sliding_window", True):
        return None
    return first_size(config, "sliding_window") or None


def _weight_bytes_in_manifest(files: Tree) -> int:
    """For a folder that has no weight files, because its weights stay in the checkpoint."""
    manifest = manifest_in(files)
    if manifest is None:
        return 0
    tensors = manifest.get("tensors", {}).values()
    return sum(math.prod(tensor["shape"]) * _bytes_per_number(tensor["dtype"]) for tensor in tensors)


def _bytes_per_number(dtype: str) -> int:
    """`auto` counts as 16 bits, in which vLLM then serves even float32 weights."""
    return _FLOAT32_BYTES if dtype in ("float32", "float") else _FLOAT16_BYTES
