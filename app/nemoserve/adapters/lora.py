"""A LoRA adapter in Hugging Face's terms, whatever it was read from."""

import math
from contextlib import suppress
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, SupportsFloat, cast

from nemoserve.adapters.base import AdapterBase
from nemoserve.checkpoint.prompts import PromptFormat
from nemoserve.checkpoint.setting_types import number
from nemoserve.checkpoint.weights.tensors import LazyTensor
from nemoserve.errors import UnsupportedError
from nemoserve.json_types import JsonObject

# While it decodes, vLLM works with a copy of this layer's weight, and would leave an adapter out without a word.
_ABSORBED_MODULE = ".kv_b_proj"


class Pair(NamedTuple):
    """The two LoRA matrices of one linear layer. The layer's weight grows by `scale * b @ a`."""

    a: LazyTensor  # Of shape (rank, inputs).
    b: LazyTensor  # Of shape (outputs, rank).


class WeightUpdate(NamedTuple):
    """What an adapter does to one of Megatron's own modules, where no engine can apply it and it has to be merged."""

    pair: Pair
    scale: float
    magnitudes: LazyTensor | None  # With DoRA, the length to which each row of the sum is then scaled.


@dataclass(frozen=True)
class Lora:
    """An adapter whose settings have been read, and whose matrices have been found but not read yet."""

    kind: ClassVar[str] = "LoRA"

    dialect: str  # What trained it: "PEFT", or the dialect of its training config, such as "NeMo 2".
    rank: int
    scale: float
    pairs: dict[str, Pair]  # By the name of the base's module.
    peft_config: JsonObject  # Its adapter_config.json.
    prompt: PromptFormat  # Its template never spells BOS, which the base's tokenizer might not read as a token.
    sources: dict[str, list[str]]  # For each tensor of the source, the modules that it went into.
    dropped: dict[str, str]  # For each tensor of the source that was left out, the reason.
    source_pairs: list[Pair]  # The matrices as the source has them, before any splitting or joining.
    # The modules whose weights were divided when the base was converted, if the adapter was trained before that.
    divisors: dict[str, float] = field(default_factory=dict)
    merge_only: dict[str, WeightUpdate] = field(default_factory=dict)  # By Megatron's name for the module.

    def require_no_merging(self) -> None:
        """Refuse an adapter that cannot be served beside its base."""
        absorbed = [pair for module, pair in self.pairs.items() if module.endswith(_ABSORBED_MODULE)]
        update = next(iter(self.merge_only.values()), None)
        other_remedy = ""
        if update and update.magnitudes:
            feature = "DoRA"
        elif update:
            feature = f"LoRA on experts or their router ({update.pair.a.key})"
            other_remedy = " On a GPU, experts alone take LoRA with `adapt_experts: true`."
        elif absorbed:
            feature = f"LoRA on the up projection of latent attention's keys and values ({absorbed[0].a.key})"
        else:
            return
        raise UnsupportedError(
            f"The adapter uses {feature}, which cannot be served beside its base. Merge it instead: give it as the "
            f"`merge` of a model of its own, or run `nemoserve convert BASE OUT --merge ADAPTER`.{other_remedy}"
        )

    def check_against(self, base: AdapterBase) -> None:
        """Refuse the adapter unless each of its pairs is for a layer that the base has, and fits that layer's shape."""
        if not self.pairs and not self.merge_only:
            raise UnsupportedError("The adapter holds no LoRA weights. Check that it was saved after training.")
        for module, (a, b) in self.pairs.items():
            if module not in base.modules:
                raise UnsupportedError(
                    f"{a.key} lands on {module}, which is not an attention or MLP layer of the base. "
                    "Use the base that it was trained on, or merge it into that base."
                )
            outputs, inputs = base.modules[module]
            if a.shape != (self.rank, inputs) or b.shape != (outputs, self.rank):
                raise UnsupportedError(
                    f"The adapter of {module} has the shapes {list(a.shape)} and {list(b.shape)}, but rank {self.rank} "
                    f"on this base calls for {[self.rank, inputs]} and {[outputs, self.rank]}. "
                    "Use the base that it was trained on."
                )


def read_alpha(value: object) -> float:
    """Check a config's value for LoRA's alpha, which must be a finite number."""
    with suppress(TypeError, ValueError, OverflowError):  # `number` names what else is wrong with it.
        if not math.isfinite(float(cast(SupportsFloat, value))):
            raise UnsupportedError(
                f"The adapter's lora_alpha is {value}. Set it to the number that it was trained with."
            )
    return number(value)


def not_plain_lora(feature: str) -> UnsupportedError:
    """The error for an adapter that uses another method than LoRA, or a variant of it."""
    return UnsupportedError(
        f"The adapter uses {feature}, and only plain LoRA can be served. Merge it into its base where it was trained, "
        "or train it again as plain LoRA."
    )
