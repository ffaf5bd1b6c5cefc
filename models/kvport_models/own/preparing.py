"""Readies a user's module for inference."""

from collections.abc import Mapping
from typing import Any, TypeGuard

from torch import nn

CONTEXT_NAMES = (
    "block_size",
    "max_seq_len",
    "max_seq_length",
    "max_sequence_length",
    "max_position_embeddings",
    "context_length",
    "context_size",
    "context_window",
    "context_len",
    "ctx_len",
    "n_ctx",
    "n_positions",
    "max_positions",
    "sequence_length",
    "sequence_len",
    "seq_length",
    "seq_len",
    "max_len",
    "max_length",
)


def is_pretrained(module: Any) -> TypeGuard[Any]:
    """Whether this is a transformers model, without importing the library."""
    return any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)


def prepare(module: nn.Module) -> Any:
    """Eval mode and no gradients; any transformers model inside runs its plain, uncached code."""
    module.eval()
    for parameter in module.parameters():
        parameter.requires_grad = False
    for inner in module.modules():
        if is_pretrained(inner):
            inner.set_attn_implementation("eager")
            inner.set_experts_implementation("eager")
            inner.config.use_cache = False
    return module


def context_length(module: nn.Module, settings: Mapping[str, Any]) -> int | None:
    """The length under one of its usual names: in the settings, the module's config, or the module itself."""
    configs = [getattr(module, name, None) for name in ("config", "cfg", "args", "params", "hparams")]
    for place in (settings, *configs, module):
        for name in CONTEXT_NAMES:
            value = place.get(name) if isinstance(place, Mapping) else getattr(place, name, None)
            if type(value) is int and value > 0:
                return value
    return None
