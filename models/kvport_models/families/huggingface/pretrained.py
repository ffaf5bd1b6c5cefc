"""Builds a transformers model from its config, and loads its weights strictly."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from kvport_common.errors import KvportError, Remedy, explained, require_library
from kvport_common.mapped import widened_on_use
from kvport_models import tokenizers
from kvport_models.checkpoints import hub
from kvport_models.checkpoints.checkpoint import Checkpoint
from kvport_models.checkpoints.formats import read_settings
from kvport_models.checkpoints.limits import size_limit
from kvport_models.checkpoints.prefixes import shared_prefixes, without_prefix
from kvport_models.families.huggingface import model_config, tasks
from kvport_models.families.huggingface.generation import (
    read_generation_config,
    sampling_defaults,
    token_ids,
    unapplied,
)
from kvport_models.families.interface import Family
from kvport_models.options import LoadOptions
from kvport_models.results import Built, Vocabulary
from kvport_models.weights import quantized
from kvport_models.weights.quantized.gptq import WORD_BITS
from kvport_models.weights.strict import check_keys, check_shapes, is_mask, refuse_quantized

OPTIONS = frozenset({"overrides", "base_model", "allow_missing", "ignore_key", "trust_remote_code"})


class Logits(nn.Module):
    """Calls a transformers model with no cache, and returns its logits."""

    model: Any

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor) -> Tensor:
        return self.model(input_ids=ids, use_cache=False, return_dict=True).logits


class TextLogits(nn.Module):
    """The text model and the head of a vision-language model."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.decoder, self.head = model.get_decoder(), model.get_output_embeddings()

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.decoder(input_ids=ids, use_cache=False, return_dict=True).last_hidden_state)


@dataclass(frozen=True)
class Base:
    """Where a model's config.json and tokenizer are."""

    folder: Path
    repository: hub.Repository | None = None
    others: tuple[Path, ...] = ()
    """More folders in which the tokenizer may be."""

    @property
    def name(self) -> str:
        """The hub name or the folder, for messages."""
        return self.repository.name if self.repository else str(self.folder)

    def find_tokenizer(self) -> Vocabulary | None:
        """Return the model's tokenizer, from the hub or from the first folder that has one."""
        if not self.repository:
            return tokenizers.find([self.folder, *self.others])
        place = self.repository
        if place.subfolder and not place.download("tokenizer_config.json"):
            place = replace(place, subfolder=None)
        return tokenizers.from_pretrained(place.name, **place.keywords)


def base_of(checkpoint: Checkpoint, options: LoadOptions) -> Base:
    """Return where the model that --base-model names is, or else the checkpoint's own folder."""
    if not options.base_model:
        config = checkpoint.beside("config.json")
        return Base(config.parent if config else checkpoint.folder, checkpoint.repository, tuple(checkpoint.folders))
    if Path(options.base_model).is_dir():
        return Base(Path(options.base_model))
    if name := hub.name_of(options.base_model):
        place = () if checkpoint.repository else (options.revision, options.subfolder)
        repository = hub.Repository(name, *place)
        return Base(repository.download_config(), repository)
    raise KvportError(
        f"--base-model {options.base_model} is no folder, and a hub name has the form owner/name.",
        Remedy(base_model="NAME_OR_FOLDER"),
    )


def empty_model(base: Base, weights: dict[str, Tensor], options: LoadOptions, packing: int = 1) -> Any:
    """Build the model with no weights. `packing` is the most weights that one stored value can hold."""
    require_library("transformers", f"The transformers model {base.name}")
    import transformers

    with explained(f"transformers cannot build a causal language model from {base.name}"), _quiet():
        revision = base.repository.keywords if base.repository else {}
        config = model_config.load(base.folder, base.name, revision, options)
        tasks.require_decoder(config, base.name)
        has_vision = _has_vision(config) and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        kind = transformers.AutoModelForImageTextToText if has_vision else transformers.AutoModelForCausalLM
        code = model_config.code_arguments(config, kind.__name__, revision, options)
        with torch.device("meta"), size_limit(weights, packing):
            empty = kind.from_config(config, attn_implementation="eager", **code)
    if "architectures" not in options.overrides:
        tasks.require_saved_as_generator(empty, weights, base.folder, base.name)
    return empty


def without_images(built: Built) -> Built:
    """Keep only the parts of a vision-language model that text goes through."""
    whole: Any = built.module
    if not isinstance(whole, Logits) or not _has_vision(whole.model.config):
        return built
    ids = torch.arange(1, 6)[None]
    with explained("The text model of this vision-language model cannot be run"), torch.no_grad():
        text = TextLogits(whole.model).eval()
        # Some models do more to their logits than the head does.
        module = text if torch.equal(text(ids), whole(ids)) else whole
    note = "This is a vision-language model. Only its text model is exported: images are left out."
    return replace(built, module=module, notes=[*built.notes, note])


def _has_vision(config: Any) -> bool:
    return getattr(config, "vision_config", None) is not None


def text_model(model: Any) -> Any:
    """Return the causal language model that AutoModelForCausalLM makes of a vision-language model, or None.

    It shares the decoder and the head, under the names that they have in a model for text alone.
    """
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM

    config = model.config.get_text_config()
    if not _has_vision(model.config) or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return None
    with torch.device("meta"), _quiet():
        text = AutoModelForCausalLM.from_config(config, attn_implementation="eager", experts_implementation="eager")
    setattr(text, text.base_model_prefix, model.get_decoder())
    text.set_output_embeddings(model.get_output_embeddings())
    return None if any(weight.is_meta for weight in text.parameters()) else text.eval()


def load_weights(empty: Any, stored: quantized.Unpacked, options: LoadOptions) -> tuple[Any, list[str]]:
    """Load the weights into a model like `empty`, and return it with the notes. transformers knows older names."""
    expected = empty.state_dict()
    weights = _unwrapped(stored.plain | quantized.placeholders(stored, empty), expected)
    refuse_quantized(weights, expected)
    with explained("transformers cannot load these weights", "Check that config.json belongs to them."), _quiet():
        model, report = type(empty).from_pretrained(
            None,
            config=empty.config,
            state_dict=widened_on_use({name: _memory_aligned(tensor) for name, tensor in weights.items()}),
            dtype=torch.float32,
            attn_implementation="eager",
            experts_implementation="eager",
            use_kernels=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    check_shapes(sorted(report["mismatched_keys"]))
    unused = [name for name in report["unexpected_keys"] if not _is_stored_mask(name, weights, model.base_model_prefix)]
    unused = [name for name in unused if not (stored.quantized and _is_zero_bias(name, weights))]
    tasks.require_no_other_head([name for name in unused if not any(fnmatchcase(name, g) for g in options.ignore_key)])
    notes = check_keys(report["missing_keys"], unused, weights, model.state_dict(), options)
    return model.requires_grad_(False), notes + quantized.keep_codes(model, stored)


def with_conventions(model: Any, generation: dict[str, Any], options: LoadOptions, notes: list[str]) -> Built:
    """Give a model the context length, special ids and sampling defaults that its two configs state."""
    text = model.config.get_text_config()
    context, origin = model_config.context_length(text, options.context)
    starts, ends = (
        token_ids(name, generation.get(name, getattr(text, name, None))) for name in ("bos_token_id", "eos_token_id")
    )
    return Built(
        Logits(model).eval(),
        context,
        start_ids=lambda vocabulary: (starts or vocabulary.start_ids or ends)[:1],
        eos_ids=lambda vocabulary: ends or vocabulary.eos_ids,
        defaults=sampling_defaults(generation, ends),
        notes=[*notes, *unapplied(generation)],
        context_origin=origin or Built.context_origin,
    )


def from_folder(model: Any, base: Base, options: LoadOptions, notes: list[str]) -> Built:
    """Give a loaded model the generation config and the tokenizer of its folder."""
    built = with_conventions(model, read_generation_config(base.folder), options, notes)
    built.find_tokenizer = base.find_tokenizer
    has_code = any(name.startswith("AutoModel") for name in getattr(model.config, "auto_map", None) or ())
    if has_code and not options.trust_remote_code:
        built.evidence.append(
            f"The architecture is transformers' own {type(model).__name__}, chosen by model_type. The model also comes "
            "with code, which was not run: --trust-remote-code exports that instead."
        )
    return built


def _settings(checkpoint: Checkpoint, options: LoadOptions) -> dict[str, Any]:
    return {**read_settings(base_of(checkpoint, options).folder / "config.json"), **options.overrides}


def _unwrapped(weights: dict[str, Tensor], expected: dict[str, Tensor]) -> dict[str, Tensor]:
    """Drop the prefix of a training wrapper. transformers renames the rest by itself."""
    renamed = [without_prefix(weights, prefix) for prefix in shared_prefixes(weights)]
    best = max(renamed, key=lambda one: sum(name in expected for name in one))
    return best if sum(name in expected for name in best) > 1 else weights


def _memory_aligned(tensor: Tensor) -> Tensor:
    """Copy a tensor that an old format put at an odd address. Others are used where they lie in the mapped file."""
    return tensor.clone() if tensor.data_ptr() % tensor.itemsize else tensor


def _is_stored_mask(name: str, weights: dict[str, Tensor], prefix: str) -> bool:
    stored = weights.get(name, weights.get(name.removeprefix(f"{prefix}.")))
    return stored is not None and is_mask(name, stored)


def _is_zero_bias(name: str, weights: dict[str, Tensor]) -> bool:
    """Return whether this is a bias of zeros, which some quantizers store for every layer."""
    return name.endswith(".bias") and name in weights and not weights[name].any()


@contextmanager
def _quiet() -> Iterator[None]:
    """Hide transformers' progress bar, and its report of the keys that `check_keys` reports."""
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def _recognises(checkpoint: Checkpoint) -> bool:
    config = checkpoint.beside("config.json")
    trained_elsewhere = any(key in checkpoint.contents for key in ("model_args", "cfg", "config"))
    return not trained_elsewhere and config is not None and "model_type" in read_settings(config)


def _build(checkpoint: Checkpoint, options: LoadOptions) -> Built:
    base = base_of(checkpoint, options)
    scheme = model_config.quantization(base.folder, options)
    empty = empty_model(base, checkpoint.weights, options, packing=WORD_BITS if scheme else 1)
    model, notes = load_weights(empty, quantized.read(checkpoint.weights, scheme), options)
    return from_folder(model, base, options, notes)


def _dumped(checkpoint: Checkpoint, options: LoadOptions) -> dict[str, Tensor]:
    scheme = model_config.quantization(base_of(checkpoint, options).folder, options)
    return quantized.dumped(quantized.read(checkpoint.weights, scheme))


FAMILY = Family("transformers", _recognises, _settings, _build, OPTIONS, _dumped)
