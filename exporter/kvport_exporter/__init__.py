"""Turns a PyTorch language model into one verified ONNX file."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvport_exporter.api.export import export
    from kvport_exporter.api.report import Report

__all__ = ["Report", "export"]

# Imported on first use, so that importing a light module of this package does not wait for torch.
_MODULES = {"export": "api.export", "Report": "api.report"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'kvport_exporter' has no attribute {name!r}")
    return getattr(import_module(f"kvport_exporter.{_MODULES[name]}"), name)
