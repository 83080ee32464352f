"""Who may ask. Keys come from the ingress's own environment, and only their digests are kept."""

import hashlib
import hmac
import ipaddress
import os
import re
from collections.abc import Collection
from contextlib import suppress

from nemoserve.config import ADMIN_KEYS, API_KEYS, IngressArgs
from nemoserve.errors import ConfigError
from nemoserve_ray.ingress.responses import ApiError

PROBES = ("/health", "/ready", "/v2/health/live", "/v2/health/ready")
_ADMIN_PATH = re.compile(r"/v1/models/[^/]+/adapters/.*", re.DOTALL)
_TRITON_PATH = re.compile(r"/v2/models/([^/]+)(/.*)?", re.DOTALL)


class Keys:
    def __init__(self, variable: str) -> None:
        keys = filter(None, map(bytes.strip, os.environb.get(variable.encode(), b"").split(b",")))
        self._digests = [hashlib.sha256(key).digest() for key in keys]  # Of one length, so that timing tells none.

    def __bool__(self) -> bool:
        return bool(self._digests)

    def accept(self, authorization: str | None) -> bool:
        scheme, _, key = (authorization or "").strip().partition(" ")
        digest = hashlib.sha256(key.strip().encode("latin-1", "replace")).digest()
        return sum(hmac.compare_digest(digest, each) for each in self._digests) > 0 and scheme.lower() == "bearer"


class Access:
    def __init__(self, anonymous_triton_models: Collection[str] = ()) -> None:
        self._api_keys, self._admin_keys = Keys(API_KEYS), Keys(ADMIN_KEYS)
        self._open_models = anonymous_triton_models

    def allows(self, authorization: str | None) -> bool:
        return not self._api_keys or self._api_keys.accept(authorization)

    def require(self, authorization: str | None, triton_model: str | None = None) -> None:
        is_open = triton_model is not None and triton_model.partition(":")[0] in self._open_models
        if not (is_open or self.allows(authorization)):
            raise ApiError(401, "invalid_api_key", "This needs an API key. Send `Authorization: Bearer KEY`.")

    def require_for_route(self, method: str, path: str, authorization: str | None) -> None:
        if method in ("PUT", "DELETE") and _ADMIN_PATH.fullmatch(path):
            if not self._admin_keys:
                raise ApiError(
                    403, "admin_disabled", f"Adapters cannot be changed over HTTP until {ADMIN_KEYS} is set."
                )
            if not self._admin_keys.accept(authorization):
                raise ApiError(401, "invalid_api_key", "This needs an admin key. Send `Authorization: Bearer KEY`.")
        elif path not in PROBES:
            self.require(authorization, match[1] if (match := _TRITON_PATH.fullmatch(path)) else None)


def warnings_at_start(args: IngressArgs, host: str) -> list[str]:
    """Raises if the service would be open to a network without that having been asked for."""
    if has_api_keys():
        names = ", ".join(args.anonymous_triton_models)
        return [f"warning: Triton's routes of {names} take no key (anonymous_triton_models)."] if names else []
    if is_loopback(host):
        return []
    if not args.allow_anonymous:
        raise open_to_a_network(host)
    return [f"warning: anyone who reaches {host} may use every model (allow_anonymous)."]


def has_api_keys() -> bool:
    return bool(Keys(API_KEYS))


def open_to_a_network(host: str) -> ConfigError:
    return ConfigError(
        f"The service listens on {host}, and {API_KEYS} is not set on the ingress's node. Set it there, or serve "
        "without keys by `allow_anonymous: true` in the ingress's args."
    )


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
