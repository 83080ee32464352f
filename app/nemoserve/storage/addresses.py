"""Tell a mistyped address of a store from a local path."""

import os
import re

from nemoserve.errors import ConfigError

_SCHEME = r"s3a?|gs|gcs|az|abfss?|hf|https?"
_MEANT_AS_ADDRESS = re.compile(rf"\s*({_SCHEME})(?::[/\\]*|;?//+)(.*)", re.IGNORECASE | re.DOTALL)


def is_address(location: str) -> bool:
    """Whether it is meant as one, be it well formed or not."""
    return "://" in location or (bool(_MEANT_AS_ADDRESS.fullmatch(location)) and not os.path.exists(location))


def require_well_formed(location: str) -> None:
    if not (match := _MEANT_AS_ADDRESS.fullmatch(location)) or not is_address(location):
        return
    right = f"{match[1].lower()}://{match[2] or 'BUCKET/PATH'}"
    if location != right:
        raise ConfigError(
            f"The address {location} is malformed. Write {right}, and in Python pass it as text, not as a Path."
        )
