"""Causal language models of the transformers library, which is imported only when one is built."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from kvport_models import hub, tokenizers
from kvport_models.checkpoint import Checkpoint
from kvport_models.errors import LoadError, explained, require_library
from kvport_models.families.generation import sampling_defaults, unapplied
from kvport_models.family import Built, Family
from kvport_models.limits import budget, check_claims
from kvport_models.loaded import Vocabulary
from kvport_models.mapped import widened_on_use
from kvport_models.options import LoadOptions
from kvport_models.reading.formats import read_settings
from kvport_models.reading.names import shared_prefixes, without_prefix
from kvport_models.settings import check_names
from kvport_models.strict import check_shapes, is_mask, judge, refuse_quantized

OPTIONS = frozenset({"overrides", "base_model", "allow_missing", "ignore_key", "trust_remote_code"})
_CONTEXT_NAMES = ("max_position_embeddings", "n_positions", "max_seq_len", "context_length", "max_target_positions")
_UNSTATED_CONTEXT = 2048
_TAKEN = "kvport takes decoder-only (causal) language models, such as GPT-2 and Llama."


class Logits(nn.Module):
    """A transformers model's plain forward pass."""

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
        return self.repository.name if self.repository else str(self.folder)

    def find_tokenizer(self) -> Vocabulary | None:
        if not self.repository:
            return tokenizers.find([self.folder, *self.others])
        place = self.repository
        if place.subfolder and not place.download("tokenizer_config.json"):
            place = replace(place, subfolder=None)
        return tokenizers.from_pretrained(place.name, **place.keywords)


def base_of(checkpoint: Checkpoint, options: LoadOptions) -> Base:
    """The model that --base-model names, or else the checkpoint's own folder."""
    if not options.base_model:
        config = checkpoint.beside("config.json")
        return Base(config.parent if config else checkpoint.folder, checkpoint.repository, tuple(checkpoint.folders))
    if Path(options.base_model).is_dir():
        return Base(Path(options.base_model))
    if name := hub.name_of(options.base_model):
        place = () if checkpoint.repository else (options.revision, options.subfolder)
        repository = hub.Repository(name, *place)
        return Base(repository.download_config(), repository)
    raise LoadError(f"--base-model {options.base_model} is no folder, and a hub name has the form owner/name.")


def skeleton(base: Base, weights: dict[str, Tensor], options: LoadOptions, packing: int = 1) -> Any:
    """The model with no weights. `packing` is the most weights that one stored value can hold."""
    require_library("transformers", f"The transformers model {base.name}")
    import transformers

    _check_config(base, options)
    trust = options.trust_remote_code
    place = {"trust_remote_code": trust, **(base.repository.keywords if base.repository else {})}
    with explained(f"transformers cannot build a causal language model from {base.name}"), _quiet():
        config = transformers.AutoConfig.from_pretrained(base.name, **place)
        if options.overrides:
            check_names(options.overrides, {*config.to_dict(), *config.attribute_map})
            config = transformers.AutoConfig.from_pretrained(base.name, **place, **options.overrides)
        require_decoder(config, base.name)
        sees = _sees_images(config) and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        kind = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
        with torch.device("meta"), budget(weights, packing):
            return kind.from_config(config, trust_remote_code=trust, attn_implementation="eager")


def require_decoder(config: Any, name: str) -> None:
    from transformers import MODEL_FOR_MASKED_LM_MAPPING

    if getattr(config, "is_encoder_decoder", False):
        raise LoadError(f"{name} is an encoder-decoder model ({config.model_type}). {_TAKEN}")
    decodes = any(re.search("CausalLM|LMHead", kind) for kind in config.architectures or ())
    if type(config) in MODEL_FOR_MASKED_LM_MAPPING and not (decodes or getattr(config, "is_decoder", False)):
        raise LoadError(f"{name} is an encoder ({config.model_type}), which does not predict the next token. {_TAKEN}")


def without_images(built: Built) -> Built:
    """Of a vision-language model, keep only the parts that text goes through."""
    whole: Any = built.module
    if not isinstance(whole, Logits) or not _sees_images(whole.model.config):
        return built
    ids = torch.arange(1, 6)[None]
    with explained("The text model of this vision-language model cannot be run"), torch.no_grad():
        text = TextLogits(whole.model).eval()
        # Some models do more to their logits than the head does.
        module = text if torch.equal(text(ids), whole(ids)) else whole
    note = "This is a vision-language model. Only its text model is exported: images are left out."
    return replace(built, module=module, notes=[*built.notes, note])


def _sees_images(config: Any) -> bool:
    return getattr(config, "vision_config", None) is not None


def filled(empty: Any, weights: dict[str, Tensor], options: LoadOptions) -> tuple[Any, list[str]]:
    """A model like `empty` that holds `weights`, and the notes. transformers knows its own older tensor names."""
    expected = empty.state_dict()
    weights = _unwrapped(weights, expected)
    refuse_quantized(weights, expected)
    with explained("transformers cannot load these weights", "Check that config.json belongs to them."), _quiet():
        model, report = type(empty).from_pretrained(
            None,
            config=empty.config,
            state_dict=widened_on_use({name: _aligned(tensor) for name, tensor in weights.items()}),
            dtype=torch.float32,
            attn_implementation="eager",
            experts_implementation="eager",
            use_kernels=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    check_shapes(sorted(report["mismatched_keys"]))
    unused = [name for name in report["unexpected_keys"] if not _is_stored_mask(name, weights, model.base_model_prefix)]
    return model.requires_grad_(False), judge(report["missing_keys"], unused, weights, model.state_dict(), options)


def generation_config(base: Base) -> dict[str, Any]:
    """What the model's publisher stated, without the library's own defaults."""
    from transformers import GenerationConfig

    if (base.folder / "generation_config.json").exists():
        return read_settings(base.folder / "generation_config.json")
    known = vars(GenerationConfig())
    return {name: value for name, value in read_settings(base.folder / "config.json").items() if name in known}


def with_conventions(model: Any, generation: dict[str, Any], options: LoadOptions, notes: list[str]) -> Built:
    """The context length, special ids and sampling defaults that a model's two configs give."""
    text = model.config.get_text_config()
    lengths = [getattr(text, name, None) for name in _CONTEXT_NAMES]
    context = next((length for length in lengths if isinstance(length, int) and length > 0), options.context)
    if context is None:
        notes = [*notes, f"The config states no context length, so it is {_UNSTATED_CONTEXT}. --context sets another."]

    def special(name: str) -> list[int]:
        value = generation.get(name, getattr(text, name, None))
        return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]

    return Built(
        Logits(model).eval(),
        context or _UNSTATED_CONTEXT,
        start_ids=lambda vocabulary: (special("bos_token_id") or vocabulary.start_ids or special("eos_token_id"))[:1],
        eos_ids=lambda vocabulary: special("eos_token_id") or vocabulary.eos_ids,
        defaults=sampling_defaults(generation, special("eos_token_id")),
        notes=[*notes, *unapplied(generation)],
    )


def settings(checkpoint: Checkpoint, options: LoadOptions) -> dict[str, Any]:
    return {**read_settings(base_of(checkpoint, options).folder / "config.json"), **options.overrides}


def _check_config(base: Base, options: LoadOptions) -> None:
    from transformers import CONFIG_MAPPING

    stated = {**read_settings(base.folder / "config.json"), **options.overrides}
    check_claims(stated)
    if stated.get("quantization_config"):
        raise LoadError(f"{base.name} has a quantization_config, which is not supported. Export its float original.")
    if stated.get("auto_map") and not options.trust_remote_code and str(stated.get("model_type")) not in CONFIG_MAPPING:
        raise LoadError(f"{base.name} comes with its own Python code. If you trust it, pass --trust-remote-code.")


def _unwrapped(weights: dict[str, Tensor], expected: dict[str, Tensor]) -> dict[str, Tensor]:
    """Without the name under which a training wrapper held the model. transformers renames the others by itself."""
    renamed = [without_prefix(weights, prefix) for prefix in shared_prefixes(weights)]
    best = max(renamed, key=lambda one: sum(name in expected for name in one))
    return best if sum(name in expected for name in best) > 1 else weights


def _aligned(tensor: Tensor) -> Tensor:
    """A float32 weight is used where it lies in the mapped file, unless an old format put it at an odd address."""
    return tensor.clone() if tensor.data_ptr() % tensor.itemsize else tensor


def _is_stored_mask(name: str, weights: dict[str, Tensor], prefix: str) -> bool:
    stored = weights.get(name, weights.get(name.removeprefix(f"{prefix}.")))
    return stored is not None and is_mask(name, stored)


@contextmanager
def _quiet() -> Iterator[None]:
    """transformers would print a progress bar, and a report of the keys that `judge` reports."""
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
    model, notes = filled(skeleton(base, checkpoint.weights, options), checkpoint.weights, options)
    built = with_conventions(model, generation_config(base), options, notes)
    built.find_tokenizer = base.find_tokenizer
    return built


FAMILY = Family("transformers", _recognises, settings, _build, OPTIONS)
