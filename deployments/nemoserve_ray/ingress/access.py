"""Decide who a request comes from, and whether they may use its route. Only digests of the keys are kept."""

import ipaddress
import os
from collections.abc import Mapping

from nemoserve.aliases import is_alias
from nemoserve.config import ADMIN_KEYS, API_KEYS, KEYS_FILE, IngressArgs
from nemoserve.errors import ConfigError
from nemoserve.keys import KeyRights, digest_of_key
from nemoserve_ray.ingress.responses import ApiError
from nemoserve_ray.ingress.teams.caller import ADMIN_FROM_VARIABLE, ANONYMOUS, KEY_FROM_VARIABLE, Caller
from nemoserve_ray.ingress.teams.key_ring import KeyRing

PROBE_PATHS = ("/health", "/ready", "/ping", "/v2/health/live", "/v2/health/ready")  # These never need a key.
_MODELS_PATH = "/v1/models/"  # Whatever changes something below it needs an admin key.

Headers = Mapping[str, str]
"""Those of an HTTP request, or a gRPC call's metadata."""


class Access:
    """With no API keys anyone may run inference, and with no admin keys nobody may change a model.

    A key is looked up by its digest, so the time that this takes says nothing about any key.
    """

    def __init__(self, args: IngressArgs | None = None) -> None:
        self.key_ring = KeyRing()
        self._args = args or IngressArgs()
        self._api_keys = _digests_in(API_KEYS)
        self._admin_keys = _digests_in(ADMIN_KEYS)
        self._callers: dict[str, Caller] = {}  # By name. Each keeps its patterns compiled.

    @property
    def has_api_keys(self) -> bool:
        return bool(self._api_keys) or self.key_ring.rights is not None

    @property
    def keys_error(self) -> str | None:
        """What is wrong with the keys file. Kubernetes always names one, so beside other keys it may be absent."""
        ring = self.key_ring
        is_optional = ring.is_missing and ring.rights is None and (self._api_keys or self._args.allow_anonymous)
        return None if is_optional else ring.error

    def caller(self, headers: Headers) -> Caller | None:
        """Who may use the routes that need an API key, if anyone."""
        digests = _digests_sent(headers)
        if named := self._named_caller(digests):
            return named
        if not self._api_keys.isdisjoint(digests):
            return KEY_FROM_VARIABLE
        return None if self.has_api_keys or self.keys_error else ANONYMOUS

    def require_caller(self, headers: Headers, triton_model: str | None = None) -> Caller:
        """`triton_model` is the model that a Triton request names, since some of those take no key."""
        if caller := self.caller(headers):
            return caller
        if triton_model is not None:
            # An alias may lead anywhere, whatever its name begins with.
            listed_as = triton_model if is_alias(self._args.aliases, triton_model) else triton_model.partition(":")[0]
            if listed_as in self._args.anonymous_triton_models:
                return ANONYMOUS
        raise ApiError(401, "invalid_api_key", "This needs an API key. Send `Authorization: Bearer KEY`.")

    def caller_for_route(self, method: str, path: str, headers: Headers, triton_model: str | None) -> Caller | None:
        """Raise unless an HTTP request has the kind of key that its route needs."""
        if method in ("PUT", "POST", "DELETE") and path.startswith(_MODELS_PATH):
            return self._require_admin(_digests_sent(headers))
        return self.caller(headers) if path in PROBE_PATHS else self.require_caller(headers, triton_model)

    def _require_admin(self, digests: list[str]) -> Caller:
        named = self._named_caller(digests)
        if named and named.rights and named.rights.admin:
            return named
        if not self._admin_keys.isdisjoint(digests):
            return ADMIN_FROM_VARIABLE
        if not self._admin_keys and self.key_ring.rights is None:
            message = f"Adapters and versions cannot be changed over HTTP until {ADMIN_KEYS} or {KEYS_FILE} is set."
            raise ApiError(403, "admin_disabled", message)
        raise ApiError(401, "invalid_api_key", "This needs an admin key. Send `Authorization: Bearer KEY`.")

    def _named_caller(self, digests: list[str]) -> Caller | None:
        rights_by_digest = self.key_ring.rights or {}
        rights: KeyRights | None = next(filter(None, map(rights_by_digest.get, digests)), None)
        if rights is None:
            return None
        caller = self._callers.get(rights.name)
        if caller is None or caller.rights is not rights:
            caller = self._callers[rights.name] = Caller(rights.name, rights, not self._args.share_prefix_cache)
        return caller


def _digests_in(variable: str) -> set[str]:
    keys = (key.strip() for key in os.environb.get(variable.encode(), b"").split(b","))
    return {digest_of_key(key) for key in keys if key}


def _digests_sent(headers: Headers) -> list[str]:
    """Anthropic's clients send `x-api-key`, and some of them both headers."""
    scheme, _, bearer_key = (headers.get("authorization") or "").strip().partition(" ")
    keys = (bearer_key if scheme.lower() == "bearer" else "", headers.get("x-api-key") or "")
    return [digest_of_key(key.strip().encode("latin-1", "replace")) for key in keys if key.strip()]


def warnings_at_start(args: IngressArgs, host: str) -> list[str]:
    """Say what can be used without a key on a service that listens on `host`, by this process's environment.

    Raises if the service would be open without that having been asked for, or has keys that it cannot read.
    """
    access = Access(args)
    if access.key_ring.rights is None and access.keys_error and not access.key_ring.is_missing:
        raise ConfigError(access.keys_error)
    if access.has_api_keys:
        names = ", ".join(args.anonymous_triton_models)
        return [f"warning: Triton's routes of {names} take no key (anonymous_triton_models)."] if names else []
    if is_loopback(host) and access.keys_error:
        raise ConfigError(f"{access.keys_error} Correct the path, or unset the variable.")
    if is_loopback(host):
        return []
    if not args.allow_anonymous:
        raise ConfigError(
            f"The service listens on {host}, and {API_KEYS} is not set on the ingress's node. "
            f"{access.keys_error or f'Neither is {KEYS_FILE}.'} Give it keys, or serve without them by "
            "`allow_anonymous: true` in the ingress's args."
        )
    return [f"warning: anyone who reaches {host} may use every model (allow_anonymous)."]


def problem_at_start(args: IngressArgs, host: str) -> ConfigError | None:
    """For a task on the ingress's node. The error is returned, because Ray would wrap it in a traceback."""
    try:
        warnings_at_start(args, host)
    except ConfigError as error:
        return error
    return None


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:  # It is a name.
        return host == "localhost"
