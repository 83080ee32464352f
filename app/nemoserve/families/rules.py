"""The few ways in which a Megatron tensor becomes Hugging Face tensors. Families list these in tables."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from nemoserve.checkpoint.architecture import Architecture
from nemoserve.checkpoint.weights.tensors import LazyTensor, Shape, concatenate

Split = Callable[[LazyTensor, Architecture], Sequence[LazyTensor]]


def whole(tensor: LazyTensor, model: Architecture) -> list[LazyTensor]:
    return [tensor]


def split_qkv(tensor: LazyTensor, model: Architecture) -> list[LazyTensor]:
    """Rows come in KV groups: each group's query heads, then its one key head and its one value head."""
    size = model.head_size
    queries = model.heads // model.kv_groups * size
    starts = range(0, tensor.shape[0], queries + 2 * size)
    return [
        concatenate([tensor.rows(start + offset, start + offset + length) for start in starts])
        for offset, length in ((0, queries), (queries, size), (queries + size, size))
    ]


def split_gated(tensor: LazyTensor, model: Architecture) -> list[LazyTensor]:
    """All gate rows come first, then all up rows."""
    return [tensor.rows(0, model.ffn_size), tensor.rows(model.ffn_size, 2 * model.ffn_size)]


@dataclass(frozen=True)
class Module:
    """A module's weight, and its bias if it has one. `{n}` stands for each layer and `{e}` for each expert."""

    source: str
    targets: tuple[str, ...]
    shape: Callable[[Architecture], Shape]
    split: Split = whole
    has_bias: Callable[[Architecture], bool] = lambda model: False
    is_norm: bool = False


def linear(source: str, *targets: str, shape: Callable[[Architecture], Shape], split: Split = whole) -> Module:
    return Module(source, targets, shape, split, has_bias=lambda model: model.linear_bias)


def norm(source: str, target: str, size: Callable[[Architecture], int] = lambda model: model.hidden_size) -> Module:
    return Module(
        source, (target,), lambda model: (size(model),), has_bias=lambda model: model.norm == "layernorm", is_norm=True
    )
