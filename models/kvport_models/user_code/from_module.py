"""Builds from a module that already exists, in a training script or a notebook."""

from typing import Any

from torch import nn

from kvport_common.errors import explained
from kvport_models import adapters
from kvport_models.families.huggingface import pretrained
from kvport_models.options import LoadOptions
from kvport_models.results import Built
from kvport_models.user_code.building import ModuleInfo, build
from kvport_models.user_code.cpu import cpu_copy, unwrapped


def build_live(module: nn.Module, options: LoadOptions) -> tuple[str, str, Built]:
    """Build from a copy of the module. Returns the family's name, the source's name and the model."""
    with explained(f"This {type(module).__name__} cannot be copied to the CPU", "Export a saved checkpoint of it."):
        copied: Any = cpu_copy(
            module, share_weights=not adapters.is_peft(unwrapped(module))
        )  # Merging writes to weights.
    built = build(copied, None, options, ModuleInfo())
    if isinstance(built.module, pretrained.Logits):
        model = built.module.model
        return pretrained.FAMILY.name, model.name_or_path or type(model).__name__, built
    return "custom", type(copied).__name__, built
