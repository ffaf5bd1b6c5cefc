"""A source becomes a model that is ready to export."""

from pathlib import Path

import torch
from torch import nn

from kvport_models import vocabulary
from kvport_models.discovery import open_source
from kvport_models.errors import LoadError, explained, nearest
from kvport_models.family import Built
from kvport_models.limits import MAX_SIZE
from kvport_models.loaded import LoadedModel
from kvport_models.options import LoadOptions
from kvport_models.own.live import build_live
from kvport_models.registry import family_of

_SAMPLING = ("max_new_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "stop", "overflow")


def load(source: str | Path | nn.Module, options: LoadOptions | None = None) -> LoadedModel:
    """Load a checkpoint file, its folder, a transformers folder, a hub name or a live module."""
    options = options or LoadOptions()
    for name in options.defaults:
        if name not in _SAMPLING:
            raise LoadError(f"--default {name}: a file can set only {', '.join(_SAMPLING)}{nearest(name, _SAMPLING)}.")
    if options.context is not None and not 0 < options.context <= MAX_SIZE:
        raise LoadError(f"--context must lie between 1 and {MAX_SIZE:,}.")
    # Whatever a model draws while it is built is the same each time, and the caller's generator does not move.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        family, name, built = _build(source, options)
        width = _width(built.module)
    chosen, notes = vocabulary.choose(built, width, options)
    defaults = {**built.defaults, **options.defaults}
    return LoadedModel(built.module, family, name, _context(built, options), chosen, defaults, built.notes + notes)


def _build(source: str | Path | nn.Module, options: LoadOptions) -> tuple[str, str, Built]:
    if isinstance(source, nn.Module):
        options.require_only((), "a live module")
        return build_live(source, options)
    checkpoint = open_source(source)
    family = family_of(checkpoint, options)
    options.require_only(family.options, f"a {family.name} checkpoint")
    return family.name, checkpoint.hub_name or str(source), family.build(checkpoint, options)


def _width(module: nn.Module) -> int:
    """How many logits the model gives. Two positions, since some models cannot take one."""
    with explained("The model fails on two token ids", "Check its settings."), torch.no_grad():
        return int(module(torch.zeros(1, 2, dtype=torch.long)).shape[-1])


def _context(built: Built, options: LoadOptions) -> int:
    context = options.context or built.context_length
    if context is None:
        raise LoadError("No setting gives this model's context length. Give it with --context N.")
    if built.context_length and context > built.context_length:
        raise LoadError(
            f"--context {context:,} is more than the model's {built.context_length:,}. "
            "Where its positions allow more, raise the model's own setting with --set."
        )
    if not 0 < context <= MAX_SIZE:
        raise LoadError(f"The model's context length is outside the limits, 1 to {MAX_SIZE:,}. Give --context N.")
    return context
