"""Apply a family's table: every target is filled once, and every source tensor is claimed or dropped with a reason."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from nemoserve.checkpoint.architecture import Architecture
from nemoserve.checkpoint.weights.inventory import Inventory
from nemoserve.checkpoint.weights.tensors import ITEM_SIZES, LazyTensor, Shape
from nemoserve.errors import CheckpointError, UnsupportedError
from nemoserve.families.registry import Family
from nemoserve.families.rules import Module

_EMBEDDING, _OUTPUT, _SCORE = "embedding.word_embeddings.weight", "output_layer.weight", "score.weight"


class LoraUpdate(NamedTuple):
    """`scale * b @ a`."""

    a: LazyTensor
    b: LazyTensor
    scale: float


@dataclass(frozen=True)
class TargetTensor:
    """A tensor of the output: the source's elements, plus `shift` and `update`, over `divisor`, as `dtype`."""

    name: str
    source: LazyTensor
    dtype: str
    shift: float = 0.0
    update: LoraUpdate | None = None
    divisor: float = 1.0

    @property
    def shape(self) -> Shape:
        return self.source.shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_SIZES[self.dtype]


@dataclass
class MappedWeights:
    targets: list[TargetTensor] = field(default_factory=list)
    dropped: dict[str, str] = field(default_factory=dict)
    claims: dict[str, list[str]] = field(default_factory=dict)  # Source key -> what it went into.
    must_be_equal: list[tuple[LazyTensor, LazyTensor]] = field(
        default_factory=list
    )  # A dropped copy, and its original.


def embedding_rows(inventory: Inventory) -> int:
    return _take(dict(inventory.tensors), _EMBEDDING).shape[0]


def map_weights(
    inventory: Inventory, model: Architecture, family: Family, vocabulary: int, dtype: str | None
) -> MappedWeights:
    unclaimed = dict(inventory.tensors)
    mapped = MappedWeights(dropped=dict(inventory.dropped))

    def vocabulary_matrix(name: str) -> LazyTensor:
        # Padding rows are not zero, so they could be sampled.
        return _take(unclaimed, name, (embedding_rows(inventory), model.hidden_size)).rows(0, vocabulary)

    embedding = vocabulary_matrix(_EMBEDDING)
    mapped.targets.append(TargetTensor("model.embed_tokens.weight", embedding, dtype or embedding.dtype))
    for module, place in _placed_modules(family, model):
        for part in ("weight", "bias") if module.has_bias(model) else ("weight",):
            shape = module.shape(model) if part == "weight" else module.shape(model)[:1]
            tensor = _take(unclaimed, f"{module.source.format(**place)}.{part}", shape)
            shift = model.zero_centered_gain - family.zero_centered_gain if module.is_norm and part == "weight" else 0
            for name, piece in zip(module.targets, module.split(tensor, model), strict=True):
                # A shifted gain is seldom exact in 16 bits.
                written = "float32" if shift else dtype or tensor.dtype
                mapped.targets.append(TargetTensor(f"{name.format(**place)}.{part}", piece, written, shift))
    if model.retrieval:
        if _OUTPUT in unclaimed:
            mapped.dropped[unclaimed.pop(_OUTPUT).key] = "an output layer, which a retrieval model does not use"
        if model.retrieval.task == "rerank":
            # vLLM has no setting for the temperature that a model's own folder could hold, so it goes into the head.
            head = _take(unclaimed, _SCORE, (1, model.hidden_size))
            mapped.targets.append(TargetTensor(_SCORE, head, "float32", divisor=model.retrieval.temperature))
    elif not model.tied:
        output = vocabulary_matrix(_OUTPUT)
        mapped.targets.append(TargetTensor("lm_head.weight", output, dtype or output.dtype))
    elif _OUTPUT in unclaimed:
        output = vocabulary_matrix(_OUTPUT)
        mapped.must_be_equal.append((output, embedding))
        mapped.dropped[output.key] = "a copy of the tied embedding"
    if unclaimed:
        keys = sorted({tensor.key for tensor in unclaimed.values()})
        raise UnsupportedError(
            f"No rule of the {family.name} family claims {', '.join(keys[:5])}{', ...' if len(keys) > 5 else ''} "
            f"(first as {next(iter(unclaimed))}), and leaving weights out would change the model. "
            "If the training config is wrong, correct it with `--set`; otherwise this architecture is not supported."
        )
    for target in mapped.targets:
        mapped.claims.setdefault(target.source.key, []).append(target.name)
    return mapped


def _placed_modules(family: Family, model: Architecture) -> Iterator[tuple[Module, dict[str, int]]]:
    for layer in range(model.layers):
        for module in family.modules:
            if "{n}" in module.source:
                for expert in range(model.experts if "{e}" in module.source else 1):
                    yield module, {"n": layer, "e": expert}
    yield from ((module, {}) for module in family.modules if "{n}" not in module.source)


def _take(unclaimed: dict[str, LazyTensor], name: str, shape: Shape | None = None) -> LazyTensor:
    if name not in unclaimed:
        raise CheckpointError(
            f"The tensor {name} is missing, though the training config calls for it. "
            "Copy the whole checkpoint again, or correct the config with `--set`."
        )
    tensor = unclaimed.pop(name)
    if shape is not None and tensor.shape != shape:
        raise CheckpointError(
            f"{tensor.key} has the shape {list(tensor.shape)}, but the training config calls for {list(shape)}. "
            "Check that no shard is missing and that the config is this checkpoint's, or correct it with `--set`."
        )
    return tensor
