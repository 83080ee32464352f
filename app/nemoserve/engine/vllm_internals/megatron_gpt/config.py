"""The class by which transformers, and so vLLM, reads the model's `config.json`."""

from transformers import PreTrainedConfig

from nemoserve.errors import UnsupportedError
from nemoserve.families.megatron_gpt.config import FORMAT_VERSION, MODEL_TYPE, MegatronConfig
from nemoserve.json_types import JsonObject


class MegatronGPTConfig(PreTrainedConfig):  # type: ignore[no-untyped-call]
    """The usual keys have their usual meaning. All others are under `megatron`."""

    model_type = MODEL_TYPE

    # If these two are declared, transformers fills the second from `rope_theta` and `rope_scaling`.
    max_position_embeddings: int = 0
    rope_parameters: JsonObject | None = None

    @property
    def settings(self) -> MegatronConfig:
        settings: MegatronConfig = self.megatron
        if settings["format_version"] != FORMAT_VERSION:
            raise UnsupportedError(
                f"The model's config has the format version {settings['format_version']}, and this release reads "
                f"{FORMAT_VERSION}. Upgrade nemoserve."
            )
        return settings
