"""Builds an adapter's base model, and gives it the tokenizer and the end tokens that were saved with the adapter."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from torch import nn

from kvport_common.errors import KvportError, Remedy
from kvport_models.adapters.adapter import Adapter, load_and_merge, read_adapter
from kvport_models.checkpoints.checkpoint import Checkpoint
from kvport_models.checkpoints.formats import read_settings
from kvport_models.families.huggingface import model_config, pretrained
from kvport_models.families.huggingface.generation import token_ids
from kvport_models.options import LoadOptions
from kvport_models.results import Built, Vocabulary
from kvport_models.weights import stored_loss

BuildBase = Callable[[Checkpoint, LoadOptions], tuple[str, Built]]


def build_adapted(checkpoint: Checkpoint, options: LoadOptions, build_base: BuildBase) -> tuple[str, Built]:
    """Build the adapter's base model and merge the adapter into it. Returns the base's family with the model."""
    adapter = read_adapter(checkpoint, options)
    _require_float_base_if_rewritten(adapter)
    is_one_file = adapter.base.path == checkpoint.path
    try:  # In one file, a stored loss is that of the model with its adapter.
        base = stored_loss.without_losses(adapter.base) if is_one_file else adapter.base
        family, built = build_base(base, adapter.base_options)
    except KvportError as error:
        if error.remedy and error.remedy.source and not is_one_file:  # The source is the adapter, and must stay.
            error.remedy = Remedy(base_model=error.remedy.source)
        raise
    model = built.module
    if isinstance(built.module, pretrained.Logits):
        model = _as_trained(built.module.model, adapter.weights)
        built.module = pretrained.Logits(model).eval()
    own = None
    if not is_one_file:
        origin = adapter.base.repository.name if adapter.base.repository else adapter.base.path
        built.notes += [f"The base model is {origin}.", *adapter.base.notes]
        own = _own_tokenizer(checkpoint) if options.tokenizer is None else None
        _prefer_own_conventions(built, own, checkpoint)
    load_and_merge(adapter, model, built, tokens=(own.size or 0) if own else 0)
    if is_one_file and built.stand_in:
        batch = stored_loss.validation_batch(checkpoint, built.context_length or 1)
        built.evidence += stored_loss.check(built.module, checkpoint, batch, options)
    return family, built


def with_base_settings(checkpoint: Checkpoint, options: LoadOptions) -> Checkpoint:
    """Return an adapter's checkpoint with what its base model stores, so that the user's code is built to match that.

    The base's losses are left out, since the adapter changes them.
    """
    base = stored_loss.without_losses(read_adapter(checkpoint, options).base)
    return replace(checkpoint, contents=base.contents | checkpoint.contents, above=(*checkpoint.above, *base.folders))


def _require_float_base_if_rewritten(adapter: Adapter) -> None:
    """Refuse PiSSA and its like on a quantized base: peft would quantize the rewritten weights with GPU layers."""
    config = adapter.base.beside("config.json")
    if adapter.rewrites_base and config and model_config.quantization(config.parent, adapter.base_options):
        raise KvportError(
            f"This adapter has init_lora_weights={adapter.config['init_lora_weights']}, which rewrites the weights of "
            "its base model, and these are quantized. Name the float original with --base-model.",
            Remedy(base_model="FLOAT_ORIGINAL"),
        )


def _as_trained(model: Any, names: Iterable[str]) -> Any:
    """Choose between a vision-language model and its text model, by which of them has the adapter's layers."""

    def fit(candidate: nn.Module) -> int:
        modules = dict(candidate.named_modules())
        paths = (name.split(".") for name in names)
        return sum(".".join(path[:depth]) in modules for path in paths for depth in range(1, len(path)))

    return max(filter(None, (model, pretrained.text_model(model))), key=fit)


def _own_tokenizer(checkpoint: Checkpoint) -> Vocabulary | None:
    on_hub = checkpoint.repository and checkpoint.repository.download("tokenizer_config.json")
    return pretrained.Base(
        checkpoint.folder, checkpoint.repository if on_hub else None, checkpoint.above
    ).find_tokenizer()


def _prefer_own_conventions(built: Built, own: Vocabulary | None, checkpoint: Checkpoint) -> None:
    """Put the adapter's tokenizer before the base's, and end a text at the end tokens of both."""
    find_in_base, ends_of_base = built.find_tokenizer, built.eos_ids
    generation = checkpoint.beside("generation_config.json")
    ends = token_ids("eos_token_id", read_settings(generation).get("eos_token_id")) if generation else []

    def find_tokenizer() -> Vocabulary | None:
        if own and own.chat_template:
            return own
        in_base = find_in_base()
        return replace(own, chat_template=in_base.chat_template) if own and in_base else own or in_base

    built.find_tokenizer = find_tokenizer
    built.eos_ids = lambda vocabulary: [*ends, *(own.eos_ids if own else []), *ends_of_base(vocabulary)]
