"""A dense Llama as NeMo 1 saves it, in any of its weight formats."""

import itertools
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import torch
import yaml

from benchmarks.checkpoints.contents import Shape, random_weight, write_tokenizer
from benchmarks.megatron_writer import Writer, write_per_rank

HIDDEN = 2048
FFN = 5632
HEADS = 16
QUERY_GROUPS = 8
TENSOR_PARALLEL_SIZE = 2


def generate(
    scratch: Path,
    write: Writer,
    layers: int,
    vocabulary: int = 32_000,
    packing: Literal["tar", "gzip"] | None = None,
    with_optimizer_state: bool = False,
) -> Path:
    """Returns a `.nemo` archive, or with no `packing` a folder."""
    folder = scratch / "checkpoint"
    weights_folder = folder if write is write_per_rank else folder / "model_weights"
    optimizer_state = (
        (f"optimizer.state.exp_avg.{key}", tensor) for key, tensor in _tensors(layers, vocabulary) if "fc2" in key
    )
    tensors = itertools.chain(_tensors(layers, vocabulary), optimizer_state if with_optimizer_state else ())
    write(weights_folder, tensors, tp=TENSOR_PARALLEL_SIZE)
    (folder / "model_config.yaml").write_text(yaml.safe_dump(_config(layers)))
    write_tokenizer(folder / "tokenizer", vocabulary)
    if packing is None:
        return folder
    archive = scratch / "checkpoint.nemo"
    compression = ["-I", "gzip -1"] if packing == "gzip" else []
    subprocess.run(["tar", "-C", folder, *compression, "-cf", archive, "."], check=True)
    shutil.rmtree(folder)
    return archive


def _tensors(layers: int, vocabulary: int) -> Iterator[tuple[str, torch.Tensor]]:
    qkv_rows = (HEADS + 2 * QUERY_GROUPS) * (HIDDEN // HEADS)
    shapes: dict[str, Shape] = {
        "embedding.word_embeddings.weight": (vocabulary, HIDDEN),
        "decoder.final_layernorm.weight": (HIDDEN,),
        "decoder.layers.self_attention.linear_qkv.layer_norm_weight": (layers, HIDDEN),
        "decoder.layers.self_attention.linear_qkv.weight": (layers, qkv_rows, HIDDEN),
        "decoder.layers.self_attention.linear_proj.weight": (layers, HIDDEN, HIDDEN),
        "decoder.layers.mlp.linear_fc1.layer_norm_weight": (layers, HIDDEN),
        "decoder.layers.mlp.linear_fc1.weight": (layers, 2 * FFN, HIDDEN),
        "decoder.layers.mlp.linear_fc2.weight": (layers, HIDDEN, FFN),
    }
    for name, shape in shapes.items():
        yield f"model.{name}", random_weight(shape)


def _config(layers: int) -> dict[str, object]:
    return {
        "mcore_gpt": True,
        "num_layers": layers,
        "hidden_size": HIDDEN,
        "ffn_hidden_size": FFN,
        "num_attention_heads": HEADS,
        "num_query_groups": QUERY_GROUPS,
        "encoder_seq_length": 4096,
        "position_embedding_type": "rope",
        "normalization": "rmsnorm",
        "activation": "swiglu",
        "bias": False,
        "tokenizer": {"library": "huggingface", "type": "generated"},
    }
