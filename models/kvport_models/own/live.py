"""A module that already exists, in a training script or a notebook."""

from pathlib import Path
from typing import Any

from torch import nn

from kvport_models import hub
from kvport_models.errors import explained
from kvport_models.families import pretrained
from kvport_models.family import Built
from kvport_models.options import LoadOptions
from kvport_models.own.calling import adapt
from kvport_models.own.preparing import context_length, is_pretrained, prepare
from kvport_models.own.replica import replica


def build_live(module: nn.Module, options: LoadOptions) -> tuple[str, str, Built]:
    """The family's name, the source's name and a twin of the module."""
    with explained(f"This {type(module).__name__} cannot be copied to the CPU", "Export a saved checkpoint of it."):
        twin = prepare(replica(module))
    if is_pretrained(twin) and hasattr(twin, "generation_config"):
        return pretrained.FAMILY.name, twin.name_or_path or type(twin).__name__, _pretrained(twin, options)
    return "custom", type(twin).__name__, Built(adapt(twin), options.context or context_length(twin, {}))


def _pretrained(model: Any, options: LoadOptions) -> Built:
    built = pretrained.with_conventions(model, model.generation_config.to_diff_dict(), options, [])
    if origin := model.name_or_path:
        built.find_tokenizer = pretrained.Base(Path(origin), hub.name_of(origin)).find_tokenizer
    return built
