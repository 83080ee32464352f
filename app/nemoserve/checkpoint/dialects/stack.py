"""What the module of a training stack has to say about the configs that the stack writes."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, NamedTuple

from nemoserve.checkpoint.known_settings import megatron_core
from nemoserve.checkpoint.known_settings.lists import KnownSettings
from nemoserve.checkpoint.setting_types import flag, text
from nemoserve.json_types import JsonObject

if TYPE_CHECKING:
    from nemoserve.checkpoint.training_config import TrainingConfig

_READ_FOR_THE_TOKENIZER = {"the tokenizer and the prompt format, which are converted separately": "add_bos data"}
MEGATRON_CORE_SETTINGS = KnownSettings().extended(
    megatron_core.HARMLESS | _READ_FOR_THE_TOKENIZER, megatron_core.NEUTRAL
)
# NeMo 1 has keys for these. The other stacks have none, or only in some classes, but an override can always set them.
NEMO_1_ONLY: Mapping[str, tuple[str, ...]] = MappingProxyType(
    dict.fromkeys(
        (
            *("apply_embedding_scaling", "openai_gelu"),
            *("scale_factor", "low_freq_factor", "high_freq_factor", "old_context_len"),
        ),
        (),
    )
)
_LLAMA_3_1_KEYS = MappingProxyType(
    {
        "rope_scaling_factor": ("scale_factor", "rope_scaling_factor"),
        **{key: (key,) for key in ("scale_factor", "low_freq_factor", "high_freq_factor", "old_context_len")},
    }
)


class ModelSection(NamedTuple):
    """The part of a training config that describes the model."""

    settings: JsonObject
    model_class: object  # The dotted name of the class that was trained, if the config is sound.
    # Sections that stand beside the model's own, such as the tokenizer's. They are read as if they were inside it.
    outer_sections: Mapping[str, object] = MappingProxyType({})
    # The keys that this model's class has for a setting, where they are not the stack's.
    class_keys: Mapping[str, tuple[str, ...]] = MappingProxyType({})


class TrainingStack(ABC):
    """How one training stack writes its config. A stack overrides only what it does differently from the usual."""

    # As `inspect` and the manifest show it.
    name: str
    # The keys under which the stack records a setting, the preferred one first. A dot leads into a nested section.
    # Settings go by Megatron Core's names where it has one, and a setting that is not listed is its own key.
    keys: Mapping[str, tuple[str, ...]]
    known_settings: KnownSettings
    # The keys that name the code which builds the model, apart from the model's own class.
    code_keys: tuple[str, ...] = ()
    # Whether each family has a model class of its own, which may change the model without any key saying so.
    has_a_class_per_family = True
    # Whether a config may hold any key at all, and the stack passes over those that it does not know.
    is_free_form = False
    # A section whose entries the stack lays over Megatron Core's config. Each of them counts as a key.
    core_section: str | None = None
    # What an absent `bias_activation_fusion` means.
    fuses_activation_by_default = False
    # Whether the tensors have the names from before NeMo built its models on Megatron Core.
    predates_megatron_core = False

    @abstractmethod
    def find_model(self, document: JsonObject) -> ModelSection | None:
        """Return the model's section of a config, or None if this stack did not write the config."""

    def keys_for(self, setting: str) -> tuple[str, ...]:
        """List the keys under which the stack records a setting. There are none if it does not have the setting."""
        return self.keys.get(setting, (setting,))

    def imply_settings(self, config: "TrainingConfig") -> None:
        """Work out those of Megatron Core's settings that the stack derives from keys of its own."""
        return

    def refuse_other_models(self, config: "TrainingConfig") -> None:
        """Refuse the kinds of model that only this stack trains, and that cannot be converted."""
        return

    def is_gated(self, config: "TrainingConfig", activation: str) -> bool:
        """Say whether the MLP, whose activation has the given name, is a gated one such as SwiGLU."""
        return config.get(flag, "gated_linear_unit", default=False)

    def scales_rope_as_llama3(self, config: "TrainingConfig") -> bool:
        """Say whether the rotary frequencies were rescaled as in Llama 3.1."""
        # The classes that apply this scaling have no switch for it, but they alone record `scale_factor`.
        if config.peek("scale_factor").value is not None:
            config.pass_over("rope_scaling", because="the model's class always scales")
            return True
        return config.get(flag, "rope_scaling", default=False)

    def adapter_scheme(self, config: "TrainingConfig") -> str:
        """Name the kind of adapter that was trained, such as "LoRA". For a whole model it is "none"."""
        adapter_class = config.get(text, "model_transform", "peft", default="none")
        return adapter_class.rsplit(".", 1)[-1]

    def interleaves_qkv_adapters(self, config: "TrainingConfig") -> bool:
        """Say whether the outputs of separate adapters for Q, K and V reach the rows that they are named after."""
        return True


def sections_of(document: JsonObject, *names: str) -> JsonObject:
    return {name: document.get(name) for name in names}


def keys_of_class(config_class: object) -> Mapping[str, tuple[str, ...]]:
    """Of NVIDIA's classes, only those built on Llama 3.1 have keys of their own for RoPE scaling."""
    name = config_class if isinstance(config_class, str) else ""
    is_nvidias = name.startswith(("nemo.", "megatron."))
    return {} if is_nvidias and not re.search(r"\.Llama(3[123]|NemotronHeterogeneous)\w*$", name) else _LLAMA_3_1_KEYS
