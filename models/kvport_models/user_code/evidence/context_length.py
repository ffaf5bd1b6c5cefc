"""Finds the context length of a user's model."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import nn

from kvport_models.settings.names import CONTEXT_NAMES

_IN_SCRIPTS = ("bptt", *CONTEXT_NAMES, "seqlen", "chunk_len")
_OF_A_SAMPLE = ("max_len", "max_length")
"""In a script that samples, these say how much to write."""
_PROBE = 5


class ContextLength(NamedTuple):
    """A context length, and where it was found, in the report's words."""

    length: int
    origin: str


def in_settings(module: nn.Module, settings: Mapping[str, Any]) -> ContextLength | None:
    """Look for the length under its usual names: in the settings, the module's config, and the module itself."""
    configs = {
        f"the model's {name}.": getattr(module, name, None) for name in ("config", "cfg", "args", "params", "hparams")
    }
    for origin, place in {"the stored ": settings, **configs, "the model's ": module}.items():
        for name in CONTEXT_NAMES:
            value = place.get(name) if isinstance(place, Mapping) else getattr(place, name, None)
            if type(value) is int and value > 0:
                return ContextLength(value, origin + name)
    return None


def in_variables(variables: list[tuple[str, Any]], is_training: bool) -> Iterator[ContextLength]:
    """Yield the script's variables that have a usual name for the length, the likeliest first."""
    numbers = [(name, value) for name, value in variables if type(value) is int and value > 1]
    for usual in _IN_SCRIPTS:
        for name, value in numbers if is_training or usual not in _OF_A_SAMPLE else ():
            if name.rpartition(".")[2].lower() == usual:
                yield ContextLength(value, f"the script's `{name}`")


def position_table(wrapper: nn.Module) -> ContextLength | None:
    """Return the size of a learned position embedding: one that looks up 0, 1, 2, ... whatever the ids are."""
    found = []

    def watch(table: Any, args: tuple[Any, ...]) -> None:
        seen = args[0].unique().tolist() if args and isinstance(args[0], torch.Tensor) else []
        is_line = bool(seen) and args[0].numel() == len(seen)  # Relative positions make a square.
        if is_line and len(seen) >= _PROBE and seen == list(range(len(seen))):
            found.append(ContextLength(table.num_embeddings, "the size of the model's table of positions"))

    with ExitStack() as hooks, torch.no_grad():
        for module in wrapper.modules():
            if isinstance(module, nn.Embedding) and module.num_embeddings >= _PROBE:
                hooks.enter_context(module.register_forward_pre_hook(watch))
        try:
            wrapper(torch.zeros(1, _PROBE, dtype=torch.long))
        except Exception:  # The model's context is shorter still.
            return None
    return min(found, default=None)


def make_room(module: nn.Module, length: int) -> None:
    """Grow the model back to `length`, if a sampling script has cut it down to one prompt through a property."""
    for name in CONTEXT_NAMES:
        setting = getattr(type(module), name, None)
        if isinstance(setting, property) and setting.fset and getattr(module, name) < length:
            setattr(module, name, length)
