"""Read the table of a converted p-tuning adapter, as the engine is to get it."""

import json
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file

from nemoserve.adapters.peft import CONFIG_FILE, WEIGHTS_FILE
from nemoserve.adapters.virtual_tokens import INCLUDES_POSITIONS, TABLE_NAME
from nemoserve.conversion.in_memory import leaves_weights_in_checkpoint, read_tensors

_POSITION_TABLES = ("wpe.weight", "embed_positions.weight")


def read_virtual_table(adapter: Path, model: Path, dtype: torch.dtype) -> torch.Tensor:
    """vLLM adds learned positions to any embedding. If the table has them already, they are taken out of it."""
    table = load_file(adapter / WEIGHTS_FILE)[TABLE_NAME].float()
    if json.loads((adapter / CONFIG_FILE).read_bytes()).get(INCLUDES_POSITIONS):
        table = table - _learned_positions(model)[: len(table)].to(dtype)
    return table.to(dtype)


def _learned_positions(model: Path) -> torch.Tensor:
    if leaves_weights_in_checkpoint(model):
        for target, data in read_tensors(model, lambda name: name.endswith(_POSITION_TABLES)):
            return torch.frombuffer(data, dtype=getattr(torch, target.dtype)).view(target.shape)
    for path in sorted(model.glob("*.safetensors")):
        with safe_open(path, "pt") as shard:
            for name in shard.keys():  # noqa: SIM118  # It is no dict.
                if name.endswith(_POSITION_TABLES):
                    positions: torch.Tensor = shard.get_tensor(name)
                    return positions
    raise ValueError("it was trained on a model with learned positions, and this one has none")
