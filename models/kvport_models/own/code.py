"""A checkpoint of the model that --model names."""

import sys
from contextlib import nullcontext, redirect_stdout
from dataclasses import replace
from typing import Any

from torch import nn

from kvport_models import lora, tokenizers
from kvport_models.checkpoint import Checkpoint
from kvport_models.errors import LoadError, explained
from kvport_models.family import OWN_SETTINGS, Built, Family
from kvport_models.limits import budget, check_claims
from kvport_models.options import LoadOptions
from kvport_models.own.building import Surroundings, build
from kvport_models.own.calling import forward_parameters
from kvport_models.own.constructing import Construction
from kvport_models.own.context import CONTEXT_NAMES
from kvport_models.own.importing import import_named
from kvport_models.own.running import guarded
from kvport_models.settings import check_names, stored_settings


def _settings(checkpoint: Checkpoint, options: LoadOptions) -> dict[str, Any]:
    return {**_stored(checkpoint, options), **options.overrides}


def _stored(checkpoint: Checkpoint, options: LoadOptions) -> dict[str, Any]:
    """Trainers often keep a number such as `vocab_size` beside the config, not in it."""
    beside = {name: value for name, value in checkpoint.contents.items() if isinstance(value, int | float)}
    return {**{str(name): value for name, value in beside.items()}, **stored_settings(checkpoint, options)}


def _construct(checkpoint: Checkpoint, options: LoadOptions) -> tuple[nn.Module, dict[str, Any], list[str]]:
    """The module, the --set values that belong to its forward pass, and the notes for the user."""
    make = import_named(options.model or "", "--model")
    config = import_named(options.model_config, "--model-config") if options.model_config else None
    construction = Construction(options.overrides)
    with nullcontext() if options.allow_missing else budget(checkpoint.weights):
        module = construction.model(make, config, _stored(checkpoint, options))
    if not isinstance(module, nn.Module):
        raise LoadError(f"--model {options.model} gives a {type(module).__name__}, not a torch.nn.Module.")
    call = set(list(forward_parameters(module))[1:]) - construction.taken
    check_names(
        options.overrides,
        {*construction.taken, *call, *CONTEXT_NAMES, *(lora.SETTINGS if lora.is_adapter(checkpoint) else ())},
    )
    stored, notes = stored_settings(checkpoint, options), []
    if stored and construction.taken.isdisjoint(stored):
        notes.append(f"{options.model} takes none of the stored settings, so its defaults hold. See --model-config.")
    return module, {name: value for name, value in options.overrides.items() if name in call}, notes


def _build(checkpoint: Checkpoint, options: LoadOptions) -> Built:
    settings = _settings(checkpoint, options)
    check_claims(settings)
    with guarded([options.model or ""]), explained(f"{options.model} cannot be built"):
        module, keywords, notes = _construct(checkpoint, options)
    namespace = getattr(type(module).forward, "__globals__", {})
    around = Surroundings(settings, list(namespace.items()), keywords=keywords)
    with redirect_stdout(sys.stderr):  # Standard output is kept for results.
        built = build(module.cpu().float(), checkpoint, options, around)
    folders = checkpoint.folders
    return replace(built, find_tokenizer=lambda: tokenizers.find(folders), notes=notes + built.notes)


FAMILY = Family("custom", lambda _: True, _settings, _build, OWN_SETTINGS | {"model", "model_config", "allow_missing"})
