"""A model taken alive from the user's own script, with the script's weights or with a checkpoint's."""

import shlex
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kvport_models import tokenizers
from kvport_models.checkpoint import Checkpoint
from kvport_models.errors import LoadError, listed
from kvport_models.family import Built, Family
from kvport_models.loaded import Vocabulary
from kvport_models.options import LoadOptions
from kvport_models.own.building import Surroundings, build
from kvport_models.own.calling import FirstCall
from kvport_models.own.replica import on_cpu, replica
from kvport_models.own.script.catching import Caught, catch
from kvport_models.own.script.holdings import find_tokenizer, with_start_token
from kvport_models.own.script.provenance import never_loaded
from kvport_models.settings import stored_settings
from kvport_models.vocabulary import GPT2_SIZES, newline_ids

ALONE = frozenset({"script_args", "allow_missing"})
"""The options of a script that loads its own weights."""


def build_alone(script: Path, options: LoadOptions) -> Built:
    caught = catch(script, options.script_args, watch_weights=True)
    initial = never_loaded(caught.module)
    refused = [name for name in initial if not any(fnmatchcase(name, glob) for glob in options.allow_missing)]
    if refused:
        args = ["--", *options.script_args] if options.script_args else []
        command = shlex.join(["kvport", "export", "CHECKPOINT", "model.onnx", "--script", str(script), *args])
        raise LoadError(
            f"At its first forward pass ({caught.place}), {script} has not loaded these weights, which still hold "
            f"their initial values: {listed(refused, 3)}. If they are meant to, give --allow-missing GLOB. Else name "
            f"the checkpoint too:\n{command}"
        )
    built = _built(caught, script, None, options)
    built.notes += [f"--allow-missing left these at their initial values: {listed(initial, 200)}."] * bool(initial)
    return built


def _build(checkpoint: Checkpoint, options: LoadOptions) -> Built:
    script = Path(options.script or "")
    return _built(catch(script, options.script_args, watch_weights=False), script, checkpoint, options)


def _built(caught: Caught, script: Path, checkpoint: Checkpoint | None, options: LoadOptions) -> Built:
    call = replace(caught.call, arguments={name: on_cpu(value) for name, value in caught.call.arguments.items()})
    settings = stored_settings(checkpoint, options) if checkpoint else {}
    around = Surroundings(settings, caught.holdings, call, caught.is_training)
    built = build(replica(caught.module), checkpoint, options, around)
    built.notes.insert(0, f"The model is the {type(caught.module).__name__} that the script calls at {caught.place}.")
    if options.tokenizer is None:
        found = _tokenizer(caught, call, built, checkpoint)
        built.find_tokenizer = lambda: found
        built.notes += [f"The tokenizer is {found.origin}."] if found else []
    starts = built.start_ids
    built.start_ids = lambda vocabulary: starts(vocabulary) or newline_ids(vocabulary)
    return built


def _tokenizer(caught: Caught, call: FirstCall, built: Built, checkpoint: Checkpoint | None) -> Vocabulary | None:
    with torch.no_grad():
        width = built.module(torch.zeros(1, 2, dtype=torch.long)).shape[-1]
    if found := find_tokenizer(caught.holdings, width):
        ids: Tensor | None = call.arguments.get(call.ids_name or "")
        is_bare = ids is not None and not found.special_tokens  # transformers' tokenizers know whether to add one.
        return with_start_token(found, torch.atleast_2d(ids)[:, 0].tolist()) if is_bare else found
    found = (tokenizers.find(checkpoint.folders) if checkpoint else None) or built.find_tokenizer()
    if found is None and width in GPT2_SIZES:
        return replace(tokenizers.resolve("gpt2"), origin=f"assumed to be GPT-2's, as the model has {width:,} symbols")
    return found


def _settings(checkpoint: Checkpoint, options: LoadOptions) -> dict[str, Any]:
    return stored_settings(checkpoint, options)


FAMILY = Family("custom", lambda _: True, _settings, _build, ALONE | {"script", "ignore_key", "base_model"})
