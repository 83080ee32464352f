"""The ways in which Megatron's fused tensors come apart. Each works on rows, so it suits weights, biases and LoRA."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from nemoserve.checkpoint.weights.tensors import LazyTensor, concatenate
from nemoserve.families.settings.attention import Attention


def split_rows(tensor: LazyTensor, sizes: Sequence[int]) -> list[LazyTensor]:
    """Cut a tensor into consecutive pieces with these numbers of rows."""
    return [tensor.rows(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]


def equal_pieces(tensor: LazyTensor, pieces: int) -> list[LazyTensor]:
    return split_rows(tensor, [tensor.shape[0] // pieces] * pieces)


def interleave(tensors: Sequence[LazyTensor], groups: int) -> LazyTensor:
    """Cut each tensor into equal groups of rows, and join them: all first groups, then all second ones, and so on."""
    pieces_by_tensor = [equal_pieces(tensor, groups) for tensor in tensors]
    return concatenate([piece for group in zip(*pieces_by_tensor, strict=True) for piece in group])


def split_gated(tensor: LazyTensor) -> list[LazyTensor]:
    """Split the first layer of a gated MLP into gate and up. All gate rows come first, then all up rows."""
    return equal_pieces(tensor, 2)


def qkv_rows(attention: Attention) -> int:
    query_heads = 2 * attention.heads if attention.gated else attention.heads
    return (query_heads + 2 * attention.kv_groups) * attention.head_size


def split_qkv(tensor: LazyTensor, attention: Attention) -> list[LazyTensor]:
    """Split a fused QKV tensor into Q, K and V.

    Its rows come in KV groups: each group's query heads, as many gate heads if the attention is gated, and then its one
    key head and its one value head. Hugging Face keeps each head's gate right after its query.
    """
    query_rows = attention.heads // attention.kv_groups * attention.head_size
    sizes = [query_rows] * (2 if attention.gated else 1) + [attention.head_size] * 2
    groups = [split_rows(group, sizes) for group in equal_pieces(tensor, attention.kv_groups)]
    *queries_and_gates, keys, values = (concatenate(of_all_groups) for of_all_groups in zip(*groups, strict=True))
    queries = interleave(queries_and_gates, attention.heads) if attention.gated else queries_and_gates[0]
    return [queries, keys, values]


def regroup_qkv(tensor: LazyTensor, attention: Attention) -> list[LazyTensor]:
    """Keep a fused QKV tensor whole, but with all of Q first, then all of K, then all of V."""
    return [concatenate(split_qkv(tensor, attention))]
