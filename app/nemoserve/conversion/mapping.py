"""Apply a family's tensor table to a checkpoint.

Every tensor of the output is filled once, and every tensor of the source is either claimed or dropped with a reason.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from nemoserve.checkpoint.retrieval import Retrieval
from nemoserve.checkpoint.reward import RewardHead
from nemoserve.checkpoint.weights.inventory import Inventory
from nemoserve.checkpoint.weights.tensors import ITEM_SIZES, LazyTensor, Shape, concatenate, stack
from nemoserve.errors import CheckpointError, UnsupportedError
from nemoserve.families.family import Family
from nemoserve.families.rules import EXPERT, Rule, layer_by_layer
from nemoserve.families.settings.architecture import Architecture

_EMBEDDING = "embedding.word_embeddings.weight"
_OUTPUT_LAYER = "output_layer.weight"
_SCORE_HEAD = "score.weight"
_MAX_KEYS_IN_MESSAGE = 5


class LoraUpdate(NamedTuple):
    """What merging a LoRA adapter adds to a weight: `scale * b @ a`."""

    a: LazyTensor
    b: LazyTensor
    scale: float


@dataclass(frozen=True)
class TargetTensor:
    """A tensor of the output. Its values are `(source + shift + update) / divisor`, written as `dtype`."""

    name: str
    source: LazyTensor
    dtype: str
    shift: float = 0.0
    update: LoraUpdate | None = None
    divisor: float = 1.0
    is_transposed: bool = False  # Whether its rows are the columns of what Megatron stored.
    merges_last_axes: bool = False  # Whether the last two axes of `source` are written as one.
    row_weights: tuple[float, ...] | None = None  # If given, `source` first has its rows summed into one, by these.
    must_be_finite: bool = False

    @property
    def shape(self) -> Shape:
        shape = self.source.shape
        if self.row_weights:
            return (1, *shape[1:])
        return (*shape[:-2], shape[-2] * shape[-1]) if self.merges_last_axes else shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_SIZES[self.dtype]


@dataclass
class MappedWeights:
    """The tensors to write, and what becomes of each tensor of the source."""

    targets: list[TargetTensor] = field(default_factory=list)
    # By source key, why a tensor is left out.
    dropped: dict[str, str] = field(default_factory=dict)
    # By source key, the names of what a tensor goes into.
    claims: dict[str, list[str]] = field(default_factory=dict)
    # Each tensor that is dropped as a copy, with its original. They are compared when the weights are read.
    must_be_equal: list[tuple[LazyTensor, LazyTensor]] = field(default_factory=list)

    def divisors_by_module(self) -> dict[str, float]:
        """The layers whose weights are divided, and by what. An adapter's update to them must be divided too."""
        divided = [target for target in self.targets if target.divisor != 1 and ".layers." in target.name]
        return {target.name.rpartition(".")[0]: target.divisor for target in divided}


def embedding_rows(inventory: Inventory) -> int:
    """Count the rows of the stored embedding, its padding included."""
    if _EMBEDDING not in inventory.tensors:
        raise _missing_tensor(_EMBEDDING)
    return inventory.tensors[_EMBEDDING].shape[0]


def map_weights(
    inventory: Inventory, model: Architecture, family: Family, vocabulary_size: int, dtype: str | None
) -> MappedWeights:
    """Work out every tensor of the output. Without a `dtype`, each keeps the one that it is stored in."""
    mapper = _Mapper(inventory, model, family, vocabulary_size, dtype)
    embedding = mapper.map_embedding()
    for rule in layer_by_layer(family.tensor_table(model), model):
        mapper.apply(rule)
    if model.retrieval:
        mapper.map_retrieval_head(model.retrieval)
    elif model.reward:
        mapper.map_reward_head(model.reward)
    else:
        mapper.map_output_layer(embedding)
    mapper.refuse_unclaimed()
    return mapper.mapped


class _Mapper:
    """Moves the source's tensors into `mapped` one by one, and knows which are still unclaimed."""

    def __init__(
        self, inventory: Inventory, model: Architecture, family: Family, vocabulary_size: int, dtype: str | None
    ) -> None:
        self.mapped = MappedWeights(dropped=dict(inventory.dropped))
        self._unclaimed = dict(inventory.tensors)
        self._model = model
        self._family = family
        self._embedding_shape = (embedding_rows(inventory), model.hidden_size)
        self._vocabulary_size = vocabulary_size
        self._dtype = dtype

    def map_embedding(self) -> LazyTensor:
        embedding = self._take_without_padding(_EMBEDDING)
        self._copy(self._family.embedding_name, embedding)
        return embedding

    def apply(self, rule: Rule) -> None:
        if EXPERT in rule.targets[0]:
            for expert in range(self._model.routed.total):
                self.apply(rule.for_expert(expert))
            return
        # Where only one side adds 1 to a norm's gain, the stored gain makes up for it.
        gain_shift = int(self._model.norm.zero_centered_gain) - int(self._family.zero_centered_gain)
        shift = gain_shift if rule.is_norm else rule.shift
        self._map_parameter(rule, ".weight" if rule.is_module else "", rule.shape, shift, transposed=rule.transposed)
        if rule.has_bias:
            self._map_parameter(rule, ".bias", rule.shape[:1], shift=0, transposed=False)

    def map_output_layer(self, embedding: LazyTensor) -> None:
        if not self._model.tied_embeddings:
            self._copy("lm_head.weight", self._take_without_padding(_OUTPUT_LAYER))
            return
        if _OUTPUT_LAYER in self._unclaimed:
            output_layer = self._take_without_padding(_OUTPUT_LAYER)
            self.mapped.must_be_equal.append((output_layer, embedding))
            self.mapped.dropped[output_layer.key] = "a copy of the tied embedding"
        if not self._family.can_tie_embeddings:
            self._copy("lm_head.weight", embedding)

    def map_retrieval_head(self, retrieval: Retrieval) -> None:
        self._drop_output_layer("an output layer, which a retrieval model does not use")
        if retrieval.task == "rerank":
            # vLLM has no setting for the temperature that a model's own folder could hold, so it goes into the head.
            head = self._take(_SCORE_HEAD, (1, self._model.hidden_size))
            self._add(TargetTensor(_SCORE_HEAD, head, "float32", divisor=retrieval.temperature), [head.key])

    def map_reward_head(self, head: RewardHead) -> None:
        """Merging and standardising are linear, so both are folded into the head."""
        self._drop_output_layer("an output layer, which a reward model does not use")
        weight = self._take("rm_head.weight", (head.attributes, self._model.hidden_size))
        bias = self._take("rm_head.bias", (head.attributes,))
        for name, source, shift in ((_SCORE_HEAD, weight, 0.0), ("score.bias", bias, -head.mean)):
            target = TargetTensor(
                name, source, "float32", shift, divisor=head.deviation, row_weights=head.merging_weights
            )
            self._add(target, [source.key])

    def refuse_unclaimed(self) -> None:
        if not self._unclaimed:
            return
        keys = sorted({tensor.key for tensor in self._unclaimed.values()})
        listed = ", ".join(keys[:_MAX_KEYS_IN_MESSAGE])
        if len(keys) > _MAX_KEYS_IN_MESSAGE:
            listed += ", ..."
        first_name = next(iter(self._unclaimed))
        raise UnsupportedError(
            f"No rule of the {self._family.name} family claims {listed} "
            f"(first as {first_name}), and leaving weights out would change the model. "
            "If the training config is wrong, correct it with `--set`; otherwise this architecture is not supported."
        )

    def _drop_output_layer(self, reason: str) -> None:
        if _OUTPUT_LAYER in self._unclaimed:
            self.mapped.dropped[self._unclaimed.pop(_OUTPUT_LAYER).key] = reason

    def _map_parameter(self, rule: Rule, suffix: str, shape: Shape, shift: float, *, transposed: bool) -> None:
        stacks_experts = EXPERT in rule.source
        sources = [rule.source]
        if stacks_experts:
            sources = [rule.for_expert(expert).source for expert in range(self._model.routed.total)]
        stored = [self._take_pieces(source + suffix, shape, rule) for source in sources]
        source_keys = list(dict.fromkeys(piece.key for pieces in stored for piece in pieces))
        splits = [rule.split(pieces[0] if len(pieces) == 1 else concatenate(pieces)) for pieces in stored]

        for index, module in enumerate(rule.targets):
            parts = [split[index].transposed() if transposed else split[index] for split in splits]
            tensor = stack(parts, axis=0) if stacks_experts else parts[0]
            divisor = rule.divisors[index] if rule.divisors else 1.0
            target = TargetTensor(
                module + suffix,
                tensor,
                self._dtype_for(tensor, is_shifted=shift != 0, is_divided=divisor != 1),
                shift,
                divisor=divisor,
                is_transposed=transposed,
                merges_last_axes=rule.merges_last_axes,
            )
            self._add(target, source_keys)

    def _dtype_for(self, tensor: LazyTensor, *, is_shifted: bool, is_divided: bool) -> str:
        """A value that has been changed is seldom exact in 16 bits. Gains are small, so they are never rounded."""
        if is_shifted:
            return "float32"
        return self._dtype or ("float32" if is_divided else tensor.dtype)

    def _copy(self, name: str, tensor: LazyTensor) -> None:
        self._add(TargetTensor(name, tensor, self._dtype or tensor.dtype), [tensor.key])

    def _add(self, target: TargetTensor, source_keys: list[str]) -> None:
        self.mapped.targets.append(target)
        for key in source_keys:
            self.mapped.claims.setdefault(key, []).append(target.name)

    def _take_pieces(self, name: str, shape: Shape, rule: Rule) -> list[LazyTensor]:
        """Distributed checkpoints store some fused tensors piece by piece, where per-rank files have them whole."""
        if not rule.stored_pieces or name in self._unclaimed:
            return [self._take(name, shape)]
        return [self._take(f"{name}.{suffix}", (rows, *shape[1:])) for suffix, rows in rule.stored_pieces]

    def _take_without_padding(self, name: str) -> LazyTensor:
        """Take a matrix that has a row for each token. Its padding rows are not zero, so they could be sampled."""
        return self._take(name, self._embedding_shape).rows(0, self._vocabulary_size)

    def _take(self, name: str, shape: Shape) -> LazyTensor:
        if name not in self._unclaimed:
            raise _missing_tensor(name)
        tensor = self._unclaimed.pop(name)
        if tensor.shape != shape:
            raise CheckpointError(
                f"{tensor.key} has the shape {list(tensor.shape)}, but the training config calls for {list(shape)}. "
                "Check that no shard is missing and that the config is this checkpoint's, or correct it with `--set`."
            )
        return tensor


def _missing_tensor(name: str) -> CheckpointError:
    return CheckpointError(
        f"The tensor {name} is missing, though the training config calls for it. "
        "Copy the whole checkpoint again, or correct the config with `--set`."
    )
