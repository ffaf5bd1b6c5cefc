"""Runs a language model that `kvport export` wrote, without PyTorch."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from kvport_common.errors import DeviceError, KvportError, ModelFileError

if TYPE_CHECKING:
    from kvport.loading import load
    from kvport.model import Model
    from kvport.settings import Settings
    from kvport.text.generation import Event, Result

__all__ = ["DeviceError", "Event", "KvportError", "Model", "ModelFileError", "Result", "Settings", "load"]

# Imported on first use, so that `kvport --help` does not wait for ONNX Runtime.
_MODULES = {
    "Event": "text.generation",
    "Result": "text.generation",
    "Model": "model",
    "load": "loading",
    "Settings": "settings",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'kvport' has no attribute {name!r}")
    return getattr(import_module(f"kvport.{_MODULES[name]}"), name)
