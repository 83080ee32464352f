"""Further names for models. An alias has one target, or splits its traffic among several by weight.

A target is a model, a `model:adapter`, or another alias. What a client sends is looked up as an alias first. A target
is looked up as a model first, so that an alias may take over the name of one of its own targets.
"""

import math
from collections.abc import Collection, Mapping

from nemoserve.errors import ConfigError, did_you_mean

Aliases = Mapping[str, Mapping[str, float]]

_MAX_DEPTH = 32


def read_aliases(written: Mapping[object, object]) -> dict[str, dict[str, float]]:
    """Give each alias of a config a mapping of targets. Raises ValueError, as pydantic wants."""
    aliases = {}
    for alias, targets in written.items():
        weights = targets if isinstance(targets, dict) else {_name(targets): 1}
        if not all(type(weight) in (int, float) and 0 <= weight < math.inf for weight in weights.values()):
            raise ValueError(f"the weights of {alias!r} must be numbers, from 0 up")
        if not any(weights.values()):
            raise ValueError(f"{alias!r} needs a target whose weight is above 0")
        aliases[_name(alias)] = {_name(target): float(weight) for target, weight in weights.items()}
    return aliases


def _name(written: object) -> str:
    """YAML reads a name such as `7` as a number. It would also read `1.10` as 1.1, so that one needs quotes."""
    if type(written) not in (str, int) or written == "":
        raise ValueError(f"{written!r} is not a name; write an alias or a target as text, in quotes if need be")
    return str(written)


def is_alias(aliases: Aliases, name: str) -> bool:
    """`alias:adapter` counts too."""
    return name in aliases or name.rpartition(":")[0] in aliases


def shares_of(aliases: Aliases, name: str, models: Collection[str]) -> dict[str, float]:
    """The models and adapters that an alias leads to, each with its share of the traffic. The shares add up to 1."""
    return _shares_of(aliases, name, models, path=())


def _shares_of(aliases: Aliases, name: str, models: Collection[str], path: tuple[str, ...]) -> dict[str, float]:
    alias, adapter = (name, "") if name in aliases else name.rsplit(":", 1)
    if alias in path:
        raise ConfigError(f"The aliases go round in a cycle: {' -> '.join([*path, alias])}. Point one at a model.")
    if len(path) > _MAX_DEPTH:
        raise ConfigError(f"The alias {path[0]!r} goes through over {_MAX_DEPTH} others. Point it at a model.")
    total_weight = sum(aliases[alias].values())
    shares: dict[str, float] = {}
    for target, weight in aliases[alias].items():
        leads_further = target.partition(":")[0] not in models and is_alias(aliases, target)
        inner_shares = _shares_of(aliases, target, models, (*path, alias)) if leads_further else {target: 1.0}
        for inner_target, share in inner_shares.items():
            final_target = f"{inner_target}:{adapter}" if name != alias else inner_target
            shares[final_target] = shares.get(final_target, 0) + share * weight / total_weight
    return shares


def require_known_targets(
    aliases: Aliases, alias: str, adapters_by_model: Mapping[str, Collection[str] | None]
) -> None:
    """A model's adapters are None if any may come, as they do with an `adapter_dir`."""
    for target in shares_of(aliases, alias, adapters_by_model):
        model, colon, adapter = target.partition(":")
        if model not in adapters_by_model:
            hint = did_you_mean(model, [*adapters_by_model, *aliases.keys() - {alias}])
            raise ConfigError(f"{alias!r} leads to {target!r}, which is neither a model nor an alias.{hint}")
        adapters = adapters_by_model[model]
        if colon and adapters is not None and adapter not in adapters:
            hint = did_you_mean(adapter, adapters)
            raise ConfigError(f"{alias!r} leads to {target!r}, but {model!r} has no such adapter.{hint}")
