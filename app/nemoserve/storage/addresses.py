"""Tell a mistyped address of a store, such as `s3:/bucket/x`, from a local path."""

import os
import re

from nemoserve.errors import ConfigError

_SCHEMES = r"s3a?|gs|gcs|az|abfss?|hf|https?"
# A known scheme, followed by `://` or by one of the usual ways to get that wrong.
_LOOKS_LIKE_ADDRESS = re.compile(rf"\s*(?P<scheme>{_SCHEMES})(?::[/\\]*|;?//+)(?P<rest>.*)", re.IGNORECASE | re.DOTALL)


def is_address(location: str) -> bool:
    """Whether the user meant an address, well formed or not. A local file with such a name is a local file."""
    if "://" in location:
        return True
    return _LOOKS_LIKE_ADDRESS.fullmatch(location) is not None and not os.path.exists(location)


def require_well_formed(location: str) -> None:
    """Refuse a mistyped address, and show the right spelling. A local path always passes."""
    match = _LOOKS_LIKE_ADDRESS.fullmatch(location)
    if match is None or not is_address(location):
        return
    well_formed = f"{match['scheme'].lower()}://{match['rest'] or 'BUCKET/PATH'}"
    if location != well_formed:
        raise ConfigError(
            f"The address {location} is malformed. Write {well_formed}, and in Python pass it as text, not as a Path."
        )
