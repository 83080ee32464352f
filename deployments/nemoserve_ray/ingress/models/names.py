"""From the name that a client sends to the model that is to answer: a model, `model:adapter`, or an alias."""

import math
import random
from collections.abc import Mapping
from typing import NamedTuple

from nemoserve.aliases import Aliases, is_alias, require_known_targets, shares_of
from nemoserve.errors import ConfigError, did_you_mean
from nemoserve.json_types import JsonObject
from nemoserve_ray.ingress.models.served_model import ServedModel
from nemoserve_ray.ingress.responses import MAX_NAME_SHOWN, ApiError, model_unavailable_error
from nemoserve_ray.ingress.routing.prefixes import opening_of, short_digest
from nemoserve_ray.ingress.teams.caller import ANONYMOUS, Caller

_USER_FIELDS = ("user", "safety_identifier")
_DIGEST_RANGE = 2**64


class Addressee(NamedTuple):
    """Who answers a request, and for whom."""

    model: ServedModel
    adapter: str | None = None
    alias: str | None = None  # The alias that the client named, as the config has it.
    side: str | None = None  # Which of that alias's targets this is.
    caller: Caller = ANONYMOUS
    granted_adapter: str | None = None  # One that the caller may use only because the alias leads to it.

    @property
    def name(self) -> str:
        return self.model.name if self.adapter is None else f"{self.model.name}:{self.adapter}"

    def shows_adapter(self, name: str) -> bool:
        return name == self.granted_adapter or self.caller.may_use(self.model.name, name)


class ModelNames:
    """The names that exist for one caller. `all_models` is live: its owner keeps it up to date."""

    def __init__(
        self, all_models: Mapping[str, ServedModel], aliases: Aliases | None = None, caller: Caller = ANONYMOUS
    ) -> None:
        self.caller = caller
        self._models = all_models
        self._aliases = aliases or {}

    def seen_by(self, caller: Caller) -> "ModelNames":
        return ModelNames(self._models, self._aliases, caller)

    @property
    def models(self) -> dict[str, ServedModel]:
        """The models that the caller may use, or whose adapters they might."""
        return {name: self._models[name] for name in sorted(self._models) if self.caller.knows_of(name)}

    @property
    def aliases(self) -> list[str]:
        return sorted(filter(self._is_usable_alias, self._aliases))

    @property
    def choices(self) -> list[str]:
        return sorted({*filter(self.caller.may_use, self._models), *self.aliases})

    def find(self, name: object, request: JsonObject | None = None) -> Addressee:
        """In a split, the request's `user` or its conversation decides the side, and otherwise chance does."""
        if not isinstance(name, str):
            raise ApiError(400, "model_required", f"The body must name a `model`. {self._listing()}", param="model")
        if not self._is_usable_alias(name):
            model, adapter = self._find_model(name)
            if adapter is None and not self.caller.may_use(name):
                raise self._unknown_model_error(name)
            return Addressee(model, adapter, caller=self.caller)
        target = _choose_side(name, self._shares_of(name), request or {})
        alias = name if name in self._aliases else name.rpartition(":")[0]
        model_name, colon, adapter_name = target.partition(":")
        if model_name not in self._models:
            raise model_unavailable_error(f"The alias {alias!r} leads to a model that is not deployed: {target!r}.")
        side = target if name == alias else target.rpartition(":")[0]
        adapter = adapter_name if colon else None
        return Addressee(self._models[model_name], adapter, alias, side, self.caller, granted_adapter=adapter)

    def find_only(self) -> Addressee:
        """For a route on which `vllm serve` needs no name, since it has only one model."""
        usable = [name for name in self._models if self.caller.may_use(name)]
        return self.find(usable[0] if len(usable) == 1 else None)

    def find_base(self, name: str) -> ServedModel:
        """The model whose adapters or versions a route is about."""
        if name not in self._models and self._is_usable_alias(name) and (shares := self.visible_shares(name)):
            if len(shares) > 1:
                message = f"{name[:MAX_NAME_SHOWN]!r} is a split. Name one of its models: {', '.join(sorted(shares))}."
                raise ApiError(400, "invalid_name", message)
            (name,) = shares
        model, adapter = self._find_model(name)
        if adapter is not None:
            raise ApiError(400, "invalid_name", f"This route is for a base model. Use {model.name!r}.")
        return model

    def visible_shares(self, alias: str) -> dict[str, float]:
        """The targets of an alias that the caller could also name themselves."""
        return {target: share for target, share in self._shares_of(alias).items() if self._may_use_target(target)}

    def models_behind(self, alias: str) -> list[ServedModel]:
        names = {target.partition(":")[0] for target in self._shares_of(alias)}
        return [self._models[name] for name in sorted(names) if name in self._models]

    def problem_of(self, alias: str) -> str | None:
        try:
            require_known_targets(self._aliases, alias, dict.fromkeys(self._models))
        except ConfigError as error:
            return str(error) if self.caller.sees_everything else "It leads to no model."
        return None

    def _is_usable_alias(self, name: str) -> bool:
        """It is for a caller whose key lists it, or who may use all that it sends traffic to."""
        if not is_alias(self._aliases, name):
            return False
        if self.caller.sees_everything or (name in self._aliases and self.caller.lists(name)):
            return True
        try:
            return all(self._may_use_target(target) for target, share in self._shares_of(name).items() if share)
        except ApiError:
            return False

    def _may_use_target(self, target: str) -> bool:
        model, colon, adapter = target.partition(":")
        return self.caller.may_use(model, adapter if colon else None)

    def _shares_of(self, alias: str) -> dict[str, float]:
        try:
            return shares_of(self._aliases, alias, self._models)
        except ConfigError as error:
            raise model_unavailable_error(str(error)) from None

    def _find_model(self, name: str) -> tuple[ServedModel, str | None]:
        base_name, colon, adapter_name = name.partition(":")
        if base_name not in self._models or not self.caller.knows_of(base_name):
            raise self._unknown_model_error(name)
        return self._models[base_name], adapter_name if colon else None

    def _unknown_model_error(self, name: str) -> ApiError:
        shown = name[:MAX_NAME_SHOWN]
        message = f"The model {shown!r} does not exist. {self._listing()}{did_you_mean(shown, self.choices)}"
        return ApiError(404, "model_not_found", message, param="model")

    def _listing(self) -> str:
        return f"The models are: {', '.join(self.choices) or 'none'}."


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
