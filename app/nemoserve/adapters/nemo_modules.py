"""Find which of Megatron's modules each tensor of a NeMo adapter belongs to, by the base family's tensor table."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from nemoserve.adapters.lora import Pair
from nemoserve.checkpoint.weights.tensors import LazyTensor, concatenate
from nemoserve.errors import CheckpointError, UnsupportedError
from nemoserve.families.family import Family
from nemoserve.families.rules import EXPERT, Rule, layer_by_layer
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
    decoder\.layers\.(?P<layer>\d+)\.
    (?:
        (?P<block>self_attention|mlp)\.adapter_layer\.
        lora_(?:unfused_)?(?P<nemo1_adapter>{"|".join(_NEMO1_MODULES)})_adapter
        | (?P<module>[\w.]+?)\.adapter
    )
    (?:\.(?:adapter_)?(?P<part>q|k|v|gate|up)(?:_adapter)?)?  # Only an unfused adapter names a part.
    \.(?:linear_(?P<side>in|out)\.weight|weight_magnitude)  # These are LoRA's A and B, and DoRA's row lengths.
    """,
    re.VERBOSE,
)
# The parts of each kind of fused module, in the order of its rule's targets.
_PARTS: dict[str | None, tuple[str, ...]] = {"qkv": ("q", "k", "v"), "gate and up": ("gate", "up")}
PART_POSITIONS = {part: position for parts in _PARTS.values() for position, part in enumerate(parts)}


@dataclass(frozen=True)
class AdaptedModule:
    """One of Megatron's modules in one layer, with the adapters that were trained on it."""

    rule: Rule  # With the layer's number filled in.
    pairs: dict[str | None, Pair]  # By part, such as "q". A fused adapter is under None.
    magnitudes: LazyTensor | None = None  # DoRA's.

    @property
    def is_among_experts(self) -> bool:
        return re.search(r"\.mlp\.(experts|shared_experts|router)", self.rule.source) is not None


class _AdapterPlace(NamedTuple):
    rule: Rule
    part: str | None


def group_by_module(tensors: Mapping[str, LazyTensor], family: Family, model: Architecture) -> list[AdaptedModule]:
    """Pair up an adapter's A and B matrices, and group the pairs by the module that they adapt."""
    rules = _linear_layers(family, model)
    sides_by_place: dict[_AdapterPlace, dict[str, LazyTensor]] = defaultdict(dict)
    for name, tensor in sorted(_with_pieces_joined(tensors, rules).items()):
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
        sides_by_place[place][match["side"] or "magnitudes"] = tensor

    pairs_by_rule: dict[Rule, dict[str | None, Pair]] = defaultdict(dict)
    magnitudes_by_rule: dict[Rule, LazyTensor] = {}
    for place, sides in sides_by_place.items():
        if not sides.keys() >= {"in", "out"}:
            raise CheckpointError(f"{next(iter(sides.values())).key} lacks its other matrix. Copy the adapter again.")
        pairs_by_rule[place.rule][place.part] = Pair(sides["in"], sides["out"])
        if "magnitudes" in sides:
            magnitudes_by_rule[place.rule] = sides["magnitudes"]
    return [AdaptedModule(rule, pairs, magnitudes_by_rule.get(rule)) for rule, pairs in pairs_by_rule.items()]


def _linear_layers(family: Family, model: Architecture) -> dict[str, Rule]:
    """The rule of each matrix in the model's layers, by the name of Megatron's module."""
    rules: dict[str, Rule] = {}
    for rule in layer_by_layer(family.tensor_table(model), model):
        if len(rule.shape) == 2:
            experts = range(model.routed.total if EXPERT in rule.source else 1)
            rules |= {each.source.removesuffix(".weight"): each for each in map(rule.for_expert, experts)}
    return rules


def _with_pieces_joined(tensors: Mapping[str, LazyTensor], rules: Mapping[str, Rule]) -> dict[str, LazyTensor]:
    """The B of Mamba's input projection is stored in the same pieces as the weight that it adapts."""
    joined = dict(tensors)
    for module, rule in rules.items():
        whole_name = f"{module}.adapter.linear_out.weight"
        piece_names = [f"{whole_name}.{suffix}" for suffix, _ in rule.stored_pieces]
        if piece_names and all(name in joined for name in piece_names):
            joined[whole_name] = concatenate([joined.pop(name) for name in piece_names])
    return joined


def _place_of(name: re.Match[str], rules: Mapping[str, Rule]) -> _AdapterPlace | None:
    """Find what a tensor adapts. Return None if the family has no such module, or the module no such part."""
    module = name["module"] or f"{name['block']}.{_NEMO1_MODULES[name['nemo1_adapter']]}"
    rule = rules.get(f"decoder.layers.{int(name['layer'])}.{module}")
    part = name["part"]
    if rule is None or (part and part not in _PARTS.get(rule.fuses, ())):
        return None
    return _AdapterPlace(rule, part)
