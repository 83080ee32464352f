"""Find the training step at which a checkpoint was saved."""

import posixpath

from nemoserve.checkpoint.runs import step_in_name
from nemoserve.checkpoint.weights.torch_save import TorchFile
from nemoserve.errors import CheckpointError
from nemoserve.storage.blobs import Blob, Tree

_TRAINER_STATE_FILES = ("weights/common.pt", "common.pt")  # In NeMo 2 and NeMo 1.


def step_of(name: str, content: Tree | Blob) -> int | None:
    """The step in the checkpoint's name, or else in its trainer's state. A `.nemo` file records none."""
    step = step_in_name(posixpath.basename(name))
    if step is not None or isinstance(content, Blob):
        return step
    file = next((content[path] for path in _TRAINER_STATE_FILES if path in content), None)
    try:
        state = TorchFile(file).content if file else None
    except CheckpointError:  # The weights do not depend on this file.
        return None
    recorded = state.get("global_step") if isinstance(state, dict) else None
    return recorded if type(recorded) is int else None
