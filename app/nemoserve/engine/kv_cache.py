"""The bytes of KV cache that one sequence takes on a worker."""

from dataclasses import dataclass
from math import ceil

from nemoserve.engine.layer_memory import Keeps

_CPU_BLOCK_TOKENS = 128
SPARE_TOKENS = 2 * _CPU_BLOCK_TOKENS  # A last block that is partly filled, and one that vLLM keeps empty.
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
        return max(sum(sizes[kind] for layer in stage for kind in layer) for stage in self._by_stage())

    def room_to_start(self, length: int) -> int:
        """No less than vLLM asks for before it starts on a CPU.

        A window counts as the whole sequence, since a step of the engine may be as long as that.
        """
        counts = {kind: count for kind in _KINDS if (count := sum(kind in layer for layer in self.layers))}
        if len(counts) > 1:
            return self._room_for_mixed_layers(counts, length)
        stage_layers = ceil(sum(counts.values()) / self.stages)
        if Keeps.A_STATE in counts:
            return stage_layers * 3 * self.state_bytes  # Two states for the sequence, and the block that is kept empty.
        unaligned = _CPU_BLOCK_TOKENS if Keeps.A_WINDOW in counts else 0  # A window may begin inside a block.
        return stage_layers * self.token_bytes * (length + unaligned + SPARE_TOKENS)

    def _room_for_mixed_layers(self, counts: dict[Keeps, int], length: int) -> int:
        """vLLM pads the layers into groups of one size, and grows a block of tokens until it holds a state.

        The stages are not told apart, since one of them may hold all the layers of a group.
        """
        fewest, most = min(counts.values()), max(counts.values())
        group_layers = most if most < 1.5 * fewest else fewest
        usual_block_bytes = _CPU_BLOCK_TOKENS * max(1, self.token_bytes)
        block_bytes = usual_block_bytes * max(1, ceil(self.state_bytes / usual_block_bytes))
        token_blocks = ceil(self.token_bytes * length / block_bytes)
        group_blocks = {Keeps.ALL_TOKENS: token_blocks, Keeps.A_WINDOW: token_blocks + 1, Keeps.A_STATE: 2}
        blocks = sum(ceil(count / group_layers) * group_blocks[kind] for kind, count in counts.items())
        return (blocks + 1) * group_layers * block_bytes  # One block is kept empty.

    def _by_stage(self) -> list[tuple[Keeps, ...]]:
        """As vLLM splits them: the layers that are left over go to the stages before the last."""
        even, left_over = divmod(len(self.layers), self.stages)
        stages, start = [], 0
        for stage in range(self.stages):
            stages_after = self.stages - 1 - stage
            size = even + 1 if 1 <= stages_after <= left_over else even
            stages.append(self.layers[start : start + size])
            start += size
        return stages
