"""Takes the model alive from the user's script, with the script's weights or with a checkpoint's.

`execution` runs the script. Meanwhile `flags`, `initial_weights` and `output_tracking` watch it. Afterwards `trials`
tests its settings on its `first_batch`, and `tokenizer` finds its tokenizer.
"""

from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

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
from kvport_models.user_code.building import USER_CODE_OPTIONS, ModuleInfo, build
from kvport_models.user_code.calling import FirstCall, Wrapper
from kvport_models.user_code.cpu import cpu_copy_with, unwrapped
from kvport_models.user_code.evidence.comparison import BuildRecord, Comparison, pickled_module, stored_names
from kvport_models.user_code.evidence.module_settings import Values, plain_values
from kvport_models.user_code.evidence.variables import variables_in
from kvport_models.user_code.from_script.execution import ScriptRun, run_script
from kvport_models.user_code.from_script.first_batch import batch_of
from kvport_models.user_code.from_script.initial_weights import never_loaded
from kvport_models.user_code.from_script.tokenizer import script_tokenizer
from kvport_models.user_code.from_script.trials import SettingTrials
from kvport_models.user_code.running import guarded

SELF_LOADING_OPTIONS = USER_CODE_OPTIONS | {"script_args", "allow_missing", "ignore_setting"}
"""The options of a script that loads its own weights."""
_CONFIGS = ("args", "config", "cfg", "conf", "opt", "opts", "flags", "hparams", "params", "h")


def build_self_loading(script: Path, options: LoadOptions) -> Built:
    """Build the model of a script that loads its own weights. Any that it never loads are refused."""
    script_run = run_script(script, options.script_args, watch_weights=True)
    initial = never_loaded(script_run.module)
    refused = [name for name in initial if not any(fnmatchcase(name, glob) for glob in options.allow_missing)]
    if refused:
        raise KvportError(
            f"At its first forward pass ({script_run.place}), {script} has not loaded these weights, which still hold "
            f"their initial values: {listed(refused, 3)}. If they are meant to, give --allow-missing GLOB. Else name "
            "the checkpoint too, and the script with --script.",
            Remedy(source="CHECKPOINT", script=str(script)),
        )
    built = _built(script_run, None, replace(options, script=script))
    if initial:
        built.notes.append(f"--allow-missing left these at their initial values: {listed(initial, 200)}.")
    return built


def _build(checkpoint: Checkpoint, options: LoadOptions) -> Built:
    return _built(run_script(Path(options.script or ""), options.script_args, watch_weights=False), checkpoint, options)


def _built(script_run: ScriptRun, checkpoint: Checkpoint | None, options: LoadOptions) -> Built:
    copied, arguments = cpu_copy_with(script_run.module, script_run.call.arguments)
    call, variables = replace(script_run.call, arguments=arguments), _variables(script_run)
    trained_checkpoint = checkpoint or _loaded_by_script(script_run)
    build_record = BuildRecord(script_run.constructors, script_run.flags.parsed, variables, script_run.flags.that_give)
    info = ModuleInfo(
        stored_settings(checkpoint, options) if checkpoint else {},
        script_run.variables,
        call,
        script_run.is_training,
        comparison=Comparison(script_run.module, build_record, trained_checkpoint, options)
        if trained_checkpoint
        else None,
        batch=batch_of(call, script_run.is_training, variables | script_run.flags.parsed),
    )
    built = build(copied, checkpoint, options, info)
    built.evidence.insert(
        0, f"The model is the {type(script_run.module).__name__} that the script calls at {script_run.place}."
    )
    constructed = script_run.constructors.of(unwrapped(script_run.module))
    if (
        constructed
        and isinstance(built.module, Wrapper)
        and not (trained_checkpoint and pickled_module(trained_checkpoint))
    ):
        stored = stored_names(trained_checkpoint, options) if trained_checkpoint else ()
        with guarded([str(options.script)]):
            trials = SettingTrials(built.module, constructed[0], script_run.flags, options)
            built.evidence += trials.check(stored, info.batch, built.context_length or 2)
    if options.tokenizer is None:
        found = _tokenizer(script_run, call, built, checkpoint)
        built.find_tokenizer = lambda: found
    starts = built.start_ids
    built.start_ids = lambda vocabulary: starts(vocabulary) or newline_ids(vocabulary)
    return built


def _variables(script_run: ScriptRun) -> Values:
    """Return the script's own plain variables, and the fields of its config."""
    found: Values = {}
    for name, value in script_run.variables:
        if "." not in name:
            for inner, plain in plain_values({name: value}, set(), depth=2 if name.lower() in _CONFIGS else 0):
                found.setdefault(inner, []).append(plain)
    return found


def _loaded_by_script(script_run: ScriptRun) -> Checkpoint | None:
    """Return the last checkpoint that the script read with its model's shapes, for the settings that it stores."""
    shapes = {weight.shape for weight in script_run.module.parameters()}
    for path in reversed(script_run.files_loaded):
        with suppress(KvportError, OSError):
            checkpoint = read_checkpoint(path, verify=False)
            if shapes <= {tensor.shape for tensor in checkpoint.weights.values()}:
                return checkpoint
    return None


def _tokenizer(
    script_run: ScriptRun, call: FirstCall, built: Built, checkpoint: Checkpoint | None
) -> Vocabulary | None:
    with torch.no_grad():
        width = built.module(torch.zeros(1, 2, dtype=torch.long)).shape[-1]
    ids: Tensor | None = call.arguments.get(call.ids_name or "")
    is_length_first = isinstance(built.module, Wrapper) and built.module.convention.layout == "length_first"
    first_ids = [] if ids is None else torch.atleast_2d(ids.t() if is_length_first else ids)[:, 0].tolist()
    folders, find_elsewhere = checkpoint.folders if checkpoint else [], built.find_tokenizer
    stored = variables_in([{str(key): value for key, value in checkpoint.contents.items()}]) if checkpoint else []
    return script_tokenizer(
        script_run.variables, stored, first_ids, width, lambda: tokenizers.find(folders) or find_elsewhere()
    )


FAMILY = Family("custom", lambda _: True, stored_settings, _build, SELF_LOADING_OPTIONS | {"script", "base_model"})
