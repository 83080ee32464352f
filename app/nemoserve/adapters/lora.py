"""A LoRA adapter in Hugging Face's terms, whatever it was read from."""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from nemoserve.adapters.base import AdapterBase
from nemoserve.checkpoint.prompts import PromptFormat
from nemoserve.checkpoint.training_config import number
from nemoserve.checkpoint.weights.tensors import LazyTensor
from nemoserve.errors import UnsupportedError


class Pair(NamedTuple):
    """The module's weight grows by `scale * b @ a`."""

    a: LazyTensor
    b: LazyTensor


@dataclass(frozen=True)
class Lora:
    kind: str
    rank: int
    scale: float
    pairs: dict[str, Pair]  # By the name of the base's module.
    peft_config: dict[str, Any]
    prompt: PromptFormat  # Its template never spells BOS, which the base's tokenizer might not read as a token.
    sources: dict[str, list[str]]  # Source key -> the modules that it went into.
    dropped: dict[str, str]
    stored: list[Pair]  # As the source has them, before any splitting or joining.

    def check_against(self, base: AdapterBase) -> None:
        if not self.pairs:
            raise UnsupportedError("The adapter holds no LoRA weights. Check that it was saved after training.")
        for module, (a, b) in self.pairs.items():
            if module not in base.modules:
                raise UnsupportedError(
                    f"{a.key} lands on {module}, which is not an attention or MLP layer of the base. "
                    "Use the base that it was trained on, or merge it into that base."
                )
            rows, columns = base.modules[module]
            if (a.shape, b.shape) != ((self.rank, columns), (rows, self.rank)):
                raise UnsupportedError(
                    f"The adapter of {module} has the shapes {list(a.shape)} and {list(b.shape)}, but rank {self.rank} "
                    f"on this base calls for {[self.rank, columns]} and {[rows, self.rank]}. "
                    "Use the base that it was trained on."
                )


def read_alpha(value: Any) -> float:
    with suppress(TypeError, ValueError, OverflowError):  # `number` names what else is wrong with it.
        if not math.isfinite(float(value)):
            raise UnsupportedError(
                f"The adapter's lora_alpha is {value}. Set it to the number that it was trained with."
            )
    return number(value)


def not_plain_lora(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"The adapter uses {what}, and only plain LoRA can be served. Merge it into its base where it was trained, "
        "or train it again as plain LoRA."
    )
