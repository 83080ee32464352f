"""A reference's tensors in Megatron's own layout, to be changed by a test and saved as another checkpoint."""

import shutil

import torch

from nemoserve.checkpoint.reader import open_checkpoint
from nemoserve.checkpoint.source import locate
from nemoserve.checkpoint.weights.per_rank import RankLayout
from nemoserve.conversion.streaming import read_as_float32
from tests.support.references import config_path


def stored_tensors(reference):
    """The tensors of a distributed checkpoint in float32, one for each layer and expert."""
    inventory = open_checkpoint(locate(str(reference.path))).weights(RankLayout(layers=1, gated=False))
    return {name: torch.from_numpy(read_as_float32(tensor)) for name, tensor in inventory.tensors.items()}


def without_weights(reference, folder):
    """Unpack a reference but for its weights. Returns the folder in which to save others."""
    reference.unpacked(folder)
    home = config_path(folder).parent
    home = home.parent if home.name == "context" else home
    for name in ("weights", "model_weights"):
        shutil.rmtree(home / name, ignore_errors=True)
    for path in [*home.glob("*.distcp"), *home.glob(".metadata")]:
        path.unlink()
    return home


def with_weights(reference, folder, tensors):
    """Copy a reference with these tensors in place of its own."""
    torch.save(tensors, without_weights(reference, folder) / "model_weights.ckpt")
    return folder
