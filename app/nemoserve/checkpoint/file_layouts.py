"""Recognise checkpoints and Hugging Face models by the names of their files alone.

No file is opened, so this works as well on the listing of a Hub repository that has not been downloaded.
"""

import posixpath
import re
from collections.abc import Collection

# The training config's path within a checkpoint of NeMo 1, NeMo 2 and Megatron-Bridge.
CONFIG_FILES = ("model_config.yaml", "context/model.yaml", "run_config.yaml")
# NeMo 1's weights, when they were saved by `torch.save` on a single rank.
SINGLE_WEIGHTS_FILE = "model_weights.ckpt"
PEFT_CONFIG_FILE = "adapter_config.json"
# A file of one of sentence-transformers' modules, such as `1_Pooling/config.json`.
MODULE_FILE = re.compile(r"\d+_\w+/[^/]+")

_WEIGHTS_FILE = re.compile(
    r"(?:(?P<checkpoint>.*?)/)??(?:(?:model_)?weights/)?"
    r"(?:\.metadata"  # torch_dist
    r"|[^/]+/\.zarray"  # zarr
    r"|(?:mp|tp)_rank_[^/]+/[^/]+\.(?:ckpt|pt))"  # One file for each rank.
)
# Best first, because Mistral's repositories hold the weights twice, the second time as `consolidated.safetensors`.
_HUGGING_FACE_WEIGHTS = (r"model.*\.safetensors", r"(?!adapter_).*\.safetensors", r"pytorch_model.*\.bin")


def is_hugging_face(names: Collection[str]) -> bool:
    """Whether a folder with these files is a Hugging Face model, which vLLM can load as it is."""
    return "config.json" in names and bool(hugging_face_weights(names))


def hugging_face_weights(names: Collection[str]) -> list[str]:
    """Of the files of a Hugging Face model, those that hold one copy of its weights."""
    top_level = [name for name in names if "/" not in name]
    for pattern in _HUGGING_FACE_WEIGHTS:
        if weights := [name for name in top_level if re.fullmatch(pattern, name)]:
            return weights
    return []


def checkpoint_paths(names: Collection[str]) -> list[str]:
    """The path of each checkpoint or adapter among these files. The path "" stands for the folder itself.

    Complete checkpoints are preferred. So a config with no weights, such as a copy that was published beside a .nemo
    file, does not hide the checkpoint.
    """
    with_config = _folders_with_config(names)
    with_weights = _folders_with_weights(names)
    complete_folders = {
        folder
        for folder in with_config
        if folder in with_weights or posixpath.join(folder, SINGLE_WEIGHTS_FILE) in names
    }
    complete_folders |= {posixpath.dirname(name) for name in names if posixpath.basename(name) == PEFT_CONFIG_FILE}
    if "" in complete_folders:
        return [""]
    nemo_files = {name for name in names if name.lower().endswith(".nemo")}
    ckpt_files = {name for name in names if name.lower().endswith(".ckpt")}
    for paths in (complete_folders | nemo_files, with_config, with_weights, ckpt_files):
        if paths:
            return sorted(paths)
    return []


def _folders_with_config(names: Collection[str]) -> set[str]:
    return {
        name.removesuffix(config).rstrip("/")
        for name in names
        for config in CONFIG_FILES
        if name == config or name.endswith(f"/{config}")
    }


def _folders_with_weights(names: Collection[str]) -> set[str]:
    matches = (_WEIGHTS_FILE.fullmatch(name) for name in names)
    return {match["checkpoint"] or "" for match in matches if match}
