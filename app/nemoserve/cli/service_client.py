"""Send a request to a running service, with a key from the environment."""

import json
import os
import urllib.request
from contextlib import suppress
from http import HTTPStatus
from http.client import HTTPException
from urllib.error import HTTPError

from nemoserve.config import ADMIN_KEYS, API_KEYS
from nemoserve.errors import NemoserveError
from nemoserve.json_types import JsonObject

_READ_TIMEOUT_S = 10
_CHANGE_TIMEOUT_S = 120  # The service waits a minute for its replicas to follow.


class ServiceClient:
    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/") if "://" in url else f"http://{url.rstrip('/')}"

    def request(self, method: str, path: str, body: JsonObject | None = None) -> JsonObject:
        """A GET takes an API key, and all else an admin key."""
        variable, kind, timeout_s = (
            (API_KEYS, "API", _READ_TIMEOUT_S) if method == "GET" else (ADMIN_KEYS, "admin", _CHANGE_TIMEOUT_S)
        )
        try:
            data = json.dumps(body).encode() if body else None
            request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"}, method=method)
            if key := os.environ.get(variable, "").strip(", ").split(",")[0].strip():
                request.add_unredirected_header("Authorization", f"Bearer {key}")
            with urllib.request.urlopen(request, timeout=timeout_s) as response:
                return dict(json.load(response))
        except HTTPError as error:
            if error.code == HTTPStatus.UNAUTHORIZED:
                raise NemoserveError(
                    f"{self.url} wants an {kind} key. Set {variable} here to one of its own."
                ) from None
            with suppress(OSError, ValueError, LookupError, TypeError):
                raise NemoserveError(json.load(error)["error"]["message"]) from None
            raise self.not_nemoserve_error(error) from None
        except (OSError, HTTPException, ValueError, TypeError) as error:
            raise self.not_nemoserve_error(error) from None

    def not_nemoserve_error(self, cause: Exception) -> NemoserveError:
        return NemoserveError(f"No nemoserve answers at {self.url} ({cause}). Start one, or give its address by --url.")
