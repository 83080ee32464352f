"""What a checkpoint stores, under names that do not depend on its format or on how it was trained."""

import re
from dataclasses import dataclass, field

from nemoserve.checkpoint.weights.tensors import LazyTensor, concatenate
from nemoserve.errors import CheckpointError, UnsupportedError

# Transformer Engine fuses each norm into the linear layer after it; other runs keep them apart.
_ALIASES = (
    (r"self_attention\.linear_qkv\.layer_norm_", "input_layernorm."),
    (r"mlp\.linear_fc1\.layer_norm_", "pre_mlp_layernorm."),
    (r"experts\.local_experts\.", "experts."),
)


@dataclass
class Inventory:
    format: str
    tensors: dict[str, LazyTensor] = field(default_factory=dict)  # One layer and one expert each.
    dropped: dict[str, str] = field(default_factory=dict)  # Key -> why it is not a weight.

    def wants(self, key: str) -> bool:
        """Whether `key` may be a weight. If not, it is noted as dropped and never read."""
        if "language_model.encoder." in key or "language_model.embedding." in key:
            raise pre_mcore_error()
        if reason := reason_to_drop(key):
            self.dropped[key.split("/")[0]] = reason
        return reason is None

    def add(self, name: str, tensor: LazyTensor) -> None:
        name = canonical_name(name)
        for stacked, single in ((r"^(decoder\.layers)\.(?=\D)", r"\1.{}."), (r"\.experts\.experts\.", ".experts.{}.")):
            if re.search(stacked, name) and len(tensor.shape) > 1:
                for index, part in enumerate(tensor.unstack()):
                    self.add(re.sub(stacked, single.format(index), name), part)
                return
        if name in self.tensors:
            raise CheckpointError(
                f"{tensor.key} and {self.tensors[name].key} both hold {name}. Check that all files come from one save."
            )
        self.tensors[name] = tensor
        self._join_gate_and_up(name)

    def _join_gate_and_up(self, name: str) -> None:
        """Megatron's `singleton_local_shards` stores the two halves of a gated layer apart."""
        whole = name[:-2]
        if name.endswith(("_w", "_v")) and f"{whole}_w" in self.tensors and f"{whole}_v" in self.tensors:
            gate, up = self.tensors.pop(f"{whole}_w"), self.tensors.pop(f"{whole}_v")
            self.dropped[up.key] = f"joined to {gate.key}"
            self.add(whole, concatenate([gate, up]))


def canonical_name(key: str) -> str:
    name = re.sub(r"^(?:model\.|module\.)+", "", key)
    for pattern, replacement in _ALIASES:
        name = re.sub(pattern, replacement, name)
    return name


def reason_to_drop(key: str) -> str | None:
    if re.match(r"(chained_\d+\.)?optimizer[._]", key):
        return "optimizer state"
    if "_extra_state" in key:
        return "Transformer Engine's training state"
    if re.match(r"(rng_state|rerun_state_machine)", key):
        return "trainer state"
    if key.endswith("rotary_pos_emb.inv_freq"):
        return "follows from the rotary settings"
    return None


def pre_mcore_error() -> UnsupportedError:
    return UnsupportedError(
        "This checkpoint has the pre-mcore layout (`mcore_gpt` is false or absent), which is not supported. "
        "Convert it to Megatron Core with NeMo first."
    )
