"""LoRA adapters, which peft merges into the weights of their base model."""

import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from kvport_models import hub
from kvport_models.checkpoint import Checkpoint
from kvport_models.discovery import open_source
from kvport_models.errors import LoadError, explained, listed, require_library
from kvport_models.options import LoadOptions
from kvport_models.reading.formats import read_settings
from kvport_models.reading.names import aligned
from kvport_models.settings import stored_settings

_PEFT_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(?<![^.])lora_(embedding_)?[AB](\.|$)")
_ADAPTER_NAME = re.compile(r"(\.lora_\w+)\.(?!weight$|bias$)[^.]+")
_PARTS = ("lora_A.weight", "lora_B.weight", "lora_embedding_A", "lora_embedding_B")
SETTINGS = ("lora_alpha", "use_rslora")
_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Lora:
    """An adapter, and the checkpoint that it goes on."""

    weights: dict[str, Tensor]
    """Under the names of the base model's modules."""
    config: dict[str, Any]
    base: Checkpoint
    base_options: LoadOptions


def has_factors(names: Iterable[str]) -> bool:
    return any(_FACTOR.search(name) for name in names)


def is_adapter(checkpoint: Checkpoint) -> bool:
    return checkpoint.path.name in hub.ADAPTER_FILES or has_factors(checkpoint.weights)


def is_peft(module: nn.Module) -> bool:
    """Whether this is a peft model, without importing the library."""
    return any(kind.__name__ == "PeftModel" for kind in type(module).__mro__)


def split(checkpoint: Checkpoint, options: LoadOptions) -> Lora:
    """An adapter's base is in the same file, or else it is the model that --base-model or its config names."""
    weights = adapter_weights(checkpoint)
    factors = {name: tensor for name, tensor in weights.items() if "lora_" in name}
    config = _config(checkpoint, factors, options)
    rest = replace(
        options, overrides={name: value for name, value in options.overrides.items() if name not in SETTINGS}
    )
    plain = _plain_names({name: tensor for name, tensor in weights.items() if name not in factors})
    if checkpoint.path.name not in hub.ADAPTER_FILES and all(f"{layer}.weight" in plain for layer in _ranks(factors)):
        described = options.base_model or checkpoint.beside("config.json") or not config.get("base_model_name_or_path")
        rest = rest if described else replace(rest, base_model=_base_name(checkpoint, config))
        return Lora(factors, config | {"modules_to_save": None}, replace(checkpoint, weights=plain), rest)
    place = LoadOptions(revision=config.get("revision"))
    if checkpoint.repository is None and (options.revision or options.subfolder):
        place = LoadOptions(revision=options.revision, subfolder=options.subfolder)
    name = options.base_model or _base_name(checkpoint, config)
    base = open_source(name, LoadOptions() if Path(name).exists() else place)
    if is_adapter(base):
        raise LoadError(f"The base model {name} is an adapter too. Name the model below it with --base-model.")
    return Lora(weights, config, base, replace(rest, base_model=None))


def adapter_weights(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Without peft's prefix and the adapter's name. loralib's bare `lora_A` becomes peft's `lora_A.weight`."""
    weights = {}
    for name, tensor in checkpoint.weights.items():
        name = re.sub(r"\.lora_[AB]$", r"\g<0>.weight", _ADAPTER_NAME.sub(r"\1", name.rpartition(_PEFT_PREFIX)[2]))
        if name in weights:
            raise LoadError(f"{checkpoint.path} holds several adapters. Save one with save_pretrained, and give that.")
        weights[name] = tensor
    return weights


def apply(lora: Lora, model: Any, run: Callable[[Tensor], Tensor]) -> str:
    """Merge the adapter into `model`, whose logits `run` gives. Gives the note for the user."""
    require_library("peft", "A LoRA adapter")
    import peft

    weights, config = lora.weights, dict(lora.config)
    if not config.get("target_modules") and not config.get("target_parameters"):
        parts = {f"{name}.{part}" for name, _ in model.named_modules() for part in _PARTS}
        weights = aligned(weights, parts)
        layers = _ranks(weights)
        dora = any("lora_magnitude_vector" in name for name in weights)
        config |= {"target_modules": list(layers), "r": max(layers.values()), "rank_pattern": layers, "use_dora": dora}
    with explained("peft cannot put this adapter on its base model", "Check --base-model."), _quiet():
        _grow_vocabulary(model, weights)
        settings = peft.PeftConfig.from_peft_type(**config | {"task_type": None, "inference_mode": True})
        wrapped = peft.get_peft_model(model, settings)
        load_into(wrapped, weights)
    return merge(wrapped, run)


def load_into(wrapped: Any, weights: dict[str, Tensor]) -> None:
    """Give a peft model its adapter's weights, all of them and no others."""
    import peft

    named = {_PEFT_PREFIX + name: tensor for name, tensor in weights.items()}
    missing = sorted(peft.get_peft_model_state_dict(wrapped, save_embedding_layers=False).keys() - named.keys())
    unused = peft.set_peft_model_state_dict(wrapped, dict(named)).unexpected_keys if not missing else []
    unused = [name for name in unused if ".modules_to_save." not in name]  # peft saves a grown embedding twice.
    if missing or unused:
        problem = f"lacks {listed(missing, 3)}" if missing else f"has no place for {listed(unused, 3)}"
        raise LoadError(f"The adapter does not fit its config and base model: it {problem}. Check --base-model.")


def merge(wrapped: Any, run: Callable[[Tensor], Tensor]) -> str:
    """Merge a peft model in place, and require that its logits stay the same. Gives the note for the user."""
    kind = wrapped.active_peft_config.peft_type.value
    if wrapped.active_peft_config.is_prompt_learning:
        raise LoadError(f"A {kind} adapter has no weights to merge. kvport takes LoRA and others that peft can merge.")
    wrapped.float().eval()
    with explained(f"peft cannot merge this {kind} adapter"), torch.no_grad(), _quiet():
        width = run(torch.zeros(1, 2, dtype=torch.long)).shape[-1]
        ids = torch.randint(width, (2, 8), generator=torch.Generator().manual_seed(0))
        unmerged = run(ids)
        _untie_adapted(wrapped)
        wrapped.merge_and_unload().eval().requires_grad_(False)
        error = float((run(ids) - unmerged).abs().max() / unmerged.abs().max())
    if not error <= _TOLERANCE:
        raise LoadError(f"Merging the adapter moves the logits by {error:.1e} of their size, so it cannot be merged.")
    return f"The {kind} adapter was merged by peft. That moves the logits by {error:.1e} of the largest one."


def _config(checkpoint: Checkpoint, factors: dict[str, Tensor], options: LoadOptions) -> dict[str, Any]:
    file = checkpoint.beside(hub.ADAPTER_CONFIG)
    stored = read_settings(file) if file else {}
    if not stored:
        places = [checkpoint.contents.get(key) for key in ("lora_config", "peft_config")]
        places += [stored_settings(checkpoint, options), checkpoint.contents]
        found = next((place for place in places if isinstance(place, dict) and "lora_alpha" in place), {})
        stored = {name: found[name] for name in SETTINGS if name in found}
    config = {"peft_type": "LORA", **stored, **{n: value for n, value in options.overrides.items() if n in SETTINGS}}
    if config.get("megatron_config"):  # peft would import a module that the file names.
        raise LoadError(f"{file} is for Megatron's parallel layers. Merge the adapter there, and export the result.")
    if not file and "lora_alpha" not in config:
        raise LoadError(
            f"{checkpoint.path} holds LoRA factors of rank {max(_ranks(factors).values(), default=0)}, but not their "
            f"scale. Put {hub.ADAPTER_CONFIG} beside it, or give the value it was trained with: --set lora_alpha=N."
        )
    return config


def _base_name(checkpoint: Checkpoint, config: dict[str, Any]) -> str:
    """A relative path is the trainer's, which often ran in a folder above the adapter."""
    name = config.get("base_model_name_or_path")
    if isinstance(name, str) and name:
        for root in (Path(), *checkpoint.path.absolute().parents):
            if (root / name / "config.json").is_file():
                return str(root / name)
        if hub.name_of(name):
            return name
    stated = f"Its base model, {name}, is no folder here and no hub name" if name else "It names no base model"
    raise LoadError(f"{checkpoint.path} is an adapter. {stated}. Give it with --base-model NAME_OR_FOLDER.")


def _ranks(weights: dict[str, Tensor]) -> dict[str, int]:
    """The rank of each layer that has factors."""
    first = re.compile(r"\.lora_(A\.weight|embedding_A)$")
    return {first.sub("", name): len(tensor) for name, tensor in weights.items() if first.search(name) and tensor.ndim}


def _plain_names(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """A peft model's other tensors, under the base model's names. A module's trained copy replaces its original."""
    wrappers = re.compile(r"\.(base_layer|modules_to_save\.[^.]+)(?=\.)")
    return {wrappers.sub("", name): tensor for name, tensor in weights.items() if ".original_module." not in name}


def _grow_vocabulary(model: Any, weights: dict[str, Tensor]) -> None:
    """An adapter that was trained with added tokens holds the whole, larger embedding."""
    if hasattr(model, "resize_token_embeddings"):
        table = model.get_input_embeddings()
        name = next(name for name, module in model.named_modules() if module is table)
        stored = _plain_names(weights).get(f"{name}.weight")
        if stored is not None and len(stored) != table.num_embeddings:
            model.resize_token_embeddings(len(stored), mean_resizing=False)


def _untie_adapted(wrapped: nn.Module) -> None:
    """An update to the head must not reach the embedding that shares its matrix."""
    uses = Counter(parameter.data_ptr() for _, parameter in wrapped.named_parameters(remove_duplicate=False))
    for name, layer in wrapped.named_modules():
        weight = getattr(layer, "weight", None)
        if name.endswith("base_layer") and isinstance(weight, nn.Parameter) and uses[weight.data_ptr()] > 1:
            layer.weight = nn.Parameter(weight.detach().clone(), requires_grad=False)


def _quiet() -> warnings.catch_warnings:
    """peft warns of tied weights and of transposed layers, which are dealt with here."""
    return warnings.catch_warnings(action="ignore")
