"""How a failed request is reported to Triton's clients."""

import orjson
from starlette.responses import Response

from nemoserve.errors import ArgumentError, EngineError
from nemoserve_ray.ingress.responses import ApiError

REQUEST_ERRORS = (ApiError, ArgumentError, EngineError)
"""The errors whose text is meant for the client. Any other is a fault of the ingress."""


def http_status_of(error: Exception) -> int:
    if isinstance(error, ApiError):
        return error.status
    if isinstance(error, ArgumentError):
        return 400
    return 500


def triton_error_body(error: Exception) -> bytes:
    return orjson.dumps({"error": str(error)})


def triton_error_response(error: Exception) -> Response:
    headers = error.headers if isinstance(error, ApiError) else None
    return Response(triton_error_body(error), http_status_of(error), headers, "application/json")
