"""Decide who may use which route. Keys come from the ingress's own environment, and only their digests are kept."""

import hashlib
import hmac
import ipaddress
import os
from collections.abc import Collection

from nemoserve.aliases import Aliases, is_alias
from nemoserve.config import ADMIN_KEYS, API_KEYS, IngressArgs
from nemoserve.errors import ConfigError
from nemoserve_ray.ingress.responses import ApiError

PROBE_PATHS = ("/health", "/ready", "/v2/health/live", "/v2/health/ready")  # These never need a key.
_MODELS_PATH = "/v1/models/"  # Whatever changes something below it needs an admin key.


class KeySet:
    """The comma-separated keys in one environment variable. It is false if there are none."""

    def __init__(self, variable: str) -> None:
        value = os.environb.get(variable.encode(), b"")
        keys = [key.strip() for key in value.split(b",")]
        # Digests all have the same length, so the time that a comparison takes says nothing about a key.
        self._digests = [hashlib.sha256(key).digest() for key in keys if key]

    def __bool__(self) -> bool:
        return bool(self._digests)

    def accepts(self, authorization: str | None) -> bool:
        """Whether this `Authorization` header carries one of the keys."""
        scheme, _, key = (authorization or "").strip().partition(" ")
        digest = hashlib.sha256(key.strip().encode("latin-1", "replace")).digest()
        # A list, so that every key is compared whichever one matches.
        matches = [hmac.compare_digest(digest, known) for known in self._digests]
        return any(matches) and scheme.lower() == "bearer"


class Access:
    """The rules for keys. With no API keys anyone may run inference; with no admin keys nobody may change a model."""

    def __init__(self, anonymous_triton_models: Collection[str] = (), aliases: Aliases | None = None) -> None:
        self._aliases = aliases or {}
        self._api_keys = KeySet(API_KEYS)
        self._admin_keys = KeySet(ADMIN_KEYS)
        self._anonymous_triton_models = anonymous_triton_models

    def allows(self, authorization: str | None) -> bool:
        """Whether a request with this `Authorization` header may use the routes that need an API key."""
        return not self._api_keys or self._api_keys.accepts(authorization)

    def require_api_key(self, authorization: str | None, triton_model: str | None = None) -> None:
        """`triton_model` is the model that a Triton request names, since some of those take no key."""
        if triton_model is not None:
            # An alias may lead anywhere, whatever its name begins with.
            listed_as = triton_model if is_alias(self._aliases, triton_model) else triton_model.partition(":")[0]
            if listed_as in self._anonymous_triton_models:
                return
        if not self.allows(authorization):
            raise ApiError(401, "invalid_api_key", "This needs an API key. Send `Authorization: Bearer KEY`.")

    def require_key_for_route(
        self, method: str, path: str, authorization: str | None, triton_model: str | None = None
    ) -> None:
        """Raise unless an HTTP request has the kind of key that its route needs."""
        if method in ("PUT", "POST", "DELETE") and path.startswith(_MODELS_PATH):
            self._require_admin_key(authorization)
        elif path not in PROBE_PATHS:
            self.require_api_key(authorization, triton_model)

    def _require_admin_key(self, authorization: str | None) -> None:
        if not self._admin_keys:
            raise ApiError(
                403, "admin_disabled", f"Adapters and versions cannot be changed over HTTP until {ADMIN_KEYS} is set."
            )
        if not self._admin_keys.accepts(authorization):
            raise ApiError(401, "invalid_api_key", "This needs an admin key. Send `Authorization: Bearer KEY`.")


def warnings_at_start(args: IngressArgs, host: str) -> list[str]:
    """Say what can be used without a key on a service that listens on `host`.

    Raises if the service would be open to a network without that having been asked for.
    """
    if has_api_keys():
        names = ", ".join(args.anonymous_triton_models)
        return [f"warning: Triton's routes of {names} take no key (anonymous_triton_models)."] if names else []
    if is_loopback(host):
        return []
    if not args.allow_anonymous:
        raise missing_keys_error(host)
    return [f"warning: anyone who reaches {host} may use every model (allow_anonymous)."]


def has_api_keys() -> bool:
    """Whether this process's environment holds any API key."""
    return bool(KeySet(API_KEYS))


def missing_keys_error(host: str) -> ConfigError:
    """The error for a service that listens on a network and has no API keys."""
    return ConfigError(
        f"The service listens on {host}, and {API_KEYS} is not set on the ingress's node. Set it there, or serve "
        "without keys by `allow_anonymous: true` in the ingress's args."
    )


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:  # It is a name.
        return host == "localhost"
