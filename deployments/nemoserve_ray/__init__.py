"""The Ray Serve applications of nemoserve. The builders load on first use, because they bring Ray with them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nemoserve_ray.applications import build_ingress, build_model

__all__ = ["build_ingress", "build_model"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("nemoserve_ray.applications"), name)
