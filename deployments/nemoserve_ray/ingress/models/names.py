"""From the name that a client sends to the model that is to answer: a model, `model:adapter`, or an alias."""

import math
import random
from collections.abc import Mapping
from typing import NamedTuple

from nemoserve.aliases import Aliases, is_alias, shares_of
from nemoserve.errors import ConfigError, did_you_mean
from nemoserve.json_types import JsonObject
from nemoserve_ray.ingress.models.served_model import ServedModel
from nemoserve_ray.ingress.responses import MAX_NAME_SHOWN, ApiError, model_unavailable_error
from nemoserve_ray.ingress.routing.prefixes import opening_of, short_digest

_USER_FIELDS = ("user", "safety_identifier")
_DIGEST_RANGE = 2**64


class Addressee(NamedTuple):
    """Who answers a request."""

    model: ServedModel
    adapter: str | None = None
    alias: str | None = None  # The alias that the client named, as the config has it.
    side: str | None = None  # Which of that alias's targets this is.

    @property
    def name(self) -> str:
        return self.model.name if self.adapter is None else f"{self.model.name}:{self.adapter}"


class ModelNames:
    """`models` is live: its owner keeps it up to date."""

    def __init__(self, models: Mapping[str, ServedModel], aliases: Aliases | None = None) -> None:
        self.models = models
        self.aliases = aliases or {}

    def find(self, name: object, request: JsonObject | None = None) -> Addressee:
        """In a split, the request's `user` or its conversation decides the side, and otherwise chance does."""
        if not isinstance(name, str):
            raise ApiError(400, "model_required", f"The body must name a `model`. {self._choices()}", param="model")
        if not is_alias(self.aliases, name):
            return self._find_model(name)
        target = _choose_side(name, self.shares_of(name), request or {})
        alias = name if name in self.aliases else name.rpartition(":")[0]
        if target.partition(":")[0] not in self.models:
            raise model_unavailable_error(f"The alias {alias!r} leads to a model that is not deployed: {target!r}.")
        side = target if name == alias else target.rpartition(":")[0]
        return self._find_model(target)._replace(alias=alias, side=side)

    def find_base(self, name: str) -> ServedModel:
        """The model whose adapters or versions a route is about."""
        if is_alias(self.aliases, name) and name not in self.models and len(shares := self.shares_of(name)) > 1:
            message = f"{name[:MAX_NAME_SHOWN]!r} is a split. Name one of its models: {', '.join(sorted(shares))}."
            raise ApiError(400, "invalid_name", message)
        addressee = self._find_model(name) if name in self.models else self.find(name)
        if addressee.adapter is not None:
            raise ApiError(400, "invalid_name", f"This route is for a base model. Use {addressee.model.name!r}.")
        return addressee.model

    def shares_of(self, alias: str) -> dict[str, float]:
        try:
            return shares_of(self.aliases, alias, self.models)
        except ConfigError as error:
            raise model_unavailable_error(str(error)) from None

    def _find_model(self, name: str) -> Addressee:
        base_name, colon, adapter_name = name.partition(":")
        if base_name not in self.models:
            shown = name[:MAX_NAME_SHOWN]
            hint = did_you_mean(shown, [*self.models, *self.aliases])
            raise ApiError(
                404, "model_not_found", f"The model {shown!r} does not exist. {self._choices()}{hint}", param="model"
            )
        return Addressee(self.models[base_name], adapter_name if colon else None)

    def _choices(self) -> str:
        return f"The models are: {', '.join(sorted({*self.models, *self.aliases})) or 'none'}."


def _choose_side(alias: str, shares: Mapping[str, float], request: JsonObject) -> str:
    """A weighted rendezvous hash: every ingress chooses alike, and a change of weights moves as few users as it can."""
    sides = sorted(side for side, share in shares.items() if share)
    if len(sides) == 1:
        return sides[0]
    who = _user_of(request) or opening_of(request) or random.random()

    def distance(side: str) -> float:
        uniform = (int(short_digest([alias, side, who]), 16) + 0.5) / _DIGEST_RANGE
        return -math.log(uniform) / shares[side]

    return min(sides, key=distance)


def _user_of(request: JsonObject) -> object:
    metadata = request.get("metadata")
    anthropics_user = metadata.get("user_id") if isinstance(metadata, dict) else None
    return next(filter(None, map(request.get, _USER_FIELDS)), anthropics_user)
