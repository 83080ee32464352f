"""Split the tensors of a NeMo LoRA adapter onto Hugging Face's modules, by the base family's own tensor table.

Megatron fuses Q, K and V into one module, and gate and up into another. NeMo trains either one adapter for such a
module (a fused adapter), or one for each of its parts (unfused adapters). Hugging Face wants one for each part.
"""

from collections.abc import Mapping

from nemoserve.adapters.lora import Pair, WeightUpdate
from nemoserve.adapters.nemo_modules import PART_POSITIONS, AdaptedModule
from nemoserve.checkpoint.training_config import TrainingConfig
from nemoserve.checkpoint.weights.tensors import LazyTensor, concatenate, zeros
from nemoserve.errors import UnsupportedError
from nemoserve.families.rules import Rule
from nemoserve.families.settings.architecture import Architecture
from nemoserve.families.splits import equal_pieces

_SPLIT_BY_COLUMNS = (".linear_proj", ".linear_fc2", ".out_proj")  # Under tensor parallelism.


def split_module(
    module: AdaptedModule, model: Architecture, config: TrainingConfig, rank: int, tp_size: int
) -> dict[str, Pair]:
    """Return a module's adapters by the names of Hugging Face's modules. `tp_size` is the one in training."""
    rule = module.rule
    part_rows = _rows_of_parts(rule)
    _check_shapes(module, rank, part_rows)

    fused = module.pairs.get(None)
    if fused and rule.stored_pieces and tp_size > 1 and fused.b.key.endswith(".weight"):
        raise UnsupportedError(
            f"{fused.b.key} was saved whole from {tp_size} tensor-parallel ranks, so the order of its rows is not "
            "known. Merge the adapter where it was trained."
        )
    if fused is None:
        unfused = {PART_POSITIONS[part]: pair for part, pair in module.pairs.items() if part}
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


def weight_update(module: AdaptedModule, model: Architecture, rank: int, alpha: float, tp_size: int) -> WeightUpdate:
    """Return a module's adapter in Megatron's own layout, for merging."""
    rule = module.rule
    if module.is_among_experts:  # With `normalize_moe_lora` they have a lower rank, and are scaled by that.
        rank = next(iter(module.pairs.values())).a.shape[0]
    part_rows = _rows_of_parts(rule) if rule.fuses else []
    _check_shapes(module, rank, part_rows)
    pair = module.pairs.get(None)
    if pair is None:
        unfused = {PART_POSITIONS[part]: pair for part, pair in module.pairs.items() if part}
        pair = _fuse_as_nemo2_does(unfused, part_rows, rank, tp_size=1)
    magnitudes = _ordered_magnitudes(module, model, tp_size) if module.magnitudes else None
    return WeightUpdate(pair, alpha / rank, magnitudes)


def _ordered_magnitudes(module: AdaptedModule, model: Architecture, tp_size: int) -> LazyTensor:
    """Check DoRA's row lengths, and put them in the order of the weight's rows."""
    magnitudes, rule = module.magnitudes, module.rule
    assert magnitudes is not None
    if magnitudes.shape != rule.shape[:1] or None not in module.pairs or module.is_among_experts:
        raise UnsupportedError(
            f"{magnitudes.key} is not one length for each row of a dense layer. Merge the adapter where it was trained."
        )
    if tp_size > 1 and rule.source.endswith(_SPLIT_BY_COLUMNS):
        raise UnsupportedError(
            f"DoRA was trained on {rule.source} with tensor_model_parallel_size={tp_size}. Each rank then rescales its "
            "own columns, which no merged weight reproduces. Train it again with a tensor-parallel size of 1, or "
            "without linear_proj and linear_fc2."
        )
    if model.mlp.gated and rule.source.endswith(".linear_fc1"):  # Each rank saved its gate rows, then its up rows.
        halves = equal_pieces(magnitudes, 2 * tp_size)
        return concatenate(halves[::2] + halves[1::2])
    return magnitudes


def _rows_of_parts(rule: Rule) -> list[int]:
    """Find how many rows each part of a module has, by splitting a stand-in for its weight."""
    rows, _ = rule.shape
    return [piece.shape[0] for piece in rule.split(zeros("float32", (rows, 1)))]


def _check_shapes(module: AdaptedModule, rank: int, part_rows: list[int]) -> None:
    module_rows, columns = module.rule.shape
    for part, (a, b) in module.pairs.items():
        rows = module_rows if part is None else part_rows[PART_POSITIONS[part]]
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
