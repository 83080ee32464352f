"""Choose which files of a Hub repository to download."""

import re

from nemoserve.checkpoint.file_layouts import MODULE_FILE, checkpoint_paths, hugging_face_weights, is_hugging_face
from nemoserve.checkpoint.runs import TRACKER_FILE
from nemoserve.errors import ConfigError, UnsupportedError
from nemoserve.storage import hub

_MAX_PATHS_IN_MESSAGE = 50
_CUSTOM_CODE_FILE = re.compile(r"[^/]+\.(py|txt|tiktoken)")  # A Hugging Face model's own code, and its vocabularies.


def files_to_fetch(names: list[str], accept_hugging_face: bool) -> list[str]:
    """Of the files in a Hub repository, those that are needed to convert or serve its model."""
    tokenizer_files = hub.tokenizer_file_names(names)
    if accept_hugging_face and is_hugging_face(names):
        code_files = [name for name in names if _CUSTOM_CODE_FILE.fullmatch(name)]
        module_files = [name for name in names if MODULE_FILE.fullmatch(name)]
        return [*tokenizer_files, *code_files, *module_files, *hugging_face_weights(names)]

    paths = checkpoint_paths(names)
    if not paths:
        if is_hugging_face(names):
            raise UnsupportedError("That is already a Hugging Face model. It needs no conversion: serve it as it is.")
        return []
    tracker_files = [name for name in names if name == TRACKER_FILE]
    if len(paths) > 1 and not tracker_files:
        listing = "".join(f"\n  {path}" for path in paths[:_MAX_PATHS_IN_MESSAGE])
        raise ConfigError(f"The repository holds {len(paths)} checkpoints. Choose one, as hf://org/name/PATH:{listing}")
    checkpoint_files = [name for name in names if any(_is_at_or_under(name, path) for path in paths)]
    return [*tokenizer_files, *checkpoint_files, *tracker_files]


def _is_at_or_under(name: str, path: str) -> bool:
    return not path or name == path or name.startswith(f"{path}/")
