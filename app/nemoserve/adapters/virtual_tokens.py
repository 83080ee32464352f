"""An adapter that changes no weight: trained embeddings that stand before every prompt, as p-tuning makes them."""

from dataclasses import dataclass, field
from typing import ClassVar

from nemoserve.adapters.base import AdapterBase
from nemoserve.checkpoint.prompts import PromptFormat
from nemoserve.checkpoint.weights.tensors import LazyTensor
from nemoserve.errors import UnsupportedError
from nemoserve.json_types import JsonObject

# PEFT saves both of these methods as one finished table.
PEFT_TYPES = ("PROMPT_TUNING", "P_TUNING")
TABLE_NAME = "prompt_embeddings"
INCLUDES_POSITIONS = "nemoserve_includes_positions"  # A key of adapter_config.json that PEFT does not have.


@dataclass(frozen=True)
class VirtualTokens:
    """The embeddings have been found, but not read or computed yet."""

    kind: ClassVar[str] = "p-tuning"
    rank: ClassVar[int] = 0  # It takes none of the room that the engine keeps for LoRA.

    dialect: str
    table: LazyTensor  # A row for each virtual token.
    includes_positions: bool  # Whether the base's learned positions are not to be added to the rows.
    prompt: PromptFormat
    sources: dict[str, list[str]]
    dropped: dict[str, str] = field(default_factory=dict)

    @property
    def peft_config(self) -> JsonObject:
        count, size = self.table.shape
        config = {"peft_type": PEFT_TYPES[0], "task_type": "CAUSAL_LM", "num_virtual_tokens": count, "token_dim": size}
        return config | ({INCLUDES_POSITIONS: True} if self.includes_positions else {})

    def check_against(self, base: AdapterBase) -> None:
        shape = self.table.shape
        hidden_size = base.config.get("hidden_size") or base.config.get("n_embd")
        if len(shape) != 2 or not shape[0] or shape[1] != hidden_size:
            raise UnsupportedError(
                f"The adapter's virtual tokens have the shape {list(shape)}, but the base's hidden size is "
                f"{hidden_size}. Use the base that it was trained on."
            )
        context_length = base.config.get("max_position_embeddings") or base.config.get("n_positions")
        if context_length and shape[0] >= context_length:
            raise UnsupportedError(
                f"The adapter's {shape[0]} virtual tokens leave no room in the base's context of {context_length}. "
                "Use the base that it was trained on."
            )
