"""The bytes of KV cache that one sequence takes on a worker."""

from dataclasses import dataclass
from math import ceil

from nemoserve.engine.sizing.layer_memory import Keeps

_CPU_BLOCK_TOKENS = 128
SPARE_TOKENS = 2 * _CPU_BLOCK_TOKENS  # A last block that is partly filled, and one that vLLM keeps empty.
_STATES_OF_A_SEQUENCE = 3  # The running one, the one before it, and one that a prefill leaves for the prefix cache.
_KINDS = (Keeps.ALL_TOKENS, Keeps.A_WINDOW, Keeps.A_STATE)


@dataclass(frozen=True)
class KvCache:
    layers: tuple[Keeps, ...]
    stages: int
    token_bytes: int  # Of one attention layer, on one worker.
    state_bytes: int  # Of one recurrent layer, on one worker.
    window_tokens: int  # The most tokens that a layer with a window holds.

    def sequence_bytes(self, length: int) -> int:
        """What the layers of the fullest pipeline stage hold."""
        sizes = {
            Keeps.ALL_TOKENS: self.token_bytes * length,
            Keeps.A_WINDOW: self.token_bytes * min(length, self.window_tokens),
            Keeps.A_STATE: self.state_bytes,
        }
        layer_bytes = [sum(sizes[kind] for kind in layer) for layer in self.layers]
        return max(sum(layer_bytes[index] for index in stage) for stage in self._stages())

    def room_to_start(self, length: int) -> int:
        """No less than vLLM asks for before it starts on a CPU.

        A window counts as the whole sequence, since a step of the engine may be as long as that.
        """
        by_kind = {kind: indices for kind in _KINDS if (indices := self._layers_that_keep(kind))}
        if len(by_kind) > 1:
            return self._room_for_mixed_layers(by_kind, length)
        stage_layers = self._most_on_one_stage(list(by_kind.values()))
        if Keeps.A_STATE in by_kind:
            return stage_layers * (_STATES_OF_A_SEQUENCE + 1) * self.state_bytes  # One block is kept empty.
        unaligned = _CPU_BLOCK_TOKENS if Keeps.A_WINDOW in by_kind else 0  # A window may begin inside a block.
        return stage_layers * self.token_bytes * (length + unaligned + SPARE_TOKENS)

    def _room_for_mixed_layers(self, by_kind: dict[Keeps, list[int]], length: int) -> int:
        """vLLM deals each kind's layers into groups of one size, and grows a block of tokens until it holds a state."""
        counts = [len(indices) for indices in by_kind.values()]
        group_size = max(counts) if max(counts) < 1.5 * min(counts) else min(counts)
        usual_block_bytes = _CPU_BLOCK_TOKENS * max(1, self.token_bytes)
        state_bytes = self.state_bytes if Keeps.A_STATE in by_kind else 0
        block_bytes = usual_block_bytes * max(1, ceil(state_bytes / usual_block_bytes))
        token_blocks = ceil(self.token_bytes * length / block_bytes)
        blocks_of_a_group = {
            Keeps.ALL_TOKENS: token_blocks,
            Keeps.A_WINDOW: token_blocks + 1,
            Keeps.A_STATE: _STATES_OF_A_SEQUENCE,
        }
        groups: list[list[int]] = []
        blocks = 1  # One is kept empty.
        for kind, indices in by_kind.items():
            group_count = ceil(len(indices) / group_size)
            groups += [indices[first::group_count] for first in range(group_count)]
            blocks += group_count * blocks_of_a_group[kind]
        return blocks * block_bytes * self._most_on_one_stage(groups)

    def _layers_that_keep(self, kind: Keeps) -> list[int]:
        return [index for index, layer in enumerate(self.layers) if kind in layer]

    def _most_on_one_stage(self, groups: list[list[int]]) -> int:
        shares = (sum(index in stage for index in group) for group in groups for stage in self._stages())
        return max(shares, default=0)

    def _stages(self) -> list[range]:
        """As vLLM splits the layers: those that are left over go to the stages before the last."""
        even, left_over = divmod(len(self.layers), self.stages)
        stages, start = [], 0
        for stage in range(self.stages):
            stages_after = self.stages - 1 - stage
            size = even + 1 if 1 <= stages_after <= left_over else even
            stages.append(range(start, start + size))
            start += size
        return stages
