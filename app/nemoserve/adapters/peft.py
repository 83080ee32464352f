"""Read an adapter that Hugging Face's PEFT library saved. It is checked, and otherwise taken as it is."""

import json
import math
import re
from collections import defaultdict
from pathlib import Path

from nemoserve.adapters.lora import Lora, Pair, not_plain_lora, read_alpha
from nemoserve.adapters.virtual_tokens import INCLUDES_POSITIONS, PEFT_TYPES, TABLE_NAME, VirtualTokens
from nemoserve.checkpoint.prompts import PromptFormat
from nemoserve.checkpoint.setting_types import count
from nemoserve.checkpoint.tokenizers.hugging_face import read_chat_template
from nemoserve.checkpoint.weights.tensors import LazyTensor, dense_tensor
from nemoserve.checkpoint.weights.torch_save import TorchFile
from nemoserve.conversion.shards import DTYPE_CODES, read_shard
from nemoserve.errors import CheckpointError, UnsupportedError
from nemoserve.json_types import JsonObject
from nemoserve.storage.blobs import Blob, Tree
from nemoserve.storage.damage import reporting_damage

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
PROMPT_FILE = "prompt_format.json"  # PEFT has no such file: nemoserve adds it to the adapters that it converts.
TENSOR_PREFIX = "base_model.model."

_TORCH_WEIGHTS_FILE = "adapter_model.bin"
_LORA_TENSOR = re.compile(rf"{TENSOR_PREFIX}(?P<module>.+)\.lora_(?P<side>[AB])\.weight")
_DTYPE_BY_CODE = {code: name for name, code in DTYPE_CODES.items()}
# Each of these settings changes the update in a way that vLLM refuses or, worse, passes over.
_VARIANT_SETTINGS = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "rank_pattern",
    "alpha_pattern",
    "modules_to_save",
    "layer_replication",
    "target_parameters",
    "trainable_token_indices",
    "alora_invocation_tokens",
    "arrow_config",
)
_INITS_THAT_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal")


def read_peft(files: Tree, *, base_is_transposed: bool) -> Lora | VirtualTokens:
    """Read the adapter among these files, and refuse it unless it is plain LoRA or virtual tokens."""
    with reporting_damage(files[CONFIG_FILE].name):
        config = dict(json.loads(files[CONFIG_FILE].text()))  # With `json` as PEFT does, which also writes NaN.
        if config.get("peft_type") in PEFT_TYPES:
            return _read_virtual_tokens(files, config)
        _require_plain_lora(config, base_is_transposed)
        rank = count(config["r"])
        alpha_divisor = math.sqrt(rank) if config.get("use_rslora") else rank
        scale = read_alpha(config["lora_alpha"]) / alpha_divisor
        prompt = _read_prompt_format(files)
    pairs = _pair_up(_read_tensors(files))
    return Lora(
        dialect="PEFT",
        rank=rank,
        scale=scale,
        pairs=pairs,
        peft_config=config,
        prompt=prompt,
        sources={tensor.key: [module] for module, pair in pairs.items() for tensor in pair},
        dropped={},
        source_pairs=list(pairs.values()),
    )


def has_virtual_tokens(folder: Path) -> bool:
    """Say which of the two kinds a converted adapter is."""
    return json.loads((folder / CONFIG_FILE).read_bytes())["peft_type"] in PEFT_TYPES


def _read_virtual_tokens(files: Tree, config: JsonObject) -> VirtualTokens:
    tensors = _read_tensors(files)
    if config.get("task_type") != "CAUSAL_LM" or tensors.keys() != {TABLE_NAME}:
        raise UnsupportedError(
            f"Of PEFT's {config['peft_type']}, only the task type CAUSAL_LM with the one tensor {TABLE_NAME} can be "
            "served. Train it again that way."
        )
    return VirtualTokens(
        dialect="PEFT",
        table=tensors[TABLE_NAME],
        includes_positions=bool(config.get(INCLUDES_POSITIONS)),
        prompt=_read_prompt_format(files),
        sources={TABLE_NAME: [TABLE_NAME]},
    )


def _require_plain_lora(config: JsonObject, base_is_transposed: bool) -> None:
    if config.get("peft_type") != "LORA":
        raise not_plain_lora(f"PEFT's {config.get('peft_type')}")
    unsupported = [name for name in _VARIANT_SETTINGS if config.get(name)]
    if config.get("fan_in_fan_out") and not base_is_transposed:  # It says only how the base stores its weights.
        unsupported.append("fan_in_fan_out")
    if config.get("bias", "none") != "none":
        unsupported.append("bias")
    if config.get("init_lora_weights") not in _INITS_THAT_KEEP_THE_BASE:
        unsupported.append("init_lora_weights")
    if unsupported:
        setting = unsupported[0]
        raise not_plain_lora(f"{setting}={config[setting]!r:.80}")


def _pair_up(tensors: dict[str, LazyTensor]) -> dict[str, Pair]:
    """Match each module's A with its B."""
    sides_by_module: dict[str, dict[str, LazyTensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        match = _LORA_TENSOR.fullmatch(key)
        if not match:
            raise UnsupportedError(
                f"{key} is not a LoRA matrix of a linear layer. Merge the adapter into its base with PEFT."
            )
        sides_by_module[match["module"]][match["side"]] = tensor
    for module, sides in sides_by_module.items():
        if sides.keys() != {"A", "B"}:
            raise CheckpointError(f"The adapter of {module} lacks one of its two matrices. Copy the adapter again.")
    return {module: Pair(sides["A"], sides["B"]) for module, sides in sorted(sides_by_module.items())}


def _read_tensors(files: Tree) -> dict[str, LazyTensor]:
    if WEIGHTS_FILE in files:
        return _read_safetensors(files[WEIGHTS_FILE])
    if _TORCH_WEIGHTS_FILE in files:
        return _read_torch_save(files[_TORCH_WEIGHTS_FILE])
    raise CheckpointError(f"{WEIGHTS_FILE} is missing beside {files[CONFIG_FILE].name}. Copy the whole adapter again.")


def _read_safetensors(file: Blob) -> dict[str, LazyTensor]:
    file.refuse_lfs_pointer()
    tensors = {}
    with reporting_damage(file.name):
        for key, stored in read_shard(file).items():
            dtype = _DTYPE_BY_CODE.get(stored.dtype_code, stored.dtype_code)
            tensors[key] = dense_tensor(key, dtype, stored.shape, stored.data)
    return tensors


def _read_torch_save(file: Blob) -> dict[str, LazyTensor]:
    saved = TorchFile(file)
    with reporting_damage(file.name):
        return {key: saved.tensor(key, record) for key, record in saved.content.items()}


def _read_prompt_format(files: Tree) -> PromptFormat:
    if PROMPT_FILE in files:
        return PromptFormat.from_json(files[PROMPT_FILE].json())
    return PromptFormat(chat_template=read_chat_template(files))
