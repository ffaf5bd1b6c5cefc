"""Loads a source: chooses how its model is built, and then settles its tokenizer and its context length."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import nn

from kvport_common.errors import KvportError, Remedy, explained, listed
from kvport_models import adapters
from kvport_models.checkpoints.checkpoint import Checkpoint
from kvport_models.checkpoints.discovery import open_source
from kvport_models.checkpoints.limits import MAX_SIZE
from kvport_models.checkpoints.prefixes import shared_prefixes
from kvport_models.checkpoints.state_dicts import STATE_DICT_KEYS
from kvport_models.families import FAMILIES
from kvport_models.families.huggingface import pretrained
from kvport_models.families.interface import Family
from kvport_models.options import FILE_OPTIONS, LoadOptions
from kvport_models.results import Built, LoadedModel, Vocabulary
from kvport_models.tokenizers.choosing import choose_vocabulary
from kvport_models.user_code import from_class, from_script
from kvport_models.user_code.building import USER_CODE_OPTIONS
from kvport_models.user_code.custom_tokenizer import read_tokenizer
from kvport_models.user_code.from_module import build_live


def load(source: str | Path | nn.Module, options: LoadOptions | None = None) -> LoadedModel:
    """Load a checkpoint file, its folder, a transformers folder, a hub name, a script or a live module."""
    options = options or LoadOptions()
    if options.context is not None and not 0 < options.context <= MAX_SIZE:
        raise KvportError(f"--context must lie between 1 and {MAX_SIZE:,}.", Remedy(context=None))
    if options.tokenizer is not None:
        options = replace(options, tokenizer=read_tokenizer(options.tokenizer))
    # Whatever a model draws while it is built is the same each time, and the caller's generator does not move.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        family, name, built = _build(source, options)
        built = pretrained.without_images(built)
        width = _width(built.module)
    chosen, notes = choose_vocabulary(built, width, options)
    defaults = {**built.defaults, **options.defaults}
    context = _context(built, options)
    notes, evidence = built.notes + notes, [*built.evidence, *_conventions(built, context, chosen, options)]
    return LoadedModel(
        built.module, family, name, context, chosen, defaults, notes, built.stand_in, evidence, built.unsimplified
    )


def _build(source: str | Path | nn.Module, options: LoadOptions) -> tuple[str, str, Built]:
    """Build the model, and return it with its family's name and the source's name."""
    if isinstance(source, nn.Module):
        options.require_only(USER_CODE_OPTIONS, "a live module")
        return build_live(source, options)
    if Path(source).suffix.lower() == ".py" and Path(source).is_file():
        options.require_only(from_script.SELF_LOADING_OPTIONS, "a script that loads its own weights")
        return from_script.FAMILY.name, str(source), from_script.build_self_loading(Path(source), options)
    if options.script_args and not options.script:
        raise KvportError(
            "Arguments for a script were given, and no script. Name it with --script FILE.py.",
            Remedy(script="SCRIPT.py"),
        )
    checkpoint = open_source(source, options)
    name = checkpoint.repository.name if checkpoint.repository else str(source)
    is_adapter = adapters.is_adapter(checkpoint)
    if is_adapter and not (options.model or options.script):
        family, built = adapters.build_adapted(checkpoint, options, partial(_from_checkpoint, name=name))
    else:
        if is_adapter and options.base_model:
            checkpoint = adapters.with_base_settings(checkpoint, options)
        family, built = _from_checkpoint(checkpoint, options, name)
    built.notes += checkpoint.notes
    return family, name, built


def _from_checkpoint(checkpoint: Checkpoint, options: LoadOptions, name: str) -> tuple[str, Built]:
    family, checkpoint = recognise(checkpoint, options)
    options.require_only(family.options | FILE_OPTIONS | {"family"}, f"a {family.name} checkpoint")
    stand_in = family.reimplements(checkpoint)
    if stand_in and not stand_in.marks and not options.family:
        raise KvportError(
            f"{name} has the tensor names of {stand_in.original}, and none of its trainer's marks. Other code uses the "
            "same names for another forward pass. Name the code that trained it with --script FILE.py or "
            f"--model FILE.py:Name, or state that it is {stand_in.original} with --family {family.name}.",
            Remedy(script="SCRIPT.py"),
        )
    built = family.build(checkpoint, options)
    built.stand_in = stand_in.sentence(name) if stand_in else None
    return family.name, built


def _width(module: nn.Module) -> int:
    """Return how many logits the model gives. It gets two positions, since some models cannot take one."""
    with explained("The model fails on two token ids", "Check its settings."), torch.no_grad():
        return int(module(torch.zeros(1, 2, dtype=torch.long)).shape[-1])


def _context(built: Built, options: LoadOptions) -> int:
    context = options.context or built.context_length
    if context is None:
        raise KvportError(
            "No setting gives this model's context length. Give it with --context N.", Remedy(context="N")
        )
    if built.context_length and context > built.context_length:
        raise KvportError(
            f"--context {context:,} is more than the model's {built.context_length:,}. "
            "Where its positions allow more, raise the model's own setting with --set.",
            Remedy(context=built.context_length),
        )
    if not 0 < context <= MAX_SIZE:
        raise KvportError(
            f"The model's context length is outside the limits, 1 to {MAX_SIZE:,}. Give --context N.",
            Remedy(context="N"),
        )
    return context


def _conventions(built: Built, context: int, chosen: Vocabulary, options: LoadOptions) -> list[str]:
    """Return the report's sentences on where the context length and the tokenizer came from."""
    sentences = [f"The context, {context:,}, is {'given by --context' if options.context else built.context_origin}."]
    if chosen.size:
        how = "fits the model's vocabulary" if options.tokenizer is None else "is the one that --tokenizer names"
        sentences.append(f"The tokenizer {how}: {chosen.origin}.")
    return sentences


def recognise(checkpoint: Checkpoint, options: LoadOptions) -> tuple[Family, Checkpoint]:
    """Choose the user's code if they name it, or else the first family that knows the tensors.

    The checkpoint is returned without any prefix that a training wrapper put before the tensors' names.
    """
    if not checkpoint.weights:
        keys = listed([str(key) for key in checkpoint.contents]) or "none"
        raise KvportError(
            f"{checkpoint.path} holds no weights that can be found; its keys are: {keys}. "
            f"Save the state dict alone, or under one of {', '.join(STATE_DICT_KEYS[:4])}."
        )
    if options.script or options.model:
        if options.family:
            raise KvportError("--family does not apply to your own code. Leave it out.", Remedy(family=None))
        return from_script.FAMILY if options.script else from_class.FAMILY, checkpoint
    for inner in map(checkpoint.without, shared_prefixes(checkpoint.weights)):
        for family in FAMILIES:
            if options.family in (None, family.name) and family.recognises(inner):
                return family, inner
    if options.family:
        raise KvportError(
            f"--family {options.family}: {checkpoint.path} does not have the tensors of such a family. The families "
            f"are {', '.join(family.name for family in FAMILIES)}.",
            Remedy(family=None),
        )
    if options.base_model:
        return pretrained.FAMILY, checkpoint
    raise KvportError(
        f"{checkpoint.path} is of no known family; its tensors are {listed(list(checkpoint.weights), 3)}. Name the "
        "code that wrote it with --script FILE.py or --model FILE.py:Name, or, for a transformers model, give "
        "--base-model NAME_OR_FOLDER.",
        Remedy(script="SCRIPT.py"),
    )
