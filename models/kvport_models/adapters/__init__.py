"""Loads peft adapters, such as LoRA, and merges them into their base model."""

from kvport_models.adapters.adapter import (
    SETTINGS,
    Adapter,
    adapter_weights,
    has_factors,
    is_adapter,
    is_peft,
    load_and_merge,
    load_into,
    read_adapter,
)
from kvport_models.adapters.base_model import build_adapted, with_base_settings
from kvport_models.adapters.merging import merge

__all__ = [
    "SETTINGS",
    "Adapter",
    "adapter_weights",
    "build_adapted",
    "has_factors",
    "is_adapter",
    "is_peft",
    "load_and_merge",
    "load_into",
    "merge",
    "read_adapter",
    "with_base_settings",
]
