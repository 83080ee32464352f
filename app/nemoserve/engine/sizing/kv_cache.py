"""How many bytes of KV cache one sequence takes on a worker, and how many vLLM demands before it starts."""

from dataclasses import dataclass
from math import ceil

from nemoserve.engine.sizing.layer_memory import CacheKind

_CPU_BLOCK_TOKENS = 128
_EMPTY_BLOCKS = 1  # vLLM always keeps one block empty.
SPARE_TOKENS = (1 + _EMPTY_BLOCKS) * _CPU_BLOCK_TOKENS  # A last block that is partly filled, and the empty one.
_STATES_PER_SEQUENCE = 3  # The running one, the one before it, and one that a prefill leaves for the prefix cache.
_SIMILAR_COUNT_RATIO = 1.5  # Below this, vLLM pads the rarer kind of layer and does not split the commoner kind.
_KINDS = (CacheKind.FULL_ATTENTION, CacheKind.SLIDING_WINDOW, CacheKind.RECURRENT)


@dataclass(frozen=True)
class KvCache:
    """The sizes that determine one worker's KV cache. With several pipeline stages, the fullest one counts."""

    layers: tuple[CacheKind, ...]
    stage_count: int
    token_bytes: int  # For one token in one attention layer.
    state_bytes: int  # For one sequence in one recurrent layer.
    window_tokens: int  # The most tokens that a layer with a sliding window holds.

    def sequence_bytes(self, length: int) -> int:
        """Returns the bytes that a sequence of `length` tokens takes."""
        bytes_by_kind = {
            CacheKind.FULL_ATTENTION: self.token_bytes * length,
            CacheKind.SLIDING_WINDOW: self.token_bytes * min(length, self.window_tokens),
            CacheKind.RECURRENT: self.state_bytes,
        }
        layer_bytes = [sum(bytes_by_kind[kind] for kind in layer) for layer in self.layers]
        return max(sum(layer_bytes[index] for index in stage) for stage in self._stages())

    def bytes_needed_to_start(self, length: int) -> int:
        """Returns at least what vLLM demands on a CPU before it starts with this `max_model_len`.

        A window counts as the whole sequence, since a step of the engine may be as long as that.
        """
        layers_by_kind = self._layers_by_kind()
        if len(layers_by_kind) > 1:
            return self._bytes_needed_for_mixed_layers(layers_by_kind, length)
        layer_count = self._most_layers_on_one_stage(list(layers_by_kind.values()))
        if CacheKind.RECURRENT in layers_by_kind:
            return layer_count * (_STATES_PER_SEQUENCE + _EMPTY_BLOCKS) * self.state_bytes
        tokens = length + SPARE_TOKENS
        if CacheKind.SLIDING_WINDOW in layers_by_kind:
            tokens += _CPU_BLOCK_TOKENS  # A window may begin inside a block.
        return layer_count * self.token_bytes * tokens

    def _bytes_needed_for_mixed_layers(self, layers_by_kind: dict[CacheKind, list[int]], length: int) -> int:
        """vLLM deals the layers of each kind into groups of one size, and every group draws on one pool of blocks."""
        layer_counts = [len(layers) for layers in layers_by_kind.values()]
        fewest, most = min(layer_counts), max(layer_counts)
        group_size = most if most < _SIMILAR_COUNT_RATIO * fewest else fewest
        block_bytes = self._block_bytes(holds_states=CacheKind.RECURRENT in layers_by_kind)
        token_blocks = ceil(self.token_bytes * length / block_bytes)
        blocks_per_group = {
            CacheKind.FULL_ATTENTION: token_blocks,
            CacheKind.SLIDING_WINDOW: token_blocks + 1,
            CacheKind.RECURRENT: _STATES_PER_SEQUENCE,
        }
        groups: list[list[int]] = []
        blocks = _EMPTY_BLOCKS
        for kind, layers in layers_by_kind.items():
            group_count = ceil(len(layers) / group_size)
            groups += [layers[first::group_count] for first in range(group_count)]
            blocks += group_count * blocks_per_group[kind]
        return blocks * block_bytes * self._most_layers_on_one_stage(groups)

    def _block_bytes(self, holds_states: bool) -> int:
        """vLLM grows a block of tokens, by whole multiples, until a recurrent state fits in it."""
        usual_bytes = _CPU_BLOCK_TOKENS * max(1, self.token_bytes)
        if not holds_states:
            return usual_bytes
        return usual_bytes * max(1, ceil(self.state_bytes / usual_bytes))

    def _layers_by_kind(self) -> dict[CacheKind, list[int]]:
        """Returns the layers' indices, for each kind that the model has."""
        layers_by_kind = {}
        for kind in _KINDS:
            indices = [index for index, layer in enumerate(self.layers) if kind in layer]
            if indices:
                layers_by_kind[kind] = indices
        return layers_by_kind

    def _most_layers_on_one_stage(self, groups: list[list[int]]) -> int:
        """Returns the most layers that any one group has on any one pipeline stage."""
        counts = [len(set(group).intersection(stage)) for group in groups for stage in self._stages()]
        return max(counts, default=0)

    def _stages(self) -> list[range]:
        """Splits the layers into stages as vLLM does: those that are left over go to the stages before the last."""
        even_share, left_over = divmod(len(self.layers), self.stage_count)
        stages = []
        start = 0
        for stage in range(self.stage_count):
            stages_after = self.stage_count - 1 - stage
            size = even_share + 1 if 1 <= stages_after <= left_over else even_share
            stages.append(range(start, start + size))
            start += size
        return stages
