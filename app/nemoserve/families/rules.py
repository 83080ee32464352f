"""A rule says how one of Megatron's modules becomes Hugging Face's. A family's tensor table is a list of rules."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from nemoserve.checkpoint.weights.tensors import LazyTensor, Shape
from nemoserve.families.settings.architecture import Architecture
from nemoserve.families.settings.layers import Layer, Part

Split = Callable[[LazyTensor], Sequence[LazyTensor]]
EXPERT = "{expert}"
_LAYER = "{layer}"


def whole(tensor: LazyTensor) -> list[LazyTensor]:
    """Leave a tensor in one piece."""
    return [tensor]


@dataclass(frozen=True)
class Rule:
    """Where a module's weight goes, and its bias if it has one.

    In the names, `{layer}` stands for the number of each layer and `{expert}` for that of each expert. If only the
    source has `{expert}`, all experts are stacked into one tensor.
    """

    source: str  # Megatron's name for the module.
    targets: tuple[str, ...]  # Hugging Face's names, one for each piece that `split` returns.
    shape: Shape  # The shape that the source's weight must have.
    split: Split = whole
    has_bias: bool = False
    parts: tuple[Part, ...] = ()  # The rule applies to the layers that have one of these.
    is_module: bool = True  # If not, the names are those of single tensors, and get no `.weight`.
    # The suffixes and rows of the pieces in which the source is stored. They are joined before the split.
    stored_pieces: tuple[tuple[str, int], ...] = ()
    fuses: Literal["qkv", "gate and up"] | None = None  # Set if NeMo can train an adapter for each target apart.

    # How the values change on the way.
    is_norm: bool = False  # Its gain is shifted where only one side adds 1 to it.
    shift: float = 0
    divisors: tuple[float, ...] = ()  # One for each target, if any is divided.
    transposed: bool = False
    merges_last_axes: bool = False  # Whether the target's last two axes are written as one.

    def in_layer(self, number: int, layer: Layer) -> "Rule | None":
        """Return this rule for one particular layer, or None if that layer does not have the module."""
        stored_number = next((layer[part] for part in self.parts if part in layer), None)
        if stored_number is None:
            return None
        targets = tuple(target.replace(_LAYER, str(number)) for target in self.targets)
        return replace(self, source=self.source.replace(_LAYER, str(stored_number)), targets=targets)

    def for_expert(self, number: int) -> "Rule":
        targets = tuple(target.replace(EXPERT, str(number)) for target in self.targets)
        return replace(self, source=self.source.replace(EXPERT, str(number)), targets=targets)


def linear(model: Architecture, source: str, target: str, shape: Shape) -> Rule:
    """Make the rule for a linear layer, which has a bias if the model's linear layers do."""
    return Rule(source, (target,), shape, has_bias=model.linear_bias)


def norm(model: Architecture, source: str, target: str, size: int | None = None) -> Rule:
    """Make the rule for a norm, which is over the hidden state unless a `size` is given."""
    shape = (size or model.hidden_size,)
    return Rule(source, (target,), shape, has_bias=model.norm.kind == "layernorm", is_norm=True)


def fused_norm(model: Architecture, linear_layer: str, target: str, size: int | None = None) -> Rule:
    """Make the rule for an RMSNorm that Transformer Engine keeps inside the linear layer after it."""
    shape = (size or model.hidden_size,)
    return Rule(f"{linear_layer}.layer_norm_weight", (f"{target}.weight",), shape, is_module=False, is_norm=True)


def single_tensor(source: str, target: str, shape: Shape) -> Rule:
    """Make the rule for a tensor that is not a module's weight or bias, and is copied as it is."""
    return Rule(source, (target,), shape, is_module=False)


def in_layers_with(parts: Part | tuple[Part, ...], rules: Iterable[Rule]) -> list[Rule]:
    """Make these rules apply to each layer that has the part, or one of the parts."""
    return [replace(rule, parts=parts if isinstance(parts, tuple) else (parts,)) for rule in rules]


def layer_by_layer(table: Sequence[Rule], model: Architecture) -> Iterator[Rule]:
    """Go through a table once for each layer of a model, and then through its rules outside the layers."""
    for number, layer in enumerate(model.layers):
        numbered = (rule.in_layer(number, layer) for rule in table)
        yield from (rule for rule in numbered if rule is not None)
    yield from (rule for rule in table if not rule.parts)
