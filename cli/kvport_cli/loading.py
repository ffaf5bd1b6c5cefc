"""Loading a model for a command."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import kvport
from kvport_cli.output.terminal import note

if TYPE_CHECKING:
    from kvport.model import Model


def load_model(path: Path, placement: Mapping[str, Any]) -> "Model":
    """Load it, and tell the user where it runs if they left that open."""
    model = kvport.load(path, **placement)
    if placement.get("device", "auto") == "auto" and "provider" not in placement:
        note(f"Device: {model.device}")
    for notice in model.notices:
        note(notice)
    return model
