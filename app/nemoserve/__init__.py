"""Serve NVIDIA NeMo checkpoints as they are. Public names load on first use, to keep start-up short."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nemoserve.local.async_engine import AsyncEngine
    from nemoserve.local.conversion import convert
    from nemoserve.local.exporter import vLLMExporter

__all__ = ["AsyncEngine", "convert", "vLLMExporter"]

_MODULE_BY_NAME = {
    "AsyncEngine": "nemoserve.local.async_engine",
    "convert": "nemoserve.local.conversion",
    "vLLMExporter": "nemoserve.local.exporter",
}


def __getattr__(name: str) -> object:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULE_BY_NAME[name]), name)
