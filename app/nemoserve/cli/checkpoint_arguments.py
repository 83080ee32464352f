"""Read the arguments of the commands that take a checkpoint: the checkpoint itself, and how to convert it."""

import os
import re
from argparse import Namespace
from pathlib import Path
from typing import TypedDict

from nemoserve.errors import ConfigError
from nemoserve.json_types import JsonObject

_CONFIG_SUFFIXES = (".yaml", ".yml", ".json")
_APPLICATIONS_KEY = re.compile(rb"""\bapplications["']?\s*:""")


class ConversionFlags(TypedDict):
    """The flags that say how to convert a checkpoint, named as `convert` and a model's `args` name them."""

    dtype: str | None
    model_type: str | None
    tokenizer: str | None
    training_config: str | None
    overrides: JsonObject
    harmless_settings: list[str]
    image_processor: str | None


def conversion_flags(arguments: Namespace) -> ConversionFlags:
    return ConversionFlags(
        dtype=arguments.dtype,
        model_type=arguments.model_type,
        tokenizer=arguments.tokenizer,
        training_config=arguments.training_config,
        overrides=dict(arguments.overrides),
        harmless_settings=arguments.harmless,
        image_processor=arguments.image_processor,
    )


def is_serve_config(location: str) -> bool:
    """Tell a serve config by its content, since a checkpoint may be named by its own YAML file too."""
    is_readable_file = os.path.isfile(location) and os.access(location, os.R_OK)
    if not is_readable_file or not location.lower().endswith(_CONFIG_SUFFIXES):
        return False
    return bool(_APPLICATIONS_KEY.search(Path(location).read_bytes()))


def refuse_serve_config(checkpoint: str) -> None:
    """Point to the right command if a serve config was given in place of a checkpoint."""
    if is_serve_config(checkpoint):
        raise ConfigError(
            f"{checkpoint} is a serve config, and this command takes a checkpoint. Give one of the checkpoints that "
            f"it names, or run `nemoserve check {checkpoint}` or `nemoserve serve {checkpoint}`."
        )
