"""What the module of a training stack has to say about the configs that the stack writes."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from nemoserve.checkpoint.setting_types import flag, text
from nemoserve.json_types import JsonObject

if TYPE_CHECKING:
    from nemoserve.checkpoint.training_config import TrainingConfig


class ModelSection(NamedTuple):
    """The part of a training config that describes the model."""

    settings: JsonObject
    model_class: object  # The dotted name of the class that was trained, if the config is sound.


class TrainingStack(ABC):
    """How one training stack writes its config. A stack overrides only what it does differently from the usual."""

    # As `inspect` and the manifest show it.
    name: str
    # The keys under which the stack records a setting, the preferred one first. A dot leads into a nested section.
    # Settings go by Megatron Core's names where it has one, and a setting that is not listed is its own key.
    keys: Mapping[str, tuple[str, ...]]
    # Sections that stand beside the model's own at the top of the config, and are read as if they were inside it.
    outer_sections: tuple[str, ...] = ()
    # Whether each family has a model class of its own, which may change the model without any key saying so.
    has_a_class_per_family = True
    # What an absent `bias_activation_fusion` means.
    fuses_activation_by_default = False
    # Whether the outputs of separate LoRA adapters for Q, K and V reach the rows that they are named after.
    interleaves_qkv_adapters = True

    @abstractmethod
    def find_model(self, document: JsonObject) -> ModelSection | None:
        """Return the model's section of a config, or None if this stack did not write the config."""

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
            return True
        return config.get(flag, "rope_scaling", default=False)

    def adapter_scheme(self, config: "TrainingConfig") -> str:
        """Name the kind of adapter that was trained, such as "LoRA". For a whole model it is "none"."""
        adapter_class = config.get(text, "model_transform", "peft", default="none")
        return adapter_class.rsplit(".", 1)[-1]
