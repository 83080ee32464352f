"""Put a bad number into an adapter that is in PEFT's format."""

import json

from safetensors.torch import load_file, save_file

ALTERED_MODULE = "base_model.model.model.layers.1.mlp.down_proj"
_RANK = 8


def set_lora_value(folder, side, value, scale=1):
    """Set one element of matrix "A" or "B" in an adapter of rank 8, and its alpha / rank. Returns the folder."""
    weights_file = folder / "adapter_model.safetensors"
    tensors = load_file(weights_file)
    tensors[f"{ALTERED_MODULE}.lora_{side}.weight"][-1, -1] = value
    save_file(tensors, weights_file)

    config_file = folder / "adapter_config.json"
    config = json.loads(config_file.read_text())
    config_file.write_text(json.dumps(config | {"lora_alpha": _RANK * scale}))
    return folder
