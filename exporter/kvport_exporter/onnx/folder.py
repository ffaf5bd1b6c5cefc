"""The files beside `onnx/model.onnx` that onnxruntime-genai and transformers.js read."""

import json
from pathlib import Path
from typing import Any

from kvport.format.manifest import Manifest
from kvport.format.model_file import FOLDER_MODEL
from kvport.harness import load_tokenizer
from kvport.settings import Settings
from kvport_common.errors import Remedy
from kvport_exporter.errors import ExportError

_MARKER = "genai_config.json"


def require_free(folder: Path) -> None:
    """A source folder has a config.json and a tokenizer of its own, which must not be written over."""
    if (
        folder.is_dir()
        and any(folder.iterdir())
        and not all((folder / name).is_file() for name in (FOLDER_MODEL, _MARKER))
    ):
        raise ExportError(f"{folder} holds other files. Give a new folder, or one that an earlier export wrote.")


def require_plain_cache(manifest: Manifest) -> None:
    """Both runtimes make the cache from three numbers."""
    single_file = Remedy(layout=None)
    if not manifest.cached:
        raise ExportError(
            f"The folder layout needs a cache, and this model has none: {manifest.cache_reason}.", single_file
        )
    if manifest.cache != "kv":
        raise ExportError(
            "The folder layout takes only a KV cache, and this model carries other state. Export a single file.",
            single_file,
        )
    keys = sum(state.input.endswith("key") for state in manifest.states)
    if len({(state.heads, state.width) for state in manifest.states}) != 1 or 2 * keys != len(manifest.states):
        raise ExportError(
            "The folder layout needs keys and values of one shape in every layer. Export a single file.", single_file
        )


def write_side_files(folder: Path, manifest: Manifest) -> None:
    logits_width = manifest.vocab_size + 1  # The last id is never chosen.
    settings = Settings.resolve(manifest.defaults)
    ids = {"bos_token_id": next(iter(manifest.start_ids), 0), "eos_token_id": manifest.eos_ids or [manifest.vocab_size]}
    sampling = {
        "do_sample": settings.temperature > 0,
        "temperature": settings.temperature or 1.0,
        "top_k": min(settings.top_k, logits_width),
        "top_p": settings.top_p,
        "repetition_penalty": settings.repetition_penalty,
    }
    files: dict[str, Any] = {
        _MARKER: _genai_config(manifest, logits_width, ids, sampling),
        "config.json": _config(manifest, logits_width),
        "generation_config.json": {**ids, **sampling},
    }
    if manifest.tokenizer["kind"] != "none":
        files["tokenizer.json"] = json.loads(load_tokenizer(manifest.tokenizer).tokenizer_json())
        template = {"chat_template": manifest.chat_template} if manifest.chat_template else {}
        files["tokenizer_config.json"] = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_max_length": manifest.context_length,
            "clean_up_tokenization_spaces": False,
            **manifest.special_tokens,
            **template,
        }
    for name, contents in files.items():
        (folder / name).write_text(json.dumps(contents, indent=1, ensure_ascii=False), encoding="utf-8")


def _genai_config(manifest: Manifest, width: int, ids: dict[str, Any], sampling: dict[str, Any]) -> dict[str, Any]:
    state = manifest.states[0]
    inputs = {name: name for name in ("input_ids", "attention_mask", "position_ids")}
    decoder = {
        "filename": FOLDER_MODEL.as_posix(),
        "head_size": state.width,
        "num_key_value_heads": state.heads,
        "num_hidden_layers": len(manifest.states) // 2,
        "inputs": inputs | {f"past_{role}_names": f"past_key_values.%d.{role}" for role in ("key", "value")},
        "outputs": {"logits": "logits"} | {f"present_{role}_names": f"present.%d.{role}" for role in ("key", "value")},
    }
    model = {"type": "decoder", "context_length": manifest.context_length, "vocab_size": width, "decoder": decoder}
    search = {"max_length": manifest.context_length, "past_present_share_buffer": True, **sampling}
    return {"model": {**model, **ids, "pad_token_id": ids["eos_token_id"][0]}, "search": search}


def _config(manifest: Manifest, width: int) -> dict[str, Any]:
    state = manifest.states[0]
    return {
        "model_type": "llama",  # What transformers.js calls this signature. It reads the shape of the cache below.
        "num_hidden_layers": len(manifest.states) // 2,
        "num_attention_heads": state.heads,
        "num_key_value_heads": state.heads,
        "head_dim": state.width,
        "hidden_size": state.heads * state.width,
        "vocab_size": width,
        "max_position_embeddings": manifest.context_length,
        # This `dtype` picks the file with no suffix, whatever precision is inside.
        "transformers.js_config": {
            "dtype": "fp32",
            "kv_cache_dtype": state.dtype,
            "use_external_data_format": manifest.external_data is not None,
        },
    }
