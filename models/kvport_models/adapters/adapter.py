"""Finds an adapter's config and its base model, and has peft load it."""

import json
import re
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor, nn

from kvport_common import mapped
from kvport_common.errors import KvportError, Remedy, explained, listed
from kvport_models.adapters.merging import import_peft, merge, quiet, require_mergeable
from kvport_models.checkpoints import hub
from kvport_models.checkpoints.checkpoint import Checkpoint
from kvport_models.checkpoints.discovery import open_source
from kvport_models.checkpoints.formats import read_settings
from kvport_models.checkpoints.limits import MAX_UNSTORED_TOKENS
from kvport_models.checkpoints.prefixes import align_names
from kvport_models.families.huggingface import tasks
from kvport_models.options import LoadOptions
from kvport_models.results import Built
from kvport_models.settings.stored import stored_settings
from kvport_models.weights.quantized import as_float_layers

_PEFT_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(?<![^.])lora_(embedding_)?[AB](\.|$)")
_ADAPTER_NAME = re.compile(r"(\.lora_\w+)\.(?!weight$|bias$)[^.]+")
_PARTS = ("lora_A.weight", "lora_B.weight", "lora_embedding_A", "lora_embedding_B")
SETTINGS = ("lora_alpha", "use_rslora")
"""The settings of an adapter that --set can give."""
_NOT_IN_TENSORS = (*SETTINGS, "alpha_pattern", "init_lora_weights", "alora_invocation_tokens")
"""The settings that change a LoRA's output, and that its factors do not show."""
_OTHER_BASE = Remedy(base_model="NAME_OR_FOLDER")


@dataclass(frozen=True)
class Adapter:
    """An adapter, and the checkpoint that it goes on."""

    weights: dict[str, Tensor]
    """Under the names of the base model's modules."""
    config: dict[str, Any]
    base: Checkpoint
    base_options: LoadOptions

    @property
    def rewrites_base(self) -> bool:
        """Whether peft changes the base model's weights as it loads this adapter, as it does for PiSSA and OLoRA."""
        return self.config.get("init_lora_weights", True) not in (True, False, "gaussian", "eva", "orthogonal")


def has_factors(names: Iterable[str]) -> bool:
    """Return whether any of these tensor names is that of a LoRA's A or B matrix."""
    return any(_FACTOR.search(name) for name in names)


def is_adapter(checkpoint: Checkpoint) -> bool:
    """Return whether a checkpoint is a peft adapter, or holds LoRA factors among its weights."""
    return checkpoint.path.name in hub.ADAPTER_FILES or has_factors(checkpoint.weights)


def is_peft(module: nn.Module) -> bool:
    """Return whether this is a peft model, without importing the library."""
    return any(kind.__name__ == "PeftModel" for kind in type(module).__mro__)


def read_adapter(checkpoint: Checkpoint, options: LoadOptions) -> Adapter:
    """Read an adapter and its base model, which is in the same file, or named by --base-model or the config."""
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
        # The file holds the base as it was trained: with its saved modules, and already rewritten by PiSSA or OLoRA.
        config |= {"modules_to_save": None, "init_lora_weights": True}
        return Adapter(factors, config, replace(checkpoint, weights=plain), rest)
    is_stated_base = options.base_model in (None, config.get("base_model_name_or_path"))
    place = LoadOptions(revision=config.get("revision") if is_stated_base else None)
    if checkpoint.repository is None and (options.revision or options.subfolder):
        place = LoadOptions(revision=options.revision, subfolder=options.subfolder)
    name = options.base_model or _base_name(checkpoint, config)
    base = open_source(name, LoadOptions() if Path(name).exists() else place)
    if is_adapter(base):
        raise KvportError(
            f"The base model {name} is an adapter too. Name the model below it with --base-model.", _OTHER_BASE
        )
    return Adapter(weights, config, base, replace(rest, base_model=None))


def adapter_weights(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Return an adapter's tensors without peft's prefix and the adapter's name.

    loralib's bare `lora_A` becomes peft's `lora_A.weight`. Other kinds of adapter keep the names that peft saved.
    """
    config = checkpoint.beside(hub.ADAPTER_CONFIG)
    if config and read_settings(config).get("peft_type", "LORA") != "LORA":
        return {name.removeprefix(_PEFT_PREFIX): tensor for name, tensor in checkpoint.weights.items()}
    weights = {}
    for name, tensor in checkpoint.weights.items():
        name = re.sub(r"\.lora_[AB]$", r"\g<0>.weight", _ADAPTER_NAME.sub(r"\1", name.rpartition(_PEFT_PREFIX)[2]))
        if name in weights:
            raise KvportError(
                f"{checkpoint.path} holds several adapters. Save one with save_pretrained, and give that."
            )
        weights[name] = tensor
    return weights


def load_and_merge(adapter: Adapter, model: Any, built: Built, tokens: int = 0) -> None:
    """Have peft load the adapter into `model`, which `built` calls, and merge it. Its tokenizer has `tokens` ids."""
    peft, weights, config = import_peft(), adapter.weights, dict(adapter.config)
    if config["peft_type"] == "LORA" and not config.get("target_modules") and not config.get("target_parameters"):
        parts = {f"{name}.{part}" for name, _ in model.named_modules() for part in _PARTS}
        weights = align_names(weights, parts)
        layers = _ranks(weights)
        dora = any("lora_magnitude_vector" in name for name in weights)
        rank = max(layers.values(), default=0)
        config |= {"target_modules": list(layers), "r": rank, "rank_pattern": layers, "use_dora": dora}
    settings = _peft_config(config)
    with as_float_layers(model):
        with explained(f"peft cannot put this {config['peft_type']} adapter on its base model"), quiet():
            if config["peft_type"] != "LORA" or adapter.rewrites_base:
                mapped.replace_parameters(model, mapped.plain)
            built.notes += _grow_vocabulary(model, weights, max(tokens, _trained_rows(config)))
            wrapped = peft.PeftModel(model, settings)
            load_into(wrapped, weights)
        merge(wrapped, built)


def load_into(wrapped: Any, weights: dict[str, Tensor]) -> None:
    """Have a peft model load its adapter's weights, all of them and no others."""
    tasks.require_no_other_head(name for name in weights if not hasattr(wrapped.get_base_model(), name.split(".")[0]))
    named = {name if name.startswith("base_model.") else _PEFT_PREFIX + name: one for name, one in weights.items()}
    with mapped.scratch_folder() as folder:  # peft reads a folder. This one holds what our safe readers found.
        copies = {name: tensor.contiguous().clone() for name, tensor in named.items()}
        safetensors.torch.save_file(copies, Path(folder, hub.ADAPTER_FILES[0]))
        result = wrapped.load_adapter(folder, wrapped.active_adapter, torch_device="cpu", strict_adapter_check="ignore")
    # With a grown embedding peft saves its wrappers' insides a second time, under names that it does not load.
    wrapper = import_peft().utils.AuxiliaryTrainingWrapper
    wrappers = tuple(f"{name}." for name, module in wrapped.named_modules() if isinstance(module, wrapper))
    unused = [name for name in result.unexpected_keys if not (name.startswith(wrappers) and "lora_" not in name)]
    if result.missing_keys or unused:
        problem = f"has no place for {listed(unused, 3)}" if unused else f"lacks {listed(result.missing_keys, 3)}"
        raise KvportError(
            f"The adapter's weights do not fit its config on this base model: peft {problem}. "
            f"Either {hub.ADAPTER_CONFIG} belongs to another run, or the adapter was trained on another model."
        )


def _peft_config(config: dict[str, Any]) -> Any:
    """Have peft read an adapter's config. It would only warn of a setting that it does not know."""
    peft = import_peft()
    kind = peft.PEFT_TYPE_TO_CONFIG_MAPPING.get(str(config["peft_type"]))
    known = {field.name for field in fields(kind)} if kind else set()
    # Each release of peft writes all of its settings, so one that is off says nothing about the adapter.
    stated = {name: value for name, value in config.items() if value is not None and value is not False}
    unknown = [f"{name}={str(value)[:40]}" for name, value in stated.items() if name not in known]
    if unknown:
        what = f"the settings {listed(unknown)}" if kind else f"adapters of the type {str(config['peft_type'])[:40]}"
        raise KvportError(
            f"peft {peft.__version__} does not know {what}. Install the peft that wrote the adapter"
            + (f", or remove from {hub.ADAPTER_CONFIG} what has no effect." if kind else ".")
        )
    with explained(f"peft cannot read this {hub.ADAPTER_CONFIG}"), quiet(), tempfile.TemporaryDirectory() as folder:
        Path(folder, hub.ADAPTER_CONFIG).write_text(json.dumps(config | {"inference_mode": True}), "utf-8")
        settings = kind.from_pretrained(folder)
    require_mergeable(settings)
    return settings


def _config(checkpoint: Checkpoint, factors: dict[str, Tensor], options: LoadOptions) -> dict[str, Any]:
    file = checkpoint.beside(hub.ADAPTER_CONFIG)
    stored = read_settings(file) if file else {}
    if not stored:
        places = [checkpoint.contents.get(key) for key in ("lora_config", "peft_config")]
        places += [inner for place in places if isinstance(place, dict) for inner in place.values()]  # By adapter name.
        places += [stored_settings(checkpoint, options), checkpoint.contents]
        found = next((place for place in places if isinstance(place, dict) and "lora_alpha" in place), {})
        stored = {name: found[name] for name in _NOT_IN_TENSORS if found.get(name) is not None}
    config = {"peft_type": "LORA", **stored, **{n: value for n, value in options.overrides.items() if n in SETTINGS}}
    tasks.require_generating_adapter(config, checkpoint.path)
    if config.get("megatron_config"):  # peft would import a module that the file names.
        raise KvportError(f"{file} is for Megatron's parallel layers. Merge the adapter there, and export the result.")
    if not file and "lora_alpha" not in config:
        raise KvportError(
            f"{checkpoint.path} holds LoRA factors of rank {max(_ranks(factors).values(), default=0)}, but not their "
            f"scale. Put {hub.ADAPTER_CONFIG} beside it, or give the value it was trained with: --set lora_alpha=N.",
            Remedy(overrides={"lora_alpha": "N"}),
        )
    return config


def _base_name(checkpoint: Checkpoint, config: dict[str, Any]) -> str:
    """Return the base model that the config names. A relative path is also tried from the folders above the adapter."""
    name = config.get("base_model_name_or_path")
    if isinstance(name, str) and name:
        for root in (Path(), *checkpoint.path.absolute().parents):
            if (root / name / "config.json").is_file():
                return str(root / name)
        if hub.name_of(name):
            return name
    stated = f"Its base model, {name}, is no folder here and no hub name" if name else "It names no base model"
    raise KvportError(
        f"{checkpoint.path} is an adapter. {stated}. Give it with --base-model NAME_OR_FOLDER.", _OTHER_BASE
    )


def _ranks(weights: dict[str, Tensor]) -> dict[str, int]:
    """Return the rank of each layer that has factors."""
    first = re.compile(r"\.lora_(A\.weight|embedding_A)$")
    return {first.sub("", name): len(tensor) for name, tensor in weights.items() if first.search(name) and tensor.ndim}


def _plain_names(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rename a peft model's other tensors as in the base model. A module's trained copy replaces its original."""
    wrappers = re.compile(r"\.(token_adapter|base_layer|modules_to_save\.[^.]+)(?=\.)")
    return {wrappers.sub("", name): tensor for name, tensor in weights.items() if ".original_module." not in name}


def _trained_rows(config: dict[str, Any]) -> int:
    """Return how many rows the embeddings need to hold the tokens that the adapter trains one by one."""
    indices = config.get("trainable_token_indices") or config.get("token_indices") or []
    lists = indices.values() if isinstance(indices, dict) else [indices]
    return 1 + max((index for one in lists for index in one), default=-1)


def _grow_vocabulary(model: Any, weights: dict[str, Tensor], tokens: int) -> list[str]:
    """Size the embeddings as the adapter's own copy of them is, or else for `tokens` ids, as peft does."""
    if not hasattr(model, "resize_token_embeddings"):
        return []
    table = model.get_input_embeddings()
    name = next(name for name, module in model.named_modules() if module is table)
    stored, before = _plain_names(weights).get(f"{name}.weight"), table.num_embeddings
    rows = max(before, tokens) if stored is None else len(stored)
    if rows == before:
        return []
    if stored is None and rows > before + MAX_UNSTORED_TOKENS:
        raise KvportError(f"The adapter is for {rows:,} tokens, and its base model has {before:,}.", _OTHER_BASE)
    ends = nn.ModuleList([table, model.get_output_embeddings()])
    mapped.replace_parameters(ends, mapped.plain)
    model.resize_token_embeddings(rows, mean_resizing=False)
    for weight in nn.ModuleList([model.get_input_embeddings(), model.get_output_embeddings()]).parameters():
        weight.data[before:] = weight.data[:before].mean(0)  # What transformers draws its new rows around.
    note = f"The adapter adds {rows - before:,} tokens. Rows that it lacks are the others' mean."
    return [note] if stored is None else []
