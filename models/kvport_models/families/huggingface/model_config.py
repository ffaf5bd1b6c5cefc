"""Reads a transformers model's config.json, and applies --set to it."""

import json
import tempfile
from pathlib import Path
from typing import Any

from kvport_common.errors import KvportError, Remedy
from kvport_models.checkpoints.formats import read_settings
from kvport_models.checkpoints.limits import check_sizes
from kvport_models.options import LoadOptions
from kvport_models.settings.stored import check_names

_QUANTIZATION = ("quantization_config", "compression_config")
_CONTEXT_NAMES = ("max_position_embeddings", "n_positions", "max_seq_len", "context_length", "max_target_positions")
_UNSTATED_CONTEXT = 2048
_ROPE_NAMES = ("rope_parameters", "rope_scaling", "rope_theta")
_OF_EVERY_ROPE_TYPE = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")


def load(folder: Path, name: str, revision: dict[str, str], options: LoadOptions) -> Any:
    """Build the config of the float model that `folder` describes. `name` and `revision` say where its code is."""
    from transformers import CONFIG_MAPPING, AutoConfig
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    stated = _without_quantization(read_settings(folder / "config.json"))
    overrides = _without_quantization(options.overrides)
    check_sizes(stated | overrides)
    own_code = stated.get("auto_map") or {}
    if own_code and not options.trust_remote_code and str(stated.get("model_type")) not in CONFIG_MAPPING:
        raise KvportError(
            f"{name} comes with its own Python code. If you trust it, pass --trust-remote-code.",
            Remedy(trust_remote_code=True),
        )
    kind, arguments = AutoConfig, {"trust_remote_code": False}
    if options.trust_remote_code and "AutoConfig" in own_code:
        kind, arguments = get_class_from_dynamic_module(own_code["AutoConfig"], name, **revision), {}
    with tempfile.TemporaryDirectory() as copy:  # transformers reads a config from a file, and no byte-order mark.
        Path(copy, "config.json").write_text(json.dumps(stated), "utf-8")
        config = kind.from_pretrained(copy, **arguments)
        text = config.get_text_config()
        rope = {key: overrides.pop(key) for key in _ROPE_NAMES if key in overrides and _has_rope(text)}
        check_names(overrides, {*config.to_dict(), *config.attribute_map})
        config = kind.from_pretrained(copy, **arguments, **overrides)
    if rope:
        _change_rope(config.get_text_config(), rope)
    config.name_or_path = name
    return config


def code_arguments(config: Any, auto_class: str, revision: dict[str, str], options: LoadOptions) -> dict[str, Any]:
    """Return the arguments of `from_config` that allow a model's own code, from the commit of its other files."""
    reference = getattr(config, "auto_map", {}).get(auto_class)
    if options.trust_remote_code and reference and "--" not in reference and "revision" in revision:
        return {"trust_remote_code": True, "code_revision": revision["revision"]}
    return {"trust_remote_code": options.trust_remote_code}


def quantization(folder: Path, options: LoadOptions) -> dict[str, Any]:
    """Read the settings with which a folder says that it was quantized. They are empty for a float model."""
    stated = read_settings(folder / "config.json")
    places = [place for place in (options.overrides, stated, stated.get("text_config")) if isinstance(place, dict)]
    if found := [place[name] for place in places for name in _QUANTIZATION if name in place]:
        if not isinstance(found[0], dict | None):
            raise KvportError(
                f"The quantization_config of {folder} must be a JSON object, with a key for each setting."
            )
        return found[0] or {}
    older = folder / "quantize_config.json"  # AutoGPTQ's, from before transformers knew the format.
    return {"quant_method": "gptq", **read_settings(older)} if older.is_file() else {}


def context_length(text: Any, wanted: int | None) -> tuple[int, str | None]:
    """Return the longest context that a text model's config allows, and its origin if that is not the config."""
    lengths = [getattr(text, name, None) for name in _CONTEXT_NAMES]
    context = next((length for length in lengths if isinstance(length, int) and length > 0), wanted)
    if context is None:
        return _UNSTATED_CONTEXT, "kvport's default, as the config states none"
    kinds = [rope for rope in _by_layer_type(text).values() if rope.get("rope_type") == "longrope"]
    original = min((rope.get("original_max_position_embeddings", context) for rope in kinds), default=context)
    if wanted or original >= context:
        return context, None
    return original, f"where LongRoPE starts to change every position; up to {context:,} it runs without a KV cache"


def _without_quantization(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _without_quantization(value) if name == "text_config" and isinstance(value, dict) else value
        for name, value in settings.items()
        if name not in _QUANTIZATION
    }


def _has_rope(text: Any) -> bool:
    return bool(getattr(text, "rope_parameters", None))


def _by_layer_type(text: Any) -> dict[str | None, dict[str, Any]]:
    """Return the rotary settings of each type of layer, or under None if all layers share them."""
    rope = getattr(text, "rope_parameters", None) or {}
    return {kind: inner for kind, inner in rope.items() if isinstance(inner, dict)} or {None: rope}


def _change_rope(text: Any, overrides: dict[str, Any]) -> None:
    """Apply --set to the rotary settings. Those that it does not name, such as theta, stay as the model has them."""
    current = _by_layer_type(text)
    for name, value in overrides.items():
        given = {name: value} if name == "rope_theta" else value or {"rope_type": "default"}
        if not isinstance(given, dict):
            raise KvportError(
                f'--set {name} takes a JSON object, such as {{"rope_type": "yarn", "factor": 4.0}}.',
                Remedy(overrides={name: "JSON"}),
            )
        by_type = {kind: inner for kind, inner in given.items() if isinstance(inner, dict)}
        # As in a config.json, settings that name no type of layer are for the layers that see the whole text.
        for kind, changes in (by_type or {None if None in current else "full_attention": given}).items():
            if kind not in current:
                raise KvportError(
                    f"--set {name}: this model has no rotary settings for layers of the type {kind}.",
                    Remedy(overrides={name: None}),
                )
            rope = current[kind]
            rope_type = changes.get("rope_type", changes.get("type", rope["rope_type"]))
            for key in [key for key in rope if rope_type != rope["rope_type"] and key not in _OF_EVERY_ROPE_TYPE]:
                del rope[key]
            rope.update(changes, rope_type=rope_type)
    text.standardize_rope_params()
    text.validate_rope()
