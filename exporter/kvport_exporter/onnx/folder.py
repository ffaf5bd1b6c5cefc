"""Writes the folder that onnxruntime-genai and transformers.js read: `onnx/model.onnx`, and JSON files beside it."""

import json
from pathlib import Path
from typing import Any

import torch

from kvport.format.manifest import Manifest
from kvport.format.model_file import FOLDER_MODEL
from kvport.harness import load_tokenizer
from kvport.settings import Settings
from kvport_common.errors import Remedy
from kvport_exporter.errors import ExportError
from kvport_exporter.ir.sizes import LENGTH
from kvport_exporter.onnx.builder import Builder

_GENAI_CONFIG = "genai_config.json"
_PADDING_CHECK = "This model cannot take this padded batch. Give it one prompt at a time, or prompts of one length"


def require_free(folder: Path) -> None:
    """Refuse a folder that holds anything but an earlier export. A source's own config.json must not be replaced."""
    if (
        folder.is_dir()
        and any(folder.iterdir())
        and not all((folder / name).is_file() for name in (FOLDER_MODEL, _GENAI_CONFIG))
    ):
        raise ExportError(f"{folder} holds other files. Give a new folder, or one that an earlier export wrote.")


def require_plain_cache(manifest: Manifest) -> None:
    """Refuse a model unless all its state is keys and values of one shape, as both runtimes allocate nothing else."""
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


def fit_logits(b: Builder, logits: str, vocab_size: int) -> str:
    """Cut a head's padding off the logits, and add one id that is never chosen: the end token of a model without one.

    Both runtimes would sample the padding, and onnxruntime-genai needs an end token.
    """
    never = b.literal([torch.finfo(torch.float32).min], torch.float32)
    if b.states:
        never = _unless_wrongly_padded(b, never)
    return b.op("Pad", b.narrow(logits, 2, 0, vocab_size), b.literal([0, 0, 0, 0, 0, 1]), b.op("Squeeze", never))


def _unless_wrongly_padded(b: Builder, value: str) -> str:
    """Pass on a vector of one number, through a node that fails on a batch whose padding would give wrong logits.

    Position p has to be at index p of the KV cache, which rules out transformers.js's padding on the left.
    onnxruntime-genai pads on the right, and gives the padding position 0, which only fused attention ignores.
    ONNX has no assertion. But a Split into a wrong size fails on any provider, and the error shows the node's name.
    """
    nonzero = [b.narrow("attention_mask", 1, 0, 1)]
    if 2 * sum(node.op_type == "GroupQueryAttention" for node in b.nodes) != len(b.states):
        nonzero.append(b.narrow("position_ids", 1, 1, LENGTH))
    size = b.size(1)
    for name in nonzero:
        zeros = b.cast(b.op("Equal", name, b.literal(0)), torch.int64)
        size = b.op("Add", size, b.op("ReduceSum", zeros, keepdims=0))
    (checked,) = b.several("Split", [value, size], [None])
    b.nodes[-1].name = _PADDING_CHECK
    return checked


def write_side_files(folder: Path, manifest: Manifest) -> None:
    """Write the configs and the tokenizer that the two runtimes look for."""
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
        _GENAI_CONFIG: _genai_config(manifest, logits_width, ids, sampling),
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
            # transformers.js takes each row's last logits. So padding on the right would be wrong, with no error.
            "padding_side": "left",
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
