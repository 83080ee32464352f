"""The image processor of a model with a vision tower. Training does not save it, so the user has to name it."""

import json
import posixpath
from collections.abc import Mapping

from nemoserve.checkpoint.tokenizers.pipeline import Tokenizer
from nemoserve.checkpoint.training_config import MAX_CONFIG_BYTES, TrainingConfig
from nemoserve.errors import ConfigError
from nemoserve.json_types import JsonObject
from nemoserve.storage import hub
from nemoserve.storage.damage import reporting_damage
from nemoserve.storage.locations import store_of

_IMAGE_FILE = "preprocessor_config.json"
_FILES = (_IMAGE_FILE, "video_preprocessor_config.json")
# For each size that both sides state, its key in the processor's file and in the model's `vision_config`.
_SHARED_SIZES = {
    "patch_size": "patch_size",
    "temporal_patch_size": "temporal_patch_size",
    "merge_size": "spatial_merge_size",
}
_TEXT_ONLY_NOTE = (
    "Training saves no image processor, so the model will take text only. To give it images, name the folder or Hub id "
    "of the model that it was trained from by `--image-processor` (in the serve config, `image_processor`)."
)


def read_image_processor(location: str) -> dict[str, str]:
    """Read the processor's files from a folder or a Hub repository, or from its one file."""
    if hub_path := hub.parse_hub_path(location):
        location = str(hub.fetch(hub_path, lambda names: [name for name in names if name in _FILES]))
    store, path = store_of(location)
    single_file = store.file(path)
    files = (
        {_IMAGE_FILE: single_file} if single_file else {name: store.file(posixpath.join(path, name)) for name in _FILES}
    )
    if files[_IMAGE_FILE] is None:
        raise ConfigError(f"{location} has no {_IMAGE_FILE}. Name the model that this one was trained from.")
    texts = {}
    for name, file in files.items():
        if file is not None:
            with reporting_damage(file.name):
                texts[name] = json.dumps(dict(json.loads(file.text(MAX_CONFIG_BYTES))), indent=2) + "\n"
    return texts


def choose_image_files(
    hf_config: JsonObject, tokenizer: Tokenizer, processor: Mapping[str, str] | None, config: TrainingConfig
) -> dict[str, bytes] | None:
    """Return the processor's files, if it suits the model. Return None if the model has no vision tower."""
    if "vision_config" not in hf_config:
        if processor:
            raise ConfigError("The model takes no images, so it has no use for an image processor. Leave it out.")
        return None
    if not processor:
        config.note(_TEXT_ONLY_NOTE)
        return {}
    settings = json.loads(processor[_IMAGE_FILE])
    for processor_key, model_key in _SHARED_SIZES.items():
        if settings.get(processor_key) != hf_config["vision_config"][model_key]:
            raise ConfigError(
                f"The image processor has {processor_key}={settings.get(processor_key)!r}, but the model calls for "
                f"{hf_config['vision_config'][model_key]}. Name the processor that it was trained with."
            )
    if missing := [key for key in ("image_mean", "image_std") if key not in settings]:
        # transformers would take its defaults for them, and vLLM would leave the pixels as they are.
        raise ConfigError(f"The image processor does not state {' or '.join(missing)}. Name the original one.")
    if hf_config["image_token_id"] >= tokenizer.size:
        raise ConfigError(
            f"The tokenizer has no token {hf_config['image_token_id']}, which stands for an image. "
            "Give the one that the model was trained with by `--tokenizer`."
        )
    return {name: text.encode() for name, text in processor.items()}
