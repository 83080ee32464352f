"""Adapters that PEFT saved. They are checked, and otherwise taken as they are."""

import json
import math
import re
from collections import defaultdict

from nemoserve.adapters.lora import Lora, Pair, not_plain_lora, read_alpha
from nemoserve.checkpoint.prompts import PromptFormat
from nemoserve.checkpoint.tokenizers.hugging_face import read_chat_template
from nemoserve.checkpoint.training_config import count
from nemoserve.checkpoint.weights.tensors import LazyTensor, dense_tensor
from nemoserve.checkpoint.weights.torch_save import TorchFile
from nemoserve.conversion.shards import DTYPE_CODES, read_shard
from nemoserve.errors import CheckpointError, UnsupportedError
from nemoserve.storage.blobs import Tree
from nemoserve.storage.damage import reporting_damage

CONFIG_FILE, WEIGHTS_FILE, PROMPT_FILE = "adapter_config.json", "adapter_model.safetensors", "prompt_format.json"
PREFIX = "base_model.model."
# Each changes the update in a way that vLLM refuses or, worse, passes over.
_VARIANTS = """use_dora use_qalora use_bdlora lora_bias rank_pattern alpha_pattern modules_to_save layer_replication
    target_parameters trainable_token_indices alora_invocation_tokens arrow_config fan_in_fan_out""".split()
_INITS_THAT_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal")


def read_peft(files: Tree) -> Lora:
    with reporting_damage(files[CONFIG_FILE].name):
        config = dict(json.loads(files[CONFIG_FILE].text()))  # As PEFT does, which also writes NaN.
        if config.get("peft_type") != "LORA":
            raise not_plain_lora(f"PEFT's {config.get('peft_type')}")
        variants = [name for name in _VARIANTS if config.get(name)]
        variants += ["bias"] * (config.get("bias", "none") != "none")
        variants += ["init_lora_weights"] * (config.get("init_lora_weights") not in _INITS_THAT_KEEP_THE_BASE)
        if variants:
            raise not_plain_lora(f"{variants[0]}={config[variants[0]]!r:.80}")
        rank = count(config["r"])
        scale = read_alpha(config["lora_alpha"]) / (math.sqrt(rank) if config.get("use_rslora") else rank)
        prompt = _prompt_format(files)
    halves: dict[str, dict[str, LazyTensor]] = defaultdict(dict)
    for key, tensor in _tensors(files).items():
        if not (match := re.fullmatch(rf"{PREFIX}(.+)\.lora_([AB])\.weight", key)):
            raise UnsupportedError(
                f"{key} is not a LoRA matrix of a linear layer. Merge the adapter into its base with PEFT."
            )
        halves[match[1]][match[2]] = tensor
    if lone := next((module for module, found in halves.items() if len(found) < 2), None):
        raise CheckpointError(f"The adapter of {lone} lacks one of its two matrices. Copy the adapter again.")
    pairs = {module: Pair(found["A"], found["B"]) for module, found in sorted(halves.items())}
    sources = {tensor.key: [module] for module, pair in pairs.items() for tensor in pair}
    return Lora("PEFT", rank, scale, pairs, config, prompt, sources, dropped={}, stored=list(pairs.values()))


def _tensors(files: Tree) -> dict[str, LazyTensor]:
    if file := files.get(WEIGHTS_FILE):
        file.refuse_lfs_pointer()
        dtypes = {code: name for name, code in DTYPE_CODES.items()}
        with reporting_damage(file.name):
            stored = read_shard(file).items()
            return {key: dense_tensor(key, dtypes.get(code, code), shape, data) for key, (code, shape, data) in stored}
    if file := files.get("adapter_model.bin"):
        saved = TorchFile(file)
        with reporting_damage(file.name):
            return {key: saved.tensor(key, record) for key, record in saved.content.items()}
    raise CheckpointError(f"{WEIGHTS_FILE} is missing beside {files[CONFIG_FILE].name}. Copy the whole adapter again.")


def _prompt_format(files: Tree) -> PromptFormat:
    if PROMPT_FILE in files:  # An adapter that nemoserve converted.
        return PromptFormat.from_json(files[PROMPT_FILE].json())
    return PromptFormat(chat_template=read_chat_template(files))
