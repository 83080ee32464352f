"""All of nemoserve that runs on Ray: each model's application (`model`), the `ingress`, batches and Kubernetes.

The builders import what they need only once they have checked the releases of Ray and vLLM. With another release,
such an import could fail, and say nothing of why.
"""

from typing import TYPE_CHECKING

from nemoserve.errors import ConfigError
from nemoserve.json_types import JsonObject
from nemoserve.versions import require_pinned_versions

if TYPE_CHECKING:
    from ray.serve import Application

__all__ = ["build_ingress", "build_model"]


def build_ingress(args: JsonObject) -> "Application":
    """Build the application that takes every client's request. `args` are those of `IngressArgs`."""
    try:
        require_pinned_versions()
    except ConfigError as error:
        from nemoserve_ray.ingress.stand_in import refuse_to_start

        return refuse_to_start(str(error))
    from nemoserve_ray import applications

    return applications.build_ingress(args)


def build_model(args: JsonObject) -> "Application":
    """Convert a model, and build the application that serves it. `args` are those of `ModelArgs`."""
    from ray.serve.exceptions import RayServeException

    try:
        require_pinned_versions()
    except ConfigError as error:
        raise RayServeException(str(error)) from None  # Serve retries any other exception, and shows its traceback.
    from nemoserve_ray import applications

    return applications.build_model(args)
