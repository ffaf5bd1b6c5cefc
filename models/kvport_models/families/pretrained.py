"""Causal language models of the transformers library, which is imported only when one is built."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from kvport_models import hub, tokenizers
from kvport_models.checkpoint import Checkpoint
from kvport_models.errors import LoadError, explained
from kvport_models.family import Built, Family
from kvport_models.limits import budget, check_claims
from kvport_models.loaded import Vocabulary
from kvport_models.mapped import widened_on_use
from kvport_models.options import LoadOptions
from kvport_models.reading.formats import read_json
from kvport_models.settings import check_names
from kvport_models.strict import check_shapes, is_mask, judge

OPTIONS = frozenset({"overrides", "base_model", "allow_missing", "ignore_key", "trust_remote_code"})
_CONTEXT_NAMES = ("max_position_embeddings", "n_positions", "max_seq_len", "context_length", "max_target_positions")
_LIBRARY_TOP_K = 50  # What transformers samples with where a generation config is silent.
_UNSTATED_CONTEXT = 2048
_SAMPLING = ("max_new_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty")


class Logits(nn.Module):
    """A transformers model's plain forward pass."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor) -> Tensor:
        return self.model(input_ids=ids, use_cache=False, return_dict=True).logits


@dataclass(frozen=True)
class Base:
    """Where a model's config.json and tokenizer are."""

    folder: Path
    hub_name: str | None = None

    @property
    def name(self) -> str:
        return self.hub_name or str(self.folder)

    def find_tokenizer(self) -> Vocabulary | None:
        return tokenizers.resolve(self.hub_name) if self.hub_name else tokenizers.find([self.folder])


def base_of(checkpoint: Checkpoint, options: LoadOptions) -> Base:
    """The model that --base-model names, or else the checkpoint's own folder."""
    if not options.base_model:
        return Base(checkpoint.folder, checkpoint.hub_name)
    if Path(options.base_model).is_dir():
        return Base(Path(options.base_model))
    if name := hub.name_of(options.base_model):
        return Base(hub.download_config(name), name)
    raise LoadError(f"--base-model {options.base_model} is no folder, and a hub name has the form owner/name.")


def skeleton(base: Base, weights: dict[str, Tensor], options: LoadOptions, packing: int = 1) -> Any:
    """The model with no weights. `packing` is the most weights that one stored value can hold."""
    from transformers import AutoConfig, AutoModelForCausalLM

    _check_config(base, options)
    trust = options.trust_remote_code
    with explained(f"transformers cannot build a causal language model from {base.name}"), _quiet():
        config = AutoConfig.from_pretrained(base.name, trust_remote_code=trust)
        if options.overrides:
            check_names(options.overrides, {*config.to_dict(), *config.attribute_map})
            config = AutoConfig.from_pretrained(base.name, trust_remote_code=trust, **options.overrides)
        with torch.device("meta"), budget(weights, packing):
            return AutoModelForCausalLM.from_config(config, trust_remote_code=trust, attn_implementation="eager")


def filled(empty: Any, weights: dict[str, Tensor], options: LoadOptions) -> tuple[Any, list[str]]:
    """A model like `empty` that holds `weights`, and the notes. transformers knows its own older tensor names."""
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
    path = base.folder / "generation_config.json"
    return read_json(path if path.exists() else base.folder / "config.json")


def with_conventions(model: Any, generation: dict[str, Any], options: LoadOptions, notes: list[str]) -> Built:
    """The context length, special ids and sampling defaults that a model's two configs give."""
    text = model.config.get_text_config()
    lengths = [getattr(text, name, None) for name in _CONTEXT_NAMES]
    context = next((length for length in lengths if isinstance(length, int) and length > 0), options.context)
    if context is None:
        notes = [*notes, f"The config states no context length, so it is {_UNSTATED_CONTEXT}. --context sets another."]
    stated = {"top_k": _LIBRARY_TOP_K} | {
        name: generation[name] for name in _SAMPLING if generation.get(name) is not None
    }
    defaults = {name: value for name, value in stated.items() if value}
    if generation.get("do_sample") is False:
        defaults["temperature"] = 0.0

    def special(name: str) -> list[int]:
        value = generation.get(name, getattr(text, name, None))
        return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]

    return Built(
        Logits(model).eval(),
        context or _UNSTATED_CONTEXT,
        start_ids=lambda vocabulary: (special("bos_token_id") or vocabulary.start_ids or special("eos_token_id"))[:1],
        eos_ids=lambda vocabulary: special("eos_token_id") or vocabulary.eos_ids,
        defaults={**defaults, "overflow": "stop"},
        notes=notes,
    )


def settings(checkpoint: Checkpoint, options: LoadOptions) -> dict[str, Any]:
    return {**read_json(base_of(checkpoint, options).folder / "config.json"), **options.overrides}


def _check_config(base: Base, options: LoadOptions) -> None:
    from transformers import CONFIG_MAPPING

    stated = {**read_json(base.folder / "config.json"), **options.overrides}
    check_claims(stated)
    if stated.get("quantization_config"):
        raise LoadError(f"{base.name} has a quantization_config, which is not supported. Export its float original.")
    if stated.get("auto_map") and not options.trust_remote_code and str(stated.get("model_type")) not in CONFIG_MAPPING:
        raise LoadError(f"{base.name} comes with its own Python code. If you trust it, pass --trust-remote-code.")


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
    config = checkpoint.folder / "config.json"
    trained_elsewhere = any(key in checkpoint.contents for key in ("model_args", "cfg", "config"))
    return not trained_elsewhere and config.is_file() and "model_type" in read_json(config)


def _build(checkpoint: Checkpoint, options: LoadOptions) -> Built:
    base = base_of(checkpoint, options)
    model, notes = filled(skeleton(base, checkpoint.weights, options), checkpoint.weights, options)
    built = with_conventions(model, generation_config(base), options, notes)
    built.find_tokenizer = base.find_tokenizer
    return built


FAMILY = Family("transformers", _recognises, settings, _build, OPTIONS)
