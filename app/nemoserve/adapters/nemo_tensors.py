"""Split the tensors of a NeMo LoRA adapter onto Hugging Face's modules, by the base family's own tensor table.

Megatron fuses Q, K and V into one module, and gate and up into another. NeMo trains either one adapter for such a
module (a fused adapter), or one for each of its parts (unfused adapters). Hugging Face wants one for each part.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from nemoserve.adapters.lora import Pair
from nemoserve.checkpoint.training_config import TrainingConfig
from nemoserve.checkpoint.weights.tensors import LazyTensor, concatenate, zeros
from nemoserve.errors import CheckpointError, UnsupportedError
from nemoserve.families.family import Family
from nemoserve.families.rules import Rule, layer_by_layer
from nemoserve.families.settings.architecture import Architecture

# Megatron's module for each of NeMo 1's adapters.
_NEMO1_MODULES = {
    "kqv": "linear_qkv",  # Despite its name, it is in the usual order.
    "dense_attention": "linear_proj",
    "hto4h": "linear_fc1",
    "4htoh": "linear_fc2",
}
_TENSOR_NAME = re.compile(
    rf"""
    decoder\.layers\.(?P<layer>\d+)\.(?P<block>self_attention|mlp)\.
    (?:
        adapter_layer\.lora_(?:unfused_)?(?P<nemo1_adapter>{"|".join(_NEMO1_MODULES)})_adapter
        | (?P<module>linear_\w+)\.adapter
    )
    (?:\.(?:adapter_)?(?P<part>q|k|v|gate|up)(?:_adapter)?)?  # Only an unfused adapter names a part.
    \.linear_(?P<side>in|out)\.weight  # These are LoRA's A and B.
    """,
    re.VERBOSE,
)
# The parts of each kind of fused module, in the order of its rule's targets.
_PARTS: dict[str | None, tuple[str, ...]] = {"qkv": ("q", "k", "v"), "gate and up": ("gate", "up")}
_PART_POSITIONS = {part: position for parts in _PARTS.values() for position, part in enumerate(parts)}


@dataclass(frozen=True)
class AdaptedModule:
    """One of Megatron's modules in one layer, with the adapters that were trained on it."""

    rule: Rule  # With the layer's number filled in.
    pairs: dict[str | None, Pair]  # By part, such as "q". A fused adapter is under None.


class _AdapterPlace(NamedTuple):
    rule: Rule
    part: str | None


def group_by_module(tensors: Mapping[str, LazyTensor], family: Family, model: Architecture) -> list[AdaptedModule]:
    """Pair up an adapter's A and B matrices, and group the pairs by the module that they adapt."""
    rules = {rule.source: rule for rule in layer_by_layer(family.tensor_table(model), model) if rule.is_module}
    sides_by_place: dict[_AdapterPlace, dict[str, LazyTensor]] = defaultdict(dict)
    for name, tensor in sorted(tensors.items()):
        match = _TENSOR_NAME.fullmatch(name)
        if match and int(match["layer"]) >= model.stored_layers:
            raise UnsupportedError(
                f"{tensor.key} lands on model.layers.{match['layer']}, which the base does not have. "
                "Use the base that it was trained on."
            )
        place = _place_of(match, rules) if match else None
        if match is None or place is None:
            raise UnsupportedError(
                f"No rule claims {tensor.key}: it is not plain LoRA on an attention or MLP layer of a {family.name} "
                "model. Merge the adapter into its base with NeMo."
            )
        sides_by_place[place][match["side"]] = tensor

    pairs_by_rule: dict[Rule, dict[str | None, Pair]] = defaultdict(dict)
    for place, sides in sides_by_place.items():
        if len(sides) == 1:
            (only_matrix,) = sides.values()
            raise CheckpointError(f"{only_matrix.key} lacks its other matrix. Copy the adapter again.")
        pairs_by_rule[place.rule][place.part] = Pair(sides["in"], sides["out"])
    return [AdaptedModule(rule, pairs) for rule, pairs in pairs_by_rule.items()]


def _place_of(name: re.Match[str], rules: Mapping[str, Rule]) -> _AdapterPlace | None:
    """Find what a tensor adapts. Return None if the family has no such module, or the module no such part."""
    module = name["module"] or _NEMO1_MODULES[name["nemo1_adapter"]]
    rule = rules.get(f"decoder.layers.{int(name['layer'])}.{name['block']}.{module}")
    part = name["part"]
    if rule is None or (part and part not in _PARTS.get(rule.fuses, ())):
        return None
    return _AdapterPlace(rule, part)


def split_module(
    module: AdaptedModule, model: Architecture, config: TrainingConfig, rank: int, tp_size: int
) -> dict[str, Pair]:
    """Return a module's adapters by the names of Hugging Face's modules. `tp_size` is the one in training."""
    rule = module.rule
    part_rows = _rows_of_parts(rule)
    _check_shapes(module, rank, part_rows)

    fused = module.pairs.get(None)
    if fused is None:
        unfused = {_PART_POSITIONS[part]: pair for part, pair in module.pairs.items() if part}
        if rule.fuses == "qkv" and model.attention.gated:
            raise UnsupportedError(
                "Separate adapters for Q, K and V are not supported on gated attention. Train one for linear_qkv."
            )
        # With one KV group to a rank there is nothing to interleave.
        needs_interleaving = rule.fuses == "qkv" and tp_size != model.attention.kv_groups
        if not needs_interleaving or config.stack.interleaves_qkv_adapters(config):
            return {rule.targets[position]: pair for position, pair in unfused.items()}
        fused = _fuse_as_nemo2_does(unfused, part_rows, rank, tp_size)
    b_pieces = rule.split(fused.b)
    return {target: Pair(fused.a, b_piece) for target, b_piece in zip(rule.targets, b_pieces, strict=True)}


def _rows_of_parts(rule: Rule) -> list[int]:
    """Find how many rows each part of a module has, by splitting a stand-in for its weight."""
    rows, _ = rule.shape
    return [piece.shape[0] for piece in rule.split(zeros("float32", (rows, 1)))]


def _check_shapes(module: AdaptedModule, rank: int, part_rows: list[int]) -> None:
    module_rows, columns = module.rule.shape
    for part, (a, b) in module.pairs.items():
        rows = module_rows if part is None else part_rows[_PART_POSITIONS[part]]
        a_shape = (rank, columns)
        b_shape = (rows, rank)
        is_fused_beside_unfused = part is None and len(module.pairs) > 1
        if a.shape != a_shape or b.shape != b_shape or is_fused_beside_unfused:
            raise UnsupportedError(
                f"{a.key} and its partner have the shapes {list(a.shape)} and {list(b.shape)}, but its config "
                f"calls for {list(a_shape)} and {list(b_shape)}. Check that all its files come from one save."
            )


def _fuse_as_nemo2_does(unfused: Mapping[int, Pair], part_rows: list[int], rank: int, tp_size: int) -> Pair:
    """Make the one fused adapter that computes what NeMo 2 computed with separate ones for Q, K and V.

    NeMo 2 adds each rank's [q; k; v] to fused rows that are in group order, so `adapter_q` feeds K and V too. The fused
    adapter has the As stacked, and each rank's rows of the Bs on the diagonal.
    """
    adapted_parts = sorted(unfused)
    dtype = unfused[adapted_parts[0]].b.dtype

    def block(tp_rank: int, row_part: int, column_part: int) -> LazyTensor:
        rows = part_rows[row_part] // tp_size
        if row_part != column_part:
            return zeros(dtype, (rows, rank))
        return unfused[row_part].b.rows(tp_rank * rows, (tp_rank + 1) * rows)

    block_rows = [
        concatenate([block(tp_rank, row_part, column_part) for column_part in adapted_parts], axis=1)
        for tp_rank in range(tp_size)
        for row_part in range(len(part_rows))
    ]
    stacked_a = concatenate([unfused[part].a for part in adapted_parts])
    return Pair(stacked_a, concatenate(block_rows))


def pad_to_rank(pair: Pair, rank: int) -> Pair:
    """Raise an adapter's rank with zeros, which leave its product as it is."""
    a, b = pair
    missing = rank - a.shape[0]
    if not missing:
        return pair
    return Pair(
        concatenate([a, zeros(a.dtype, (missing, a.shape[1]))]),
        concatenate([b, zeros(b.dtype, (b.shape[0], missing))], axis=1),
    )
