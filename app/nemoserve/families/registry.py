"""The list of model families. Every module of `nemoserve.families` that defines a `FAMILY` is on it."""

import pkgutil
from importlib import import_module
from pathlib import Path

from nemoserve.errors import ConfigError, did_you_mean
from nemoserve.families.family import Family

_NOT_FAMILIES = ("registry", "detection")  # They import this module.


def _find_families() -> dict[str, Family]:
    names = [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)])]
    modules = [import_module(f"{__package__}.{name}") for name in sorted(names) if name not in _NOT_FAMILIES]
    return {module.FAMILY.name: module.FAMILY for module in modules if hasattr(module, "FAMILY")}


FAMILIES = _find_families()
OWN_SETTINGS = tuple(dict.fromkeys(record for family in FAMILIES.values() for record in family.own_settings))


def named_family(model_type: str) -> Family:
    """Find the family that the user named."""
    if model_type.lower() not in FAMILIES:
        raise ConfigError(
            f"The model type {model_type!r} is not one of {', '.join(FAMILIES)}.{did_you_mean(model_type, FAMILIES)}"
        )
    return FAMILIES[model_type.lower()]
