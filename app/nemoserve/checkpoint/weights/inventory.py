"""The tensors of a checkpoint, under names that depend neither on its format nor on how it was trained."""

import re
from dataclasses import dataclass, field

from nemoserve.checkpoint.weights.tensors import LazyTensor, concatenate
from nemoserve.errors import CheckpointError

# A pattern in a stored name, and its canonical spelling.
_ALIASES = (
    # Transformer Engine fuses each norm into the linear layer after it; other runs keep them apart.
    (r"self_attention\.linear_qkv\.layer_norm_", "input_layernorm."),
    (r"mlp\.linear_fc1\.layer_norm_", "pre_mlp_layernorm."),
    (r"experts\.local_experts\.", "experts."),
    (r"experts\.(linear_fc\d\.(?:weight|bias))(\d+)$", r"experts.\2.\1"),  # Transformer Engine's grouped experts.
    (r"^decoder\.final_norm\.", "decoder.final_layernorm."),  # As hybrid models call it.
    (r"mixer\.conv1d_", "mixer.conv1d."),
    # NeMo 1's names from before Megatron Core.
    (r"^encoder\.", "decoder."),
    (r"^word_embeddings\.", "embedding.word_embeddings."),
    (r"\.post_attention_layernorm\.", ".pre_mlp_layernorm."),
    (r"\.query_key_value\.", ".linear_qkv."),
    (r"\.self_attention\.dense\.", ".self_attention.linear_proj."),
    (r"\.dense_h_to_4h\.", ".linear_fc1."),
    (r"\.dense_h_to_4h_2\.", ".linear_up."),
    (r"\.dense_4h_to_h\.", ".linear_fc2."),
)
# Distributed checkpoints stack all layers, and all experts, along a tensor's first axis. Each pair is a pattern in the
# name of such a stack, and what replaces it in the name of one slice, with `{}` for the slice's index.
_STACKED_NAMES = (
    (r"^(decoder\.layers)\.(?=\D)", r"\1.{}."),
    (r"\.experts\.experts\.", ".experts.{}."),
)
# One search spares most names the trial of each alias, which counts where there are thousands of experts.
_ANY_ALIAS = re.compile("|".join(pattern for pattern, _ in _ALIASES))
_WRAPPER_PREFIXES = re.compile(r"^(?:model\.|module\.|language_model\.)+")
_GATE_SUFFIX = "_w"
_UP_SUFFIX = "_v"


@dataclass
class Inventory:
    """All that a checkpoint stores: the weights, and the keys that were left out.

    A *key* is a tensor's name as it is stored. A *name* is the canonical one, which the families' tables use.
    """

    format: str
    tensors: dict[str, LazyTensor] = field(default_factory=dict)  # By name. Each is of one layer, and one expert.
    dropped: dict[str, str] = field(default_factory=dict)  # For each key that was left out, the reason.
    predates_megatron_core: bool = False  # Whether the keys are those of NeMo 1's older GPT.

    def drop_if_training_state(self, key: str) -> bool:
        """If `key` cannot be a weight, note it as dropped and return True. It should then never be read."""
        if "language_model.encoder." in key or "language_model.adapter_layer." in key:
            self.predates_megatron_core = True
        reason = reason_to_drop(key)
        if reason is None:
            return False
        self.dropped[without_shard_suffix(key)] = reason
        return True

    def add(self, key: str, tensor: LazyTensor) -> None:
        """Add a tensor under its canonical name. A stack of layers or experts is added as one tensor for each."""
        name = canonical_name(key)
        for stack_pattern, slice_template in _STACKED_NAMES:
            if re.search(stack_pattern, name) and len(tensor.shape) > 1:
                for index, part in enumerate(tensor.unstack()):
                    self.add(re.sub(stack_pattern, slice_template.format(index), name), part)
                return
        if name in self.tensors:
            raise CheckpointError(
                f"{tensor.key} and {self.tensors[name].key} both hold {name}. Check that all files come from one save."
            )
        self.tensors[name] = tensor
        for suffix in (_GATE_SUFFIX, _UP_SUFFIX):
            if name.endswith(suffix):
                self._join_gate_and_up(name.removesuffix(suffix))

    def _join_gate_and_up(self, name: str) -> None:
        """Megatron's `singleton_local_shards` stores the halves of a gated layer apart. Join them once both are in."""
        gate_name = name + _GATE_SUFFIX
        up_name = name + _UP_SUFFIX
        if gate_name in self.tensors and up_name in self.tensors:
            gate = self.tensors.pop(gate_name)
            up = self.tensors.pop(up_name)
            self.dropped[up.key] = f"joined to {gate.key}"
            self.add(name, concatenate([gate, up]))


def canonical_name(key: str) -> str:
    """Remove the prefixes that training wrappers add to a key, and spell what has several spellings in one way."""
    name = _WRAPPER_PREFIXES.sub("", key)
    if not _ANY_ALIAS.search(name):
        return name
    for pattern, replacement in _ALIASES:
        name = re.sub(pattern, replacement, name)
    return name


def without_shard_suffix(key: str) -> str:
    """Megatron saves what is not a tensor under keys such as `rng_state/shard_0.0_1.1`, one for each shard."""
    return key.split("/")[0]


def reason_to_drop(key: str) -> str | None:
    """Why what is stored under `key` is not needed for inference, or None if it may be a weight."""
    if re.match(r"(chained_\d+\.)?optimizer[._]", key):
        return "optimizer state"
    if "_extra_state" in key:
        return "Transformer Engine's training state"
    if re.match(r"(rng_state|rerun_state_machine)", key):
        return "trainer state"
    if key.endswith("rotary_pos_emb.inv_freq"):
        return "follows from the rotary settings"
    if _WRAPPER_PREFIXES.sub("", key).startswith("mtp."):
        return "a multi-token prediction layer, which does not feed the model's logits"
    return None
