"""Turn whatever an HTTP route raised into a response, in OpenAI's, Anthropic's or Triton's shape."""

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Scope

from nemoserve.protocol.calls import INFERENCE_PATHS
from nemoserve_ray.ingress.responses import MAX_NAME_SHOWN, ApiError
from nemoserve_ray.ingress.triton.errors import REQUEST_ERRORS, triton_error_response

# `Exception` alone would not do: Starlette treats its handler as the last resort, and raises the error again after it.
HANDLED_ERRORS = (*REQUEST_ERRORS, HTTPException, ClientDisconnect, Exception)


async def error_response(request: Request, error: Exception) -> Response:
    path = route_path(request.scope)
    client_error = _error_for_client(error, request.method, path)
    is_triton_path = path.startswith("/v2") and path not in INFERENCE_PATHS  # `/v2/rerank` and `/v2/embed` are vLLM's.
    if isinstance(client_error, ApiError) and not is_triton_path:
        return client_error.response(path)
    return triton_error_response(client_error)


def route_path(scope: Scope) -> str:
    """The path that the routes are matched against, which is below the ingress's `route_prefix`."""
    path: str = scope["path"]
    prefix = scope.get("root_path", "")
    return path.removeprefix(prefix) if path.startswith(prefix + "/") else path


def _error_for_client(error: Exception, method: str, path: str) -> Exception:
    """One of `REQUEST_ERRORS`, whose text is fit to be shown."""
    if isinstance(error, HTTPException):
        code = "method_not_allowed" if error.status_code == 405 else "unknown_route"
        return ApiError(error.status_code, code, f"{error.detail}: {method} {path[:MAX_NAME_SHOWN]}")
    if isinstance(error, ClientDisconnect):
        return ApiError(400, "incomplete_body", "The connection closed before the body was complete.")
    if isinstance(error, REQUEST_ERRORS):
        return error
    return ApiError(500, "internal_error", f"The ingress failed ({type(error).__name__}); its log has the cause.")
