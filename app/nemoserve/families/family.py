"""What a model family consists of."""

from collections.abc import Callable
from dataclasses import dataclass

from nemoserve.families.rules import Rule
from nemoserve.families.settings.architecture import Architecture, OwnSettings
from nemoserve.families.traits import NEVER, AllowedTraits, traits_of
from nemoserve.json_types import JsonObject


@dataclass(frozen=True, kw_only=True)
class Family:
    """One Hugging Face model class: which models it can express, and how such a model is written for it."""

    name: str  # Hugging Face's `model_type`.
    hf_class: str
    # A trait that is not listed must be false. Each entry has to hold in both transformers and vLLM.
    allowed_traits: AllowedTraits
    tensor_table: tuple[Rule, ...]
    # The keys of `config.json` that the family adds to those that all families share, or puts in their place.
    own_config: Callable[[Architecture], JsonObject]
    own_settings: tuple[type[OwnSettings], ...] = ()
    # The family's training classes are named after it, as in `LlamaModel`, or after one of these lower-case patterns.
    other_class_names: tuple[str, ...] = ()
    # Whether the Hugging Face class adds 1 to the stored gain of its norms.
    zero_centered_gain: bool = False
    # Whether prompts start with BOS, where neither the checkpoint nor its tokenizer says.
    adds_bos: bool = False
    # Whether a tokenizer that adds BOS, or does not, shows how the family's models were trained.
    follows_tokenizer_on_bos: bool = True
    # The regular expression by which transformers splits this family's texts, whatever `tokenizer.json` says.
    imposed_split_pattern: str | None = None

    def cannot_express(self, model: Architecture) -> list[str]:
        """List the traits of a model that this family cannot express, as a refusal prints them."""
        return [
            f"{trait}: {str(value).lower()}"
            for trait, value in traits_of(model).items()
            if value not in self.allowed_traits.get(trait, NEVER)
        ]

    def hf_config(self, model: Architecture) -> JsonObject:
        """Describe a model as `config.json` does, but for the keys that depend on its tokenizer and its dtype."""
        return {
            "architectures": [self.hf_class],
            "model_type": self.name,
            "num_hidden_layers": model.layers,
            "hidden_size": model.hidden_size,
            "intermediate_size": model.mlp.size,
            "num_attention_heads": model.attention.heads,
            "num_key_value_heads": model.attention.kv_groups,
            "head_dim": model.attention.head_size,
            "hidden_act": model.mlp.activation,
            "max_position_embeddings": model.context_length,
            "tie_word_embeddings": model.tied_embeddings,
            # These two are the spellings of transformers 4, which 5 also reads.
            "rope_theta": model.rope.base,
            "rope_scaling": model.rope.scaling,
            **self.own_config(model),
        }
