"""Serve NVIDIA NeMo checkpoints as they are. Public names load on first use, to keep start-up short."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nemoserve.conversion.output import convert
    from nemoserve.local.async_engine import AsyncEngine
    from nemoserve.local.exporter import vLLMExporter

__all__ = ["AsyncEngine", "convert", "vLLMExporter"]

_HOMES = {
    "AsyncEngine": "nemoserve.local.async_engine",
    "convert": "nemoserve.conversion.output",
    "vLLMExporter": "nemoserve.local.exporter",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
