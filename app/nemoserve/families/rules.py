"""A rule says how one of Megatron's modules becomes Hugging Face's. A family's tensor table is a list of rules."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from nemoserve.checkpoint.weights.tensors import LazyTensor, Shape, concatenate
from nemoserve.families.settings.architecture import Architecture

ShapeOf = Callable[[Architecture], Shape]
Split = Callable[[LazyTensor, Architecture], Sequence[LazyTensor]]


def whole(tensor: LazyTensor, model: Architecture) -> list[LazyTensor]:
    """Leave a tensor in one piece."""
    return [tensor]


def split_qkv(tensor: LazyTensor, model: Architecture) -> list[LazyTensor]:
    """Split a fused QKV tensor into Q, K and V.

    Its rows come in KV groups: each group's query heads, then its one key head and its one value head.
    """
    head_size = model.attention.head_size
    query_rows = model.attention.heads // model.attention.kv_groups * head_size
    group_starts = range(0, tensor.shape[0], query_rows + 2 * head_size)

    def from_every_group(offset: int, length: int) -> LazyTensor:
        return concatenate([tensor.rows(start + offset, start + offset + length) for start in group_starts])

    queries = from_every_group(offset=0, length=query_rows)
    keys = from_every_group(offset=query_rows, length=head_size)
    values = from_every_group(offset=query_rows + head_size, length=head_size)
    return [queries, keys, values]


def split_gated(tensor: LazyTensor, model: Architecture) -> list[LazyTensor]:
    """Split the first layer of a gated MLP into gate and up. All gate rows come first, then all up rows."""
    size = model.mlp.size
    return [tensor.rows(0, size), tensor.rows(size, 2 * size)]


def hidden_vector(model: Architecture) -> Shape:
    return (model.hidden_size,)


@dataclass(frozen=True)
class Rule:
    """Where a module's weight goes, and its bias if it has one.

    In the names, `{layer}` stands for the number of each layer and `{expert}` for that of each expert.
    """

    source: str  # Megatron's name for the module.
    targets: tuple[str, ...]  # Hugging Face's names, one for each piece that `split` returns.
    shape: ShapeOf  # The shape that the source's weight must have.
    split: Split = whole
    has_bias: Callable[[Architecture], bool] = lambda model: False
    is_norm: bool = False

    def numbered(self, layer: int, expert: int = 0) -> "Rule":
        """Return this rule for one particular layer and expert."""
        numbers = {"layer": layer, "expert": expert}
        targets = tuple(target.format_map(numbers) for target in self.targets)
        return replace(self, source=self.source.format_map(numbers), targets=targets)


def linear(source: str, *targets: str, shape: ShapeOf, split: Split = whole) -> Rule:
    """Make the rule for a linear layer, which has a bias if the model's linear layers do."""
    return Rule(source, targets, shape, split, has_bias=lambda model: model.linear_bias)


def norm(source: str, target: str, shape: ShapeOf = hidden_vector) -> Rule:
    """Make the rule for a norm, which has a bias if it is a LayerNorm."""
    return Rule(source, (target,), shape, has_bias=lambda model: model.norm.kind == "layernorm", is_norm=True)


def numbered_rules(table: Sequence[Rule], model: Architecture) -> Iterator[Rule]:
    """Go through a table once for each layer and expert of a model, and then through its rules outside the layers.

    The rules are made one by one, so a config that claims countless layers fails at the first that is missing.
    """
    layer_rules = [rule for rule in table if "{layer}" in rule.source]
    experts = range(model.experts.total if model.experts else 0)
    for layer in range(model.layers):
        for rule in layer_rules:
            if "{expert}" in rule.source:
                yield from (rule.numbered(layer, expert) for expert in experts)
            else:
                yield rule.numbered(layer)
    yield from (rule for rule in table if rule not in layer_rules)
