"""Read NeMo 1's p-tuning, in which a small MLP turns trained embeddings into those of the virtual tokens."""

from collections.abc import Mapping
from functools import cache

from nemoserve.adapters.virtual_tokens import TABLE_NAME, VirtualTokens
from nemoserve.checkpoint.prompts import read_prompt_format
from nemoserve.checkpoint.setting_types import count
from nemoserve.checkpoint.training_config import TrainingConfig
from nemoserve.checkpoint.weights.inventory import Inventory
from nemoserve.checkpoint.weights.tensors import ITEM_SIZES, LazyTensor, dense_tensor
from nemoserve.errors import CheckpointError, UnsupportedError
from nemoserve.families.kin.gemma import EmbeddingScaling
from nemoserve.families.settings.architecture import Architecture
from nemoserve.storage.blobs import Blob

_MODULE = "adapter_layer.ptuning_adapter."
_SAVED_TABLE = "inference_table"


def read_p_tuning(inventory: Inventory, config: TrainingConfig, model: Architecture) -> VirtualTokens:
    if model.optional(EmbeddingScaling):
        raise UnsupportedError(
            "P-tuning is not supported on a model that scales its embeddings, since NeMo's code for the one replaces "
            "its code for the other. Train the adapter again as LoRA."
        )
    tensors = {}
    for name, tensor in inventory.tensors.items():
        if _MODULE not in name:
            raise UnsupportedError(
                f"{tensor.key} is not part of p-tuning, and an adapter may use only one method. Train it again."
            )
        tensors[name.partition(_MODULE)[2]] = tensor
    dropped = dict(inventory.dropped)
    if saved_table := tensors.pop(_SAVED_TABLE, None):
        dropped[saved_table.key] = "a table that NeMo zeroes in training, and computes again as it loads"
    shape = (config.require(count, "peft.p_tuning.virtual_tokens"), model.hidden_size)
    _check_shapes(tensors, config, *shape)
    return VirtualTokens(
        dialect=config.dialect,
        table=_computed_table(tensors, *shape),
        includes_positions=model.positions.kind == "learned_absolute",  # NeMo replaces the sum of the two.
        prompt=read_prompt_format(config, spell_bos=False),
        sources={tensor.key: [TABLE_NAME] for tensor in tensors.values()},
        dropped=dropped,
    )


def _check_shapes(tensors: Mapping[str, LazyTensor], config: TrainingConfig, tokens: int, hidden_size: int) -> None:
    embedding_size = config.require(count, "peft.p_tuning.embedding_dim")
    inner_size = config.require(count, "peft.p_tuning.bottleneck_dim")
    expected = {
        "embedding.weight": (tokens, embedding_size),
        "first.weight": (inner_size, embedding_size),
        "first.bias": (inner_size,),
        "second.weight": (hidden_size, inner_size),
        "second.bias": (hidden_size,),
    }
    for name in sorted(expected.keys() | tensors.keys()):
        found = tensors[name].shape if name in tensors else None
        if found != expected.get(name):
            raise CheckpointError(
                f"The shape of {_MODULE}{name} is {found}, but the adapter's config calls for {expected.get(name)}. "
                "Check that all its files come from one save."
            )


def _computed_table(tensors: Mapping[str, LazyTensor], tokens: int, hidden_size: int) -> LazyTensor:
    @cache
    def table_bytes() -> bytes:
        import numpy as np  # `inspect` does without it.

        from nemoserve.conversion.streaming import read_as_float32

        # In 64 bits, so that the result does not depend on the order in which a BLAS sums.
        values = {name: read_as_float32(tensor).astype(np.float64) for name, tensor in tensors.items()}
        with np.errstate(all="ignore"):  # Values that are not finite are refused later.
            inner = values["embedding.weight"] @ values["first.weight"].T + values["first.bias"]
            activated = 0.5 * inner * (1 + np.tanh(np.sqrt(2 / np.pi) * (inner + 0.044715 * inner**3)))  # GELU
            table: np.ndarray = activated @ values["second.weight"].T + values["second.bias"]
            return table.astype(np.float32).tobytes()

    def read_at(offset: int, buffer: memoryview) -> None:
        buffer[:] = table_bytes()[offset : offset + len(buffer)]

    key = "The table of virtual tokens"
    data = Blob(key, tokens * hidden_size * ITEM_SIZES["float32"], read_at)
    return dense_tensor(key, "float32", (tokens, hidden_size), data)
