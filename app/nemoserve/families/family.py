"""What a model family consists of."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from nemoserve.checkpoint.reward import RewardHead
from nemoserve.checkpoint.training_config import TrainingConfig
from nemoserve.families.rules import Rule
from nemoserve.families.settings.architecture import Architecture, OwnSettings
from nemoserve.families.traits import NEVER, USUAL, AllowedTraits, traits_of
from nemoserve.json_types import JsonObject

ROPE_KEYS = ("rope_theta", "rope_scaling")


@dataclass(frozen=True)
class OwnCode:
    """Code that makes a model one of the family, in ways that no key of its config shows."""

    pattern: str  # A regular expression for the dotted names of that code.
    imply_settings: Callable[[TrainingConfig], None]  # States what the code does, as settings.


@dataclass(frozen=True, kw_only=True)
class Family:
    """One Hugging Face model class: which models it can express, and how such a model is written for it."""

    name: str  # Hugging Face's `model_type`.
    hf_class: str
    is_standard: bool = True  # Whether transformers and vLLM have the class. If not, it is the last resort.
    # A trait that is not listed must be false. Each entry has to hold in both transformers and vLLM.
    allowed_traits: AllowedTraits
    # Further things that the class cannot express, each with whether the model has it.
    limits: Callable[[Architecture], Mapping[str, bool]] = lambda model: {}
    advice: Mapping[str, str] = field(default_factory=dict)  # What a refusal adds if it names one of these traits.
    # The ways in which the converted model falls short, which the user is told.
    notes: Callable[[Architecture], Sequence[str]] = lambda model: ()

    own_settings: tuple[type[OwnSettings], ...] = ()
    own_code: OwnCode | None = None
    # A regular expression for the family's training classes and layer specs that only preset settings.
    presets: str | None = None

    tensor_table: Callable[[Architecture], Sequence[Rule]]
    embedding_name: str = "model.embed_tokens.weight"
    # Whether the Hugging Face class adds 1 to the stored gain of its norms.
    zero_centered_gain: bool = False
    # If vLLM's class cannot tie the output layer to the embedding, a tied model gets a copy.
    can_tie_embeddings: bool = True

    # The keys of `config.json` that the family adds to those that all families share, or puts in their place.
    own_config: Callable[[Architecture], JsonObject]
    omitted_config_keys: tuple[str, ...] = ()

    # Whether prompts start with BOS, where neither the checkpoint nor its tokenizer says.
    adds_bos: bool = False
    # Whether a tokenizer that adds BOS, or does not, shows how the family's models were trained.
    follows_tokenizer_on_bos: bool = True
    # Tokens that the family's tokenizer has, although some of its models have no row for them.
    optional_tokens: tuple[str, ...] = ()
    # The regular expression by which transformers splits this family's texts, whatever `tokenizer.json` says.
    imposed_split_pattern: str | None = None

    def cannot_express(self, model: Architecture) -> list[str]:
        """List the traits of a model that this family cannot express, as a refusal prints them."""
        allowed = {**USUAL, **self.allowed_traits}
        traits = traits_of(model)
        traits |= {trait: False for trait in allowed if trait not in traits}
        faults = [
            f"{trait}: {str(value).lower()}"
            for trait, value in traits.items()
            if value not in allowed.get(trait, NEVER)
        ]
        return faults or [limit for limit, is_hit in self.limits(model).items() if is_hit]

    def with_prompt_habits_of(self, other: "Family") -> "Family":
        return replace(
            self,
            adds_bos=other.adds_bos,
            follows_tokenizer_on_bos=other.follows_tokenizer_on_bos,
            optional_tokens=other.optional_tokens,
        )

    def hf_config(self, model: Architecture) -> JsonObject:
        """Describe a model as `config.json` does, but for the keys that depend on its tokenizer and its dtype."""
        config = {
            "architectures": [self.hf_class],
            "model_type": self.name,
            "num_hidden_layers": len(model.layers),
            "hidden_size": model.hidden_size,
            "intermediate_size": model.mlp.size,
            "num_attention_heads": model.attention.heads,
            "num_key_value_heads": model.attention.kv_groups,
            "head_dim": model.attention.head_size,
            "hidden_act": model.mlp.activation,
            "max_position_embeddings": model.positions.context_length,
            "tie_word_embeddings": model.tied_embeddings and self.can_tie_embeddings,
            # These two are the spellings of transformers 4, which 5 also reads.
            "rope_theta": model.positions.base,
            "rope_scaling": model.positions.scaling,
            **self.own_config(model),
            **(self._reward_config(model.reward) if model.reward else {}),
        }
        return {key: value for key, value in config.items() if key not in self.omitted_config_keys}

    def _reward_config(self, head: RewardHead) -> JsonObject:
        """vLLM makes such a class from the one that generates, by adding a head that reads the last token."""
        labels = ["reward"] if head.scores == 1 else [f"attribute_{number}" for number in range(head.scores)]
        return {
            "architectures": [self.hf_class.replace("ForCausalLM", "ForSequenceClassification")],
            "id2label": {str(number): label for number, label in enumerate(labels)},
            "problem_type": "regression",  # The scores stay raw, with no sigmoid or softmax.
        }
