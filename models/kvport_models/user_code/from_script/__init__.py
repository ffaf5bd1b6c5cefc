"""A model taken alive from the user's own script, with the script's weights or with a checkpoint's."""

from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kvport_common.errors import KvportError, Remedy, listed
from kvport_models import tokenizers
from kvport_models.checkpoints.checkpoint import Checkpoint, read_checkpoint
from kvport_models.families.interface import Family
from kvport_models.options import LoadOptions
from kvport_models.results import Built, Vocabulary
from kvport_models.settings.stored import stored_settings
from kvport_models.tokenizers.choosing import newline_ids
from kvport_models.user_code.building import OWN_CODE, Surroundings, build
from kvport_models.user_code.calling import Adapter, FirstCall
from kvport_models.user_code.cpu import replica_with, unwrapped
from kvport_models.user_code.evidence.comparison import Builder, Comparison, pickled_module, stored_names
from kvport_models.user_code.evidence.module_settings import Values, plain_values
from kvport_models.user_code.from_script.execution import Caught, catch
from kvport_models.user_code.from_script.first_batch import batch_of
from kvport_models.user_code.from_script.initial_weights import never_loaded
from kvport_models.user_code.from_script.tokenizer import script_tokenizer
from kvport_models.user_code.from_script.trials import Rivals
from kvport_models.user_code.running import guarded

ALONE = OWN_CODE | {"script_args", "allow_missing", "ignore_setting"}
"""The options of a script that loads its own weights."""
_CONFIGS = ("args", "config", "cfg", "conf", "opt", "opts", "flags", "hparams", "params", "h")


def build_alone(script: Path, options: LoadOptions) -> Built:
    caught = catch(script, options.script_args, watch_weights=True)
    initial = never_loaded(caught.module)
    refused = [name for name in initial if not any(fnmatchcase(name, glob) for glob in options.allow_missing)]
    if refused:
        raise KvportError(
            f"At its first forward pass ({caught.place}), {script} has not loaded these weights, which still hold "
            f"their initial values: {listed(refused, 3)}. If they are meant to, give --allow-missing GLOB. Else name "
            "the checkpoint too, and the script with --script.",
            Remedy(source="CHECKPOINT", script=str(script)),
        )
    built = _built(caught, None, replace(options, script=script))
    if initial:
        built.notes.append(f"--allow-missing left these at their initial values: {listed(initial, 200)}.")
    return built


def _build(checkpoint: Checkpoint, options: LoadOptions) -> Built:
    return _built(catch(Path(options.script or ""), options.script_args, watch_weights=False), checkpoint, options)


def _built(caught: Caught, checkpoint: Checkpoint | None, options: LoadOptions) -> Built:
    twin, arguments = replica_with(caught.module, caught.call.arguments)
    call, variables = replace(caught.call, arguments=arguments), _variables(caught)
    witness = checkpoint or _loaded_by_script(caught)
    builder = Builder(caught.constructors, caught.flags.parsed, variables, caught.flags.that_give)
    around = Surroundings(
        stored_settings(checkpoint, options) if checkpoint else {},
        caught.holdings,
        call,
        caught.is_training,
        comparison=Comparison(caught.module, builder, witness, options) if witness else None,
        batch=batch_of(call, caught.is_training, variables | caught.flags.parsed),
    )
    built = build(twin, checkpoint, options, around)
    built.evidence.insert(
        0, f"The model is the {type(caught.module).__name__} that the script calls at {caught.place}."
    )
    constructed = caught.constructors.of(unwrapped(caught.module))
    if constructed and isinstance(built.module, Adapter) and not (witness and pickled_module(witness)):
        stored = stored_names(witness, options) if witness else ()
        with guarded([str(options.script)]):
            rivals = Rivals(built.module, constructed[0], caught.flags, options)
            built.evidence += rivals.check(stored, around.batch, built.context_length or 2)
    if options.tokenizer is None:
        found = _tokenizer(caught, call, built, checkpoint)
        built.find_tokenizer = lambda: found
    starts = built.start_ids
    built.start_ids = lambda vocabulary: starts(vocabulary) or newline_ids(vocabulary)
    return built


def _variables(caught: Caught) -> Values:
    """The script's own plain variables, and the fields of its config."""
    found: Values = {}
    for name, value in caught.holdings:
        if "." not in name:
            for inner, plain in plain_values({name: value}, set(), depth=2 if name.lower() in _CONFIGS else 0):
                found.setdefault(inner, []).append(plain)
    return found


def _loaded_by_script(caught: Caught) -> Checkpoint | None:
    """The last checkpoint that the script read with the shapes of its model's weights, for what else it stores."""
    shapes = {weight.shape for weight in caught.module.parameters()}
    for path in reversed(caught.files_loaded):
        with suppress(KvportError, OSError):
            checkpoint = read_checkpoint(path, verify=False)
            if shapes <= {tensor.shape for tensor in checkpoint.weights.values()}:
                return checkpoint
    return None


def _tokenizer(caught: Caught, call: FirstCall, built: Built, checkpoint: Checkpoint | None) -> Vocabulary | None:
    with torch.no_grad():
        width = built.module(torch.zeros(1, 2, dtype=torch.long)).shape[-1]
    ids: Tensor | None = call.arguments.get(call.ids_name or "")
    first_ids = [] if ids is None else torch.atleast_2d(ids)[:, 0].tolist()
    folders, find_elsewhere = checkpoint.folders if checkpoint else [], built.find_tokenizer
    return script_tokenizer(caught.holdings, first_ids, width, lambda: tokenizers.find(folders) or find_elsewhere())


def _settings(checkpoint: Checkpoint, options: LoadOptions) -> dict[str, Any]:
    return stored_settings(checkpoint, options)


FAMILY = Family("custom", lambda _: True, _settings, _build, ALONE | {"script", "base_model"})
