"""Builds the class that --model names, with a checkpoint's settings and weights."""

import sys
from contextlib import nullcontext, redirect_stdout
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from kvport_common.errors import KvportError, Remedy, explained
from kvport_models import adapters, tokenizers
from kvport_models.checkpoints.checkpoint import Checkpoint
from kvport_models.checkpoints.limits import check_sizes, size_limit
from kvport_models.families.interface import BUILT_IN_OPTIONS, Family
from kvport_models.options import LoadOptions
from kvport_models.results import Built
from kvport_models.settings.names import CONTEXT_NAMES
from kvport_models.settings.stored import check_names, sections, top_level_settings
from kvport_models.user_code.building import USER_CODE_OPTIONS, ModuleInfo, build
from kvport_models.user_code.calling import forward_parameters
from kvport_models.user_code.evidence.comparison import BuildRecord, Comparison
from kvport_models.user_code.evidence.module_settings import Constructors, is_plain, names_read
from kvport_models.user_code.from_class.constructor import Construction
from kvport_models.user_code.running import guarded
from kvport_models.user_code.running.importing import import_named


def _settings(checkpoint: Checkpoint, options: LoadOptions) -> dict[str, Any]:
    return {**_stored(checkpoint, options), **options.overrides}


def _stored(checkpoint: Checkpoint, options: LoadOptions) -> dict[str, Any]:
    """Return the stored settings, with the numbers such as `vocab_size` that trainers keep beside the config."""
    stored = next(iter(sections(checkpoint, options, beside=True).values()), {})
    return {**top_level_settings(checkpoint), **stored}


def _construct(checkpoint: Checkpoint, options: LoadOptions) -> tuple[nn.Module, dict[str, Any], BuildRecord]:
    """Construct the module. Also returns the --set values for its forward pass, and a record of how it was built."""
    make = import_named(options.model or "", "--model")
    config = import_named(options.model_config, "--model-config") if options.model_config else None
    construction = Construction(options.overrides)
    is_partial = options.allow_missing or adapters.is_adapter(checkpoint)  # The model may be far larger than the file.
    with (
        nullcontext() if is_partial else size_limit(checkpoint.weights),
        Constructors().recording() as built_with,
    ):
        module = construction.model(make, config, _stored(checkpoint, options))
    if not isinstance(module, nn.Module):
        raise KvportError(
            f"--model {options.model} gives a {type(module).__name__}, not a torch.nn.Module.",
            Remedy(model="FILE.py:Name"),
        )
    call = set(list(forward_parameters(module))[1:]) - construction.taken
    check_names(
        options.overrides,
        {*construction.taken, *call, *CONTEXT_NAMES, *(adapters.SETTINGS if adapters.is_adapter(checkpoint) else ())},
    )
    return (
        module,
        {name: value for name, value in options.overrides.items() if name in call},
        BuildRecord(built_with, construction.passed),
    )


def _build(checkpoint: Checkpoint, options: LoadOptions) -> Built:
    settings = _settings(checkpoint, options)
    check_sizes(settings)
    with guarded([options.model or ""]), explained(f"{options.model} cannot be built"):
        module, keywords, build_record = _construct(checkpoint, options)
    namespace = getattr(type(module).forward, "__globals__", {})
    read = {name: [namespace[name]] for name in names_read(module) & namespace.keys() if is_plain(namespace[name])}
    comparison = Comparison(module, replace(build_record, variables=read), checkpoint, options)
    info = ModuleInfo(settings, list(namespace.items()), keywords=keywords, comparison=comparison)
    with redirect_stdout(sys.stderr):  # Standard output is kept for results.
        built = build(_with_storage(module, options).cpu().float(), checkpoint, options, info)
    folders = checkpoint.folders
    return replace(built, find_tokenizer=lambda: tokenizers.find(folders))


def _with_storage(module: nn.Module, options: LoadOptions) -> nn.Module:
    """Give memory to the tensors that were built on the meta device, all of which the checkpoint must then fill."""
    stored = {id(tensor): tensor for tensor in module.state_dict(keep_vars=True).values()}
    made: dict[int, Any] = {}
    for owner, layer in module.named_modules():
        for held in (layer._parameters, layer._buffers):
            for name, tensor in [(name, one) for name, one in held.items() if one is not None and one.is_meta]:
                if id(tensor) not in stored or options.allow_missing:
                    raise KvportError(
                        f"{options.model} builds {owner}.{name} on the meta device, so it has no initial value. "
                        "Let --model name a function that builds the model on the CPU.",
                        Remedy(model="FILE.py:Name"),
                    )
                # Zeros would pass for an empty KV cache, which a checkpoint need not fill.
                blank = torch.full_like(tensor, torch.nan if tensor.is_floating_point() else 1, device="cpu")
                is_weight = isinstance(tensor, nn.Parameter)
                held[name] = made.setdefault(id(tensor), nn.Parameter(blank, False) if is_weight else blank)
    return module


FAMILY = Family(
    "custom",
    lambda _: True,
    _settings,
    _build,
    BUILT_IN_OPTIONS | USER_CODE_OPTIONS | {"model", "model_config", "allow_missing", "base_model"},
)
