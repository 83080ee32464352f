"""Altering the `.metadata` file of a torch_dist checkpoint."""

import pickle
from contextlib import contextmanager


class _MegatronStandIn:
    pass


class _UnpicklerWithoutMegatron(pickle.Unpickler):
    def find_class(self, module, name):
        return _MegatronStandIn if "megatron" in module else super().find_class(module, name)


@contextmanager
def edited_metadata(checkpoint):
    """Load the metadata into torch's own classes, and save it afterwards. Qwen2's names only one of Megatron's."""
    path = checkpoint / "weights/.metadata"
    with path.open("rb") as file:
        metadata = _UnpicklerWithoutMegatron(file).load()
    yield metadata
    without_megatron = type(metadata)(metadata.state_dict_metadata, storage_data=metadata.storage_data)
    path.write_bytes(pickle.dumps(without_megatron))
