"""Loads a model for a command."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import kvport
from kvport_cli.output.terminal import note

if TYPE_CHECKING:
    from kvport.model import Model


def load_model(name: str, placement: Mapping[str, Any]) -> "Model":
    """Load a model by its path or hub name, and say where it runs if the user left that open."""
    model = kvport.load(name, **placement)
    if placement.get("device", "auto") == "auto" and "provider" not in placement:
        note(f"Device: {model.device}")
    for notice in model.notices:
        note(notice)
    return model
