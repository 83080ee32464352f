"""The model under test: a small Llama and a LoRA adapter for it, drawn from a seed and saved as NeMo 1 saves them."""

import io
import tarfile
from dataclasses import replace
from pathlib import Path

import torch
import yaml

from nemoserve.json_types import JsonObject
from nemoserve_ray.selftest import reference, vocabulary
from nemoserve_ray.selftest.reference import FC1, FC2, PROJECTION, QKV, ReferenceModel, Weights, key_of

# At TP 8 a worker still has a KV group of its own, two query heads, and 128 FFN units. At PP 4 a stage has a layer.
LAYERS, HEADS, KV_GROUPS, HEAD_SIZE = 4, 16, 8, 64
HIDDEN_SIZE, FFN_SIZE = 512, 1024
CONTEXT_LENGTH = 4096
ADAPTER, ADAPTER_RANK, ADAPTER_ALPHA = "lora", 16, 32
ANSWER_TOKENS = 32

_SEED = 2024
_TOKENIZER_FILE = f"{0:032x}_tokenizer.model"
_LINEAR_SHAPES = {
    QKV: ((HEADS + 2 * KV_GROUPS) * HEAD_SIZE, HIDDEN_SIZE),
    PROJECTION: (HIDDEN_SIZE, HEADS * HEAD_SIZE),
    FC1: (2 * FFN_SIZE, HIDDEN_SIZE),
    FC2: (HIDDEN_SIZE, FFN_SIZE),
}
# Large enough for every layer to matter to the answer, and small enough that rounding errors do not grow.
_LINEAR_GAINS = {QKV: 1.2, PROJECTION: 1.0, FC1: 1.0, FC2: 0.7}
_ADAPTER_GAIN, _OUTPUT_GAIN = 0.15, 2.0

_CONFIG = {
    "target": "nemo.collections.nlp.models.language_modeling.megatron_gpt_model.MegatronGPTModel",
    "mcore_gpt": True,
    "precision": "bf16",
    "tensor_model_parallel_size": 1,
    "pipeline_model_parallel_size": 1,
    "num_layers": LAYERS,
    "hidden_size": HIDDEN_SIZE,
    "ffn_hidden_size": FFN_SIZE,
    "num_attention_heads": HEADS,
    "num_query_groups": KV_GROUPS,
    "kv_channels": HEAD_SIZE,
    "encoder_seq_length": CONTEXT_LENGTH,
    "max_position_embeddings": CONTEXT_LENGTH,
    "position_embedding_type": "rope",
    "rotary_base": reference.ROTARY_BASE,
    "normalization": "rmsnorm",
    "layernorm_epsilon": reference.NORM_EPSILON,
    "activation": "fast-swiglu",
    "bias": False,
    "share_embeddings_and_output_weights": False,
    "tokenizer": {"library": "sentencepiece", "model": f"nemo:{_TOKENIZER_FILE}"},
}
_LORA = {"target_modules": ["all"], "adapter_dim": ADAPTER_RANK, "alpha": ADAPTER_ALPHA}


class Specimen:
    def __init__(self, seed: int = _SEED) -> None:
        self._random = torch.Generator().manual_seed(seed)
        self.base = ReferenceModel(self._weights(), LAYERS, KV_GROUPS, HEAD_SIZE)
        self.adapted = replace(self.base, adapter=self._adapter(), adapter_scale=ADAPTER_ALPHA / ADAPTER_RANK)
        # The longest crosses a block of the KV cache on every device.
        self.prompts = [self._prompt(length) for length in (5, 23, 150)]

    def save(self, checkpoint: Path, adapter: Path) -> None:
        write_nemo_file(checkpoint, _CONFIG, self.base.weights)
        write_nemo_file(
            adapter, _CONFIG | {"peft": {"peft_scheme": "lora", "lora_tuning": _LORA}}, self.adapted.adapter
        )

    def _weights(self) -> Weights:
        weights = {
            reference.EMBEDDING: self._matrix(vocabulary.SIZE, HIDDEN_SIZE, gain=HIDDEN_SIZE**0.5),
            reference.FINAL_NORM: self._norm_gain(),
            reference.OUTPUT_LAYER: self._matrix(vocabulary.SIZE, HIDDEN_SIZE, _OUTPUT_GAIN),
        }
        weights[reference.OUTPUT_LAYER][: len(vocabulary.SPECIAL_TOKENS)] = 0  # So every answer is all words.
        for layer in range(LAYERS):
            for name, shape in _LINEAR_SHAPES.items():
                weights[key_of(layer, f"{name}.weight")] = self._matrix(*shape, _LINEAR_GAINS[name])
            for name in (QKV, FC1):
                weights[key_of(layer, f"{name}.layer_norm_weight")] = self._norm_gain()
        return weights

    def _adapter(self) -> Weights:
        weights = {}
        for layer in range(LAYERS):
            for name, (outputs, inputs) in _LINEAR_SHAPES.items():
                adapter = key_of(layer, reference.ADAPTER_OF[name])
                weights[f"{adapter}.linear_in.weight"] = self._matrix(ADAPTER_RANK, inputs, gain=1)
                weights[f"{adapter}.linear_out.weight"] = self._matrix(outputs, ADAPTER_RANK, _ADAPTER_GAIN)
        return weights

    def _matrix(self, rows: int, columns: int, gain: float) -> torch.Tensor:
        """It multiplies the size of its input by about `gain`."""
        return (torch.randn(rows, columns, generator=self._random) * gain / columns**0.5).bfloat16()

    def _norm_gain(self) -> torch.Tensor:
        return (0.5 + torch.rand(HIDDEN_SIZE, generator=self._random)).bfloat16()

    def _prompt(self, length: int) -> str:
        tokens = torch.randint(len(vocabulary.SPECIAL_TOKENS), vocabulary.SIZE, (length,), generator=self._random)
        return vocabulary.text_of(tokens.tolist())


def write_nemo_file(path: Path, config: JsonObject, weights: Weights) -> None:
    saved = io.BytesIO()
    torch.save(dict(weights), saved)
    members = {
        "model_config.yaml": yaml.safe_dump(config).encode(),
        _TOKENIZER_FILE: vocabulary.sentencepiece_model(),
        "model_weights.ckpt": saved.getvalue(),
    }
    with tarfile.open(path, "w") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(f"./{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
