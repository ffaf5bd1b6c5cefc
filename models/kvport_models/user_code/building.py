"""Finishes any module of the user's: loads its weights, merges an adapter, and finds its call and its context."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeGuard

import torch
from torch import nn

from kvport_common.errors import KvportError, Remedy, explained
from kvport_common.mapped import move_to_disk
from kvport_models import adapters
from kvport_models.checkpoints import hub
from kvport_models.checkpoints.checkpoint import Checkpoint
from kvport_models.families.huggingface import pretrained, tasks
from kvport_models.options import LoadOptions
from kvport_models.results import Built
from kvport_models.user_code.calling import FirstCall, Wrapper, wrap
from kvport_models.user_code.evidence import context_length
from kvport_models.user_code.evidence.comparison import NOTHING_STORED, Comparison
from kvport_models.user_code.evidence.context_length import ContextLength
from kvport_models.weights import quantized, stored_loss
from kvport_models.weights.strict import copy_weights_into

USER_CODE_OPTIONS = frozenset({"logits", "ignore_key"})
"""The options that apply to any module of the user's."""
_UNSTATED_CONTEXT = 1024


@dataclass(frozen=True)
class ModuleInfo:
    """What is known of a module from the code and the checkpoint around it."""

    settings: dict[str, Any] = field(default_factory=dict)
    variables: list[tuple[str, Any]] = field(default_factory=list)
    """The variables of the script or the file that made it."""
    call: FirstCall | None = None
    is_training: bool = False
    keywords: dict[str, Any] = field(default_factory=dict)
    """Arguments for every call of its forward pass."""
    comparison: Comparison | None = None
    """Compares its settings with those of the checkpoint that its weights come from."""
    batch: stored_loss.Batch | None = None
    """The text that its script began with."""


def is_pretrained(module: Any) -> TypeGuard[Any]:
    """Return whether this is a transformers model, without importing the library."""
    return any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)


def build(module: Any, checkpoint: Checkpoint | None, options: LoadOptions, info: ModuleInfo) -> Built:
    """Load, check and wrap `module`, which is on the CPU, in float32, and ours to change.

    A checkpoint's weights replace its own.
    """
    quantized.require_no_live_layers(module)
    comparison = info.comparison
    try:
        notes, adapter = _fill(module, checkpoint, options) if checkpoint else ([], None)
    except KvportError as mismatch:
        raise (comparison.explain(mismatch) if comparison else mismatch) from mismatch.__cause__
    if options.base_model and adapter is None:
        raise KvportError(
            "--base-model does not apply to your own code, unless the checkpoint is an adapter. Leave it out.",
            Remedy(base_model=None),
        )
    evidence = comparison.require_agreement() if comparison else [NOTHING_STORED] if info.call else []
    _prepare(module)
    if checkpoint:
        move_to_disk(module)
    model = module.get_base_model() if adapters.is_peft(module) else module
    if not options.model:
        tasks.require_generating_class(model)
    is_library = is_pretrained(model) and hasattr(model, "generation_config") and not options.model
    built = (_pretrained(model, options) if is_library else None) or _custom(model, options, info)
    if adapter:
        adapters.load_and_merge(adapter, model, built)
    elif adapters.is_peft(module):
        adapters.merge(module, built)
    if comparison:
        batch = info.batch or stored_loss.validation_batch(comparison.checkpoint, built.context_length or 1)
        built.evidence += stored_loss.check(built.module, comparison.checkpoint, batch, options)
    built.notes[:0], built.evidence[:0] = notes, evidence
    return built


def _fill(module: Any, checkpoint: Checkpoint, options: LoadOptions) -> tuple[list[str], adapters.Adapter | None]:
    """Load the checkpoint's weights. Returns the notes, and an adapter that is still to be merged."""
    with explained(f"The weights cannot be loaded into this {type(module).__name__}"):
        if adapters.is_peft(module) and checkpoint.path.name in hub.ADAPTER_FILES:
            adapters.load_into(module, adapters.adapter_weights(checkpoint))
            return [], None
        if not adapters.is_adapter(checkpoint) or adapters.has_factors(module.state_dict()):
            return copy_weights_into(module, checkpoint.weights, options), None
        adapter = adapters.read_adapter(checkpoint, options)
        return copy_weights_into(module, adapter.base.weights, options), adapter


def _prepare(module: nn.Module) -> None:
    """Switch to eval mode with no gradients, and any transformers model inside to its plain, uncached code."""
    module.eval()
    for parameter in module.parameters():
        parameter.requires_grad = False
    for inner in module.modules():
        if is_pretrained(inner):
            inner.set_attn_implementation("eager")
            inner.set_experts_implementation("eager")
            inner.config.use_cache = False


def _pretrained(model: Any, options: LoadOptions) -> Built | None:
    """Build a transformers model. Returns None for a subclass that does not take the library's arguments."""
    if getattr(model.config, "is_encoder_decoder", False):
        tasks.require_decoder(model.config, f"This {type(model).__name__}")
    built = pretrained.with_conventions(model, model.generation_config.to_diff_dict(), options, [])
    try:
        with torch.no_grad():
            built.module(torch.zeros(1, 2, dtype=torch.long))
    except (TypeError, AttributeError):
        return None
    if origin := model.name_or_path:
        name = hub.name_of(origin)
        built.find_tokenizer = pretrained.Base(Path(origin), hub.Repository(name) if name else None).find_tokenizer
    return built


def _custom(model: nn.Module, options: LoadOptions, info: ModuleInfo) -> Built:
    """Find how any other module is called, and its context length."""
    stated = context_length.in_settings(model, {} if info.call else info.settings)
    named = [*filter(None, [stated, context_length.in_settings(model, info.settings)])]
    named += context_length.in_variables(info.variables, info.is_training)
    if likely := options.context or next((found.length for found in named), None):
        with explained(
            f"This {type(model).__name__} cannot take {likely:,} tokens", "Give --context N.", Remedy(context="N")
        ):
            context_length.make_room(model, likely)
    wrapper, unsimplified, evidence = wrap(model, info.keywords, likely, info.call, options)
    built = Built(wrapper, None, evidence=evidence, unsimplified=unsimplified)
    limits = []
    if longest := wrapper.convention.longest:
        limits.append(
            ContextLength(longest, "all that the model's cache, or an argument from the script, has room for")
        )
        if (options.context or 0) > longest:
            message = f"--context {options.context:,} is more than {longest:,}, which is {limits[0].origin}."
            raise KvportError(message, Remedy(context=longest))
    if trained := info.comparison and info.comparison.length():
        limits.append(ContextLength(trained, "the length that the checkpoint stores"))
    found = stated if stated and not info.call else _context(wrapper, named, info)
    found = min(filter(None, [found, *limits]), key=lambda one: one.length, default=None)
    if options.context or found:
        built.context_length = _whole_chunks(options.context or (found.length if found else 0), wrapper)
        built.context_origin = found.origin if found else built.context_origin
    return built


def _context(wrapper: Wrapper, named: list[ContextLength], info: ModuleInfo) -> ContextLength | None:
    """Choose the context length of a script's model. Learned positions set it, whatever the variables are called."""
    if table := context_length.position_table(wrapper):
        named = [found for found in named if found.length == table.length] or [table]
    elif not named and info.call:
        ids = info.call.ids
        length_first = wrapper.convention.layout == "length_first"
        length = ids.shape[0 if length_first else -1] if ids is not None and ids.ndim else 1
        is_whole = info.is_training and length > 1 and not wrapper.convention.state_name
        default = ContextLength(_UNSTATED_CONTEXT, "kvport's default, as the script states none")
        named = [ContextLength(length, "the length that the script trains on") if is_whole else default]
    return next(iter(named), None)


def _whole_chunks(length: int, wrapper: Wrapper) -> int:
    """Round a length down to whole chunks, so that padding never takes a text past the context."""
    return length - length % wrapper.chunk or length
