"""Describes what a checkpoint holds, whether or not it can be exported."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kvport_common.errors import KvportError
from kvport_models import adapters
from kvport_models.checkpoints import hub
from kvport_models.checkpoints.checkpoint import Checkpoint, tensor_identity
from kvport_models.checkpoints.discovery import open_source
from kvport_models.checkpoints.formats import read_settings
from kvport_models.loading import recognise
from kvport_models.options import LoadOptions
from kvport_models.settings.stored import stored_settings
from kvport_models.weights.strict import is_mask

_STEP_KEYS = ("iter_num", "step", "global_step", "iteration")
_OPTIMIZER_KEYS = ("optimizer", "optimizer_state_dict", "optimizer_state", "optimizer_states")


def describe(source: str | Path, options: LoadOptions | None = None) -> dict[str, Any]:
    """Return the record that `kvport inspect` shows, in plain JSON values.

    No model is built. If the family or the settings are unknown, `problem` says why.
    """
    options = options or LoadOptions()
    checkpoint = open_source(source, options, verify=False)
    family, settings, problem = None, stored_settings(checkpoint, options), None
    try:
        if adapters.is_adapter(checkpoint) and not options.model:
            config = checkpoint.beside(hub.ADAPTER_CONFIG)
            family, settings = "lora", read_settings(config) if config else settings
        else:
            found, checkpoint = recognise(checkpoint, options)
            family = found.name
            settings = found.settings(checkpoint, options)
    except KvportError as error:
        problem = str(error)
    masks = [name for name, tensor in checkpoint.weights.items() if is_mask(name, tensor)]
    groups = _groups({name: tensor for name, tensor in checkpoint.weights.items() if name not in masks})
    return {
        "path": str(checkpoint.path),
        "keys": [str(key) for key in checkpoint.contents],
        "family": family,
        "problem": problem,
        "settings": _plain(settings),
        "step": _plain(next((checkpoint.contents[key] for key in _STEP_KEYS if key in checkpoint.contents), None)),
        "parameters": sum(checkpoint.weights[names[0]].numel() for names in groups),
        "tensors": [
            {"name": name, "shape": list(tensor.shape), "dtype": _plain(tensor.dtype)}
            for name, tensor in checkpoint.weights.items()
        ],
        "cleanup": _cleanup(checkpoint, masks, [names for names in groups if len(names) > 1]),
    }


def _groups(weights: dict[str, Tensor]) -> list[list[str]]:
    """Return the names of each distinct tensor. A tied one has several."""
    groups: dict[Any, list[str]] = {}
    for name, tensor in weights.items():
        groups.setdefault(tensor_identity(tensor), []).append(name)
    return list(groups.values())


def _cleanup(checkpoint: Checkpoint, masks: list[str], tied: list[list[str]]) -> list[str]:
    floats = {tensor.dtype for tensor in checkpoint.weights.values() if tensor.is_floating_point()}
    return [
        *checkpoint.notes,
        *([f"take the weights from the key {checkpoint.wrapper}"] if checkpoint.wrapper else []),
        *(f"drop the prefix {prefix}" for prefix in checkpoint.prefixes),
        *(f"ignore the causal mask {name}" for name in masks),
        *(f"store once: {', '.join(names)}" for names in tied),
        *sorted(f"convert {_plain(dtype)} to float32" for dtype in floats - {torch.float32}),
        *(f"leave {key} unread" for key in _OPTIMIZER_KEYS if key in checkpoint.contents),
    ]


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Tensor):
        return _plain(value.item()) if value.numel() == 1 else f"a tensor of shape {list(value.shape)}"
    if isinstance(value, int) and value.bit_length() > 1024:
        return f"an integer of {value.bit_length()} bits"
    if isinstance(value, int | None) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return value if type(value) is str else str(value).removeprefix("torch.")
